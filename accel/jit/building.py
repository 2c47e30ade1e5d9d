"""Compile one kernel to a shared library, in the process that calls this."""

from __future__ import annotations

import re
import sys
import zlib

from ..cache.toolchain import NoKernels
from ..ops.codegen import libraries
from ..ops.codegen.linking import link
from ..ops.compute.call import Variant
from .executable import Library
from .imports import late_import

_ENTRY = "kernel"
_LONGEST_NAME = 120  # The limit is arbitrary, and keeps a kernel's name readable in gdb and perf.


def build(variant: Variant) -> Library:
    """Compile and link a kernel. Raises NoKernels if either fails.

    The message names Numba even if linking failed, since our linker takes only what the known
    versions of Numba and LLVM emit.
    """
    try:
        image = link(compile_object(variant, _ENTRY), _ENTRY)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise NoKernels(f"{_numba_name()} cannot compile a kernel ({cause})") from error
    # The symbol ends in the code's checksum. So if another version of the compiler has replaced
    # the cache's file, loading it by name fails, and does not give other code.
    words = re.findall("[A-Za-z0-9]+", str(variant.kernel))
    symbol = f"{'_'.join(['accel', *words])[:_LONGEST_NAME]}_{zlib.crc32(image.code):08x}"
    exports = {symbol: range(image.entry, len(image.code))}
    # The slots are the GOT entries of the C functions that it calls. `executable.load` fills them.
    content = libraries.shared_library(variant.tier.architecture, image, exports, fills_slots=False)
    entry = libraries.address(image.entry)
    return Library(content, symbol, entry, libraries.CODE_BASE, libraries.slots(image))


def compile_object(variant: Variant, symbol: str) -> bytes:
    """Return a kernel's object file. Only now are Numba and LLVM imported."""
    return bytes(late_import("ops.codegen.compiler").compile_object(variant, symbol))


def _numba_name() -> str:
    return f"Numba {getattr(sys.modules.get('numba'), '__version__', '')}".strip()
