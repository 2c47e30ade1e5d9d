"""Put machine code where it can run."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import platform
from pathlib import Path
from typing import NamedTuple

from ..tflite import abi


class NoKernels(RuntimeError):
    """This process cannot compile or run our code, whatever the model."""


class NoCompiler(NoKernels):
    """The cache lacks a kernel, which this process cannot compile."""


class Library(NamedTuple):
    """One kernel as a shared library, with addresses that count from the library's own."""

    content: bytes
    symbol: str
    entry: int
    code_base: int  # where its content lies, to run
    slots: dict[str, int]  # for the functions of the C and maths libraries that it calls

    def serialized(self) -> bytes:
        """A library still, since the system ignores what follows one."""
        slots = (f"{name}={slot}" for name, slot in self.slots.items())
        facts = " ".join([self.symbol, str(self.entry), str(self.code_base), *slots])
        return self.content + f"\n{facts}".encode()

    @staticmethod
    def parse(serialized: bytes) -> Library:
        content, _, facts = serialized.rpartition(b"\n")
        symbol, entry, code_base, *slots = facts.decode().split()
        pairs = (slot.split("=") for slot in slots)
        return Library(content, symbol, int(entry), int(code_base), {n: int(s) for n, s in pairs})


def load(library: Library, path: Path | None) -> int:
    """Its entry, which may run until the process ends.

    From its file it has a name in profilers, and needs no memory to be made executable.
    """
    base = None
    if path:
        with contextlib.suppress(OSError, AttributeError):  # another process may have trimmed it
            base = _address(ctypes.CDLL(str(path)), library.symbol) - library.entry
    if base is None:
        base = place(library.content, library.code_base) - library.code_base
    # The system would bind these to their oldest versions, which are slower.
    for name, slot in library.slots.items():
        ctypes.c_void_p.from_address(base + slot).value = _c_function(name)
    return base + library.entry


def place(code: bytes, writable_bytes: int = 0) -> int:
    """Its address, at the start of a page and after whole pages that stay writable."""
    return abi.immortal(_mapped(code, writable_bytes))[1]


def require_executable_memory() -> None:
    _mapped(b"\0", 0)


def _c_function(name: str) -> int:
    """The process's own comes first. The runtime frees what we `malloc`, so if an allocator is
    preloaded, both must use it."""
    return _address(abi.libc if hasattr(abi.libc, name) else _system("libm.so.6"), name)


def _address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


def _mapped(code: bytes, offset: int) -> tuple[mmap.mmap, int]:
    memory = mmap.mmap(-1, offset + len(code), mmap.MAP_PRIVATE)
    memory[offset:] = code
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory)) + offset
    start, stop = ctypes.c_void_p(address), ctypes.c_void_p(address + len(code))
    if abi.libc.mprotect(start, ctypes.c_size_t(len(code)), mmap.PROT_READ | mmap.PROT_EXEC):
        raise NoKernels(
            "this process may not make memory executable, as under MemoryDenyWriteExecute=yes"
        )
    if platform.machine() == "aarch64":  # whose instruction cache does not see stores
        _system("libgcc_s.so.1")["__clear_cache"](start, stop)
    return memory, address


_system = functools.cache(ctypes.CDLL)
