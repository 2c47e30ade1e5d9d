"""Put a Python function in the place of the C function behind a ctypes function object.

A C callback would be simpler, but a signal handler's exception that arose in it would be lost, and
the program would get a garbage result.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import c_size_t, c_void_p
from typing import Any

from ..tflite import abi


def intercept(function: Any, replacement: Callable[..., Any]) -> None:
    """Make a function whose parameters are all pointers call `replacement` with their addresses.

    The program's `argtypes`, `restype` and `errcheck` apply as before, whatever they are. A call
    uses no global name, since programs free their objects as Python shuts down.
    """
    plain, pointer, no_bytes = type(function), c_void_p, (None, c_size_t(0))
    memmove = ctypes.cast(abi.libc.memmove, c_void_p).value

    def convert(value: object, restype: Any) -> Any:
        """Pass a value through C. With nothing to copy, `memmove` returns its first argument."""
        identity = plain(memmove)
        identity.restype = restype
        return identity(value, *no_bytes)

    def call(self: Any, *arguments: Any) -> Any:
        kinds = self.argtypes or [None] * len(arguments)
        try:
            pairs = zip(kinds, arguments, strict=True)
            values = [kind.from_param(value) if kind else value for kind, value in pairs]
        except (TypeError, ValueError):  # ctypes raises its own error for a wrong argument.
            return plain.__call__(self, *arguments)
        address = replacement(*(convert(value, pointer) for value in values))
        result = convert(pointer(address), self.restype)
        checked = self.errcheck(result, self, arguments) if self.errcheck else arguments
        return result if checked is arguments else checked

    members = {"__call__": call, "_flags_": plain._flags_, "_restype_": plain._restype_}
    metaclass: Any = type(plain)
    function.__class__ = metaclass(plain.__name__, (plain,), members)
