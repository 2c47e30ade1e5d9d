"""Kernels' entry points: from this process, from the disk cache, or freshly compiled."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from ..cache import storage, toolchain
from ..ops.compute.call import Variant
from ..ops.target.tiers import Tier
from ..system import interrupts
from ..system import logs as logs
from . import executable
from .executable import Library

# A stored plan knows a kernel only by its key in the cache, and so cannot have it compiled.
KernelName = Variant | str

_entry_points: dict[KernelName, int] = {}
# Held for one kernel or import at a time. A fork waits for it, so that no child inherits a held
# lock, whether this one or those that Python, Numba and LLVM take inside it. Whoever holds it may
# log, so a fork must take it before the lock of `logging`. Hooks that were registered later run
# first, which is why `logs` is imported above.
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """By a fork, or by Ctrl-C."""
    with _lock, interrupts.deferred():
        yield


def late_import(name: str) -> Any:
    """A module of the package that a warm start never needs."""
    with undisturbed():
        return importlib.import_module(f"..{name}", __package__)


def entry_points(kernels: Sequence[KernelName]) -> list[int]:
    """Those that are mere keys must be at hand."""
    if missing := [name for name in dict.fromkeys(kernels) if not is_at_hand(name)]:
        for compiled in late_import("jit.compiling").compile_all(missing):
            _load(*compiled)
    return [_entry_points[name] for name in kernels]


def fill_cache(variants: Sequence[Variant]) -> None:
    """With kernels that need not run here."""
    if missing := [each for each in dict.fromkeys(variants) if not storage.read(cache_key(each))]:
        list(late_import("jit.compiling").compile_all(missing))


def compile_object(variant: Variant, symbol: str) -> bytes:
    return bytes(late_import("ops.codegen.compiler").compile_object(variant, symbol))


def cache_key(kernel: KernelName) -> str:
    if isinstance(kernel, str):
        return kernel
    tier, others = _tier_key(kernel.tier), _all_fields(kernel[1:])
    return toolchain.key(toolchain.DIGESTS.kernels, tier, others)


@functools.cache
def _tier_key(tier: Tier) -> str:
    return toolchain.key(_all_fields(tier))


def _all_fields(value: object) -> object:
    """Return a value with its records turned into plain lists, whose `repr` leaves nothing out.

    A tier or a Dot prints only its name. But a planner may derive one with other fields, and the
    kernels' digest does not cover planners.
    """
    if isinstance(value, tuple):
        return [*map(_all_fields, value)]
    return sorted(value) if isinstance(value, frozenset) else value


def is_cached(variant: Variant) -> bool:
    """Whether it needs no compiling. Unlike `is_at_hand`, this may ask about another machine's."""
    return variant in _entry_points or storage.read(cache_key(variant)) is not None


def is_at_hand(kernel: KernelName) -> bool:
    """Whether it is loaded, or could be from the cache."""
    if kernel not in _entry_points:
        key = cache_key(kernel)
        if key in _entry_points:
            _entry_points[kernel] = _entry_points[key]
        elif serialized := storage.read(key):
            _load(kernel, Library.parse(serialized), is_in_cache=True)
    return kernel in _entry_points


def _load(kernel: KernelName, library: Library, is_in_cache: bool) -> None:
    key = cache_key(kernel)
    path = storage.loadable_path(key) if is_in_cache else None
    with _lock:
        if key not in _entry_points:
            _entry_points[key] = executable.load(library, path)
        _entry_points[kernel] = _entry_points[key]
