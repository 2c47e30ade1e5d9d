"""Compile the kernels that the cache lacks, and put them there."""

from __future__ import annotations

import logging
import re
import sys
import threading
import zlib
from collections.abc import Iterator, Sequence

from ..logs import logger
from ..ops.core.linkage import Variant
from ..ops.kernels import libraries
from ..ops.kernels.linking import link
from . import cache, helpers, loader, toolchain
from .executable import Library, NoCompiler, NoKernels

_ENTRY = "kernel"
_MANY_KERNELS = 5  # several seconds on a small board
_LONGEST_NAME = 120


def compile_all(variants: Sequence[Variant]) -> Iterator[tuple[Variant, Library, bool]]:
    """Each with its library, and whether that is in the cache."""
    if hindrance := toolchain.hindrance():
        raise NoCompiler(hindrance)
    with helpers.compiling(variants):
        for variant in _announced(variants):
            with loader.undisturbed():
                result = compile_one(variant)
            yield variant, *result
    cache.trim()


def compile_one(variant: Variant) -> tuple[Library, bool]:
    key = loader.cache_key(variant)
    if serialized := cache.read(key):  # another thread or process was quicker
        return Library.parse(serialized), True
    logger.debug("compiling %s", variant.kernel)
    try:
        library = _library(variant)
    except Exception as error:
        logger.debug("compiling %s failed", variant.kernel, exc_info=True)
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise NoKernels(f"{toolchain.numba_name()} cannot compile a kernel ({cause})") from error
    return library, toolchain.is_unchanged() and cache.write(key, library.serialized())


def _library(variant: Variant) -> Library:
    image = link(loader.compile_object(variant, _ENTRY), _ENTRY)
    # With the checksum, a file that another compiler has put in its place cannot be taken for it.
    words = re.findall("[A-Za-z0-9]+", str(variant.kernel))
    symbol = f"{'_'.join(['accel', *words])[:_LONGEST_NAME]}_{zlib.crc32(image.code):08x}"
    exports = {symbol: range(image.entry, len(image.code))}
    content = libraries.shared_library(variant.tier.architecture, image, exports, fills_slots=False)
    entry = libraries.address(image.entry)
    return Library(content, symbol, entry, libraries.CODE_BASE, libraries.slots(image))


def _announced(variants: Sequence[Variant]) -> Iterator[Variant]:
    """With a progress bar on a terminal, and a log line otherwise."""
    if not (sys.stderr and sys.stderr.isatty() and logger.isEnabledFor(logging.WARNING)):
        level = logging.WARNING if len(variants) >= _MANY_KERNELS else logging.INFO
        logger.log(level, "compiling %d kernels, to be cached in %s", len(variants), cache.folder())
        yield from variants
        return
    from tqdm import tqdm

    class Bar(tqdm):
        monitor_interval = 0  # or a thread would stay behind

    Bar.set_lock(threading.RLock())  # the default fixes the start method of multiprocessing
    yield from Bar(variants, "tflite-accel: compiling", unit="kernel", leave=False)
