"""Put machine code into memory that can run it."""

from __future__ import annotations

import ctypes
import functools
import mmap
import platform

from ..tflite import abi


class NoKernels(RuntimeError):
    """This process cannot compile or run our code, whatever the model."""


def place(code: bytes) -> int:
    """Its address, at the start of a page. It may run until the process ends."""
    return abi.immortal(_mapped(code))[1]


def require_executable_memory() -> None:
    _mapped(b"\0")


def function_address(name: str) -> int:
    """Of a function in the C or the maths library."""
    return ctypes.cast(_library("libm.so.6")[name], ctypes.c_void_p).value or 0


def _mapped(code: bytes) -> tuple[mmap.mmap, int]:
    memory = mmap.mmap(-1, len(code), mmap.MAP_PRIVATE)
    memory.write(code)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    start, stop = ctypes.c_void_p(address), ctypes.c_void_p(address + len(code))
    if abi.libc.mprotect(start, ctypes.c_size_t(len(code)), mmap.PROT_READ | mmap.PROT_EXEC):
        raise NoKernels(
            "this process may not make memory executable, as under MemoryDenyWriteExecute=yes"
        )
    if platform.machine() == "aarch64":  # whose instruction cache does not see stores
        _library("libgcc_s.so.1")["__clear_cache"](start, stop)
    return memory, address


_library = functools.cache(ctypes.CDLL)
