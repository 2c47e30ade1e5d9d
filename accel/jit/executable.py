"""Load a compiled kernel into this process, as a shared library or else into plain memory."""

import contextlib
import ctypes
import functools
import mmap
import platform
from typing import NamedTuple

from ..cache.toolchain import make_executable
from ..tflite import abi


class Library(NamedTuple):
    """One kernel as a shared library, with addresses that count from where it is loaded."""

    content: bytes
    symbol: str
    entry: int
    code_base: int  # When loaded, `content` starts here, after the writable pages of the slots.
    slots: dict[str, int]  # These are the GOT entries of the C functions that it calls.

    def serialized(self) -> bytes:
        """Return the content, followed by the other fields, which the system's loader ignores."""
        slots = (f"{name}={slot}" for name, slot in self.slots.items())
        trailer = " ".join([self.symbol, str(self.entry), str(self.code_base), *slots])
        return self.content + f"\n{trailer}".encode()

    @staticmethod
    def parse(serialized: bytes) -> "Library":
        content, _, trailer = serialized.rpartition(b"\n")
        symbol, entry, code_base, *slots = trailer.decode().split()
        pairs = (slot.split("=") for slot in slots)
        return Library(content, symbol, int(entry), int(code_base), {n: int(s) for n, s in pairs})


def load(library: Library, path: str | None) -> int:
    """Load a kernel for the life of the process, and return the address of its entry.

    Loading from its file is preferred: profilers can then name the kernel, and the process need
    not be allowed to make memory executable.
    """
    base = None
    if path:
        with contextlib.suppress(OSError, AttributeError):  # Another process may have evicted it.
            base = _address(ctypes.CDLL(path), library.symbol) - library.entry
    if base is None:
        base = _place(library.content, library.code_base) - library.code_base
    # The system's loader would bind the C functions to their oldest versions, which are slower.
    for name, slot in library.slots.items():
        ctypes.c_void_p.from_address(base + slot).value = _c_function(name)
    return base + library.entry


def _place(code: bytes, writable_bytes: int) -> int:
    """Copy code into executable memory, after whole writable pages, and return its address."""
    memory = mmap.mmap(-1, writable_bytes + len(code), mmap.MAP_PRIVATE)
    memory[writable_bytes:] = code
    address = make_executable(memory, writable_bytes)
    abi.immortal(memory)  # A mapping that was refused above is freed.
    if platform.machine() == "aarch64":  # Its instruction cache does not see stores.
        start, stop = ctypes.c_void_p(address), ctypes.c_void_p(address + len(code))
        _system("libgcc_s.so.1")["__clear_cache"](start, stop)
    return address


def _c_function(name: str) -> int:
    """Return a C function's address, preferring the one that the process already uses.

    The runtime frees what we `malloc`, so if an allocator is preloaded, both must use it.
    """
    return _address(abi.libc if hasattr(abi.libc, name) else _system("libm.so.6"), name)


def _address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


_system = functools.cache(ctypes.CDLL)
