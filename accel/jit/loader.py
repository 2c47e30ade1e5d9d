"""Kernels' entry points: from this process, from the disk cache, or freshly compiled."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import struct
import sys
import threading
from collections.abc import Iterator, Sequence

from .. import interrupts
from ..logs import log
from ..ops.core.linkage import Variant
from ..ops.kernels.linking import Image, link
from . import cache, toolchain
from .executable import NoKernels, function_address, place, require_executable_memory

_ENTRY = "kernel"
_MANY_KERNELS = 5  # several seconds on a small board
_TOOLCHAIN = toolchain.digest()

_entry_points: dict[Variant, int] = {}
# Held for one kernel at a time. A fork waits for it, so that no child inherits a held lock,
# whether this one or those that Numba and LLVM take inside it.
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def entry_points(variants: Sequence[Variant]) -> list[int]:
    missing = [variant for variant in dict.fromkeys(variants) if not _fetch(variant)]
    if missing:
        require_executable_memory()  # Numba would crash too
        for variant in _announced(missing):
            with _lock, interrupts.deferred():
                if not _fetch(variant):  # another thread or process may have been quicker
                    _compile(variant)
        cache.trim()
    return [_entry_points[variant] for variant in variants]


def compile_object(variant: Variant, symbol: str) -> bytes:
    from ..ops.kernels import compiler  # imports Numba and LLVM, which a warm start never needs

    return compiler.compile_object(variant, symbol)


def _compile_image(variant: Variant) -> bytes:
    try:
        code = compile_object(variant, _ENTRY)
        return link(code, _ENTRY, variant.tier.architecture).serialized()
    except Exception as error:
        log.debug("compiling %s failed", variant.kernel, exc_info=True)
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise NoKernels(f"{toolchain.numba_name()} cannot compile a kernel ({cause})") from error


def cache_key(variant: Variant) -> str:
    identity = f"{_TOOLCHAIN} {variant!r} {variant.tier.features}"
    return hashlib.sha256(identity.encode()).hexdigest()[:32]


def _fetch(variant: Variant) -> bool:
    """Whether the kernel is loaded, or could be from the cache."""
    if variant not in _entry_points and (code := cache.read(cache_key(variant))):
        _load(variant, code)
    return variant in _entry_points


def _compile(variant: Variant) -> None:
    log.debug("compiling %s", variant.kernel)
    code = _compile_image(variant)
    # After an upgrade beneath a running program, the code may be a mix of two versions.
    with contextlib.suppress(OSError, ImportError):
        if toolchain.digest() == _TOOLCHAIN:
            cache.write(cache_key(variant), code)
    _load(variant, code)


def _announced(variants: list[Variant]) -> Iterator[Variant]:
    """With a progress bar on a terminal, and a log line otherwise."""
    if not (sys.stderr and sys.stderr.isatty() and log.isEnabledFor(logging.WARNING)):
        level = logging.WARNING if len(variants) >= _MANY_KERNELS else logging.INFO
        log.log(level, "compiling %d kernels, to be cached in %s", len(variants), cache.folder())
        yield from variants
        return
    from tqdm import tqdm

    class Bar(tqdm):
        monitor_interval = 0  # or a thread would stay behind

    Bar.set_lock(threading.RLock())  # the default fixes the start method of multiprocessing
    yield from Bar(variants, "tflite-accel: compiling", unit="kernel", leave=False)


def _load(variant: Variant, serialized: bytes) -> None:
    entry, slots, linked = Image.parse(serialized)
    code = bytearray(linked)
    for name, slot in slots.items():
        struct.pack_into("<Q", code, slot, function_address(name))
    with _lock:
        if variant not in _entry_points:
            _entry_points[variant] = place(bytes(code)) + entry
