"""Check that the lookup tables in stored plans are those that this process's C library gives.

The runtime fills its tables with the C library's functions, so exact results need the same ones.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os

from ..graph.plan.claim import Claim
from ..jit.imports import late_import
from ..ops.core.libm_names import TABLE_FUNCTIONS
from ..tflite import abi


def hold_here(claim: Claim) -> bool:
    """Whether a claim's tables are right here. Only another library makes us compute them again."""
    if claim.libm_identity and claim.libm_identity == libm_identity():
        return True
    return bool(late_import("ops.numerics.libm").agrees_with(claim.libm_calls))


@functools.cache
def libm_identity() -> tuple[object, ...]:
    """Return the file that each function is in, and its offset there, which may depend on the CPU.

    The result is empty if that cannot be told.
    """
    with contextlib.suppress(OSError, AttributeError):
        return tuple(map(_place, TABLE_FUNCTIONS))
    return ()


def _place(name: str) -> object:
    address = ctypes.cast(abi.libc[name], ctypes.c_void_p)
    found = (ctypes.c_void_p * 4)()  # A Dl_info starts with the library's path and base address.
    if not (address.value and abi.libc.dladdr(address, found)):
        raise OSError(f"{name} was not found in the C library")
    path, base = ctypes.string_at(found[0] or b""), found[1] or 0
    status = os.stat(path)
    return path, status.st_size, status.st_mtime_ns, address.value - base
