"""Keep a model as it was loaded, even if its file is overwritten.

The runtime maps the file, so `cp` over it changes the weights beneath every later plan, or takes
their pages away. XNNPACK escapes that by packing them just once. We map a copy with the same bytes
in the file's place, which the runtime unmaps as it would the original. The copy is an entry in the
cache, so that it takes memory only while it is read.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
from typing import BinaryIO

from ...cache import storage
from ...ops.core.buffers import Array
from ..abi import libc
from .pages import FilePages

_MAP_FIXED, _MFD_CLOEXEC = 0x10, 1
_COMPARED_AT_ONCE = 1 << 18
_LARGEST_IN_CACHE = storage.MAX_BYTES[storage.MODEL] // 2
_LARGEST_IN_MEMORY = 128 << 20  # A copy goes into memory if the cache cannot take it.
_FREE_SPACE_FACTOR = 4  # A copy must not be what fills the disk.


def map_copy(content: Array, key: str, pages: FilePages) -> bool:
    """Map a copy in place of the file that `content` views, and return whether that worked."""
    if not pages.is_mapped(content):
        return False
    if map_stored(content, key, pages) or (store(content, key) and map_stored(content, key, pages)):
        return True
    with contextlib.suppress(OSError, ValueError):  # A descriptor of -1 gives a ValueError.
        if content.size <= _LARGEST_IN_MEMORY:
            descriptor = libc.memfd_create(b"tflite-accel model", _MFD_CLOEXEC)
            with open(descriptor, "w+b") as file:
                file.write(content.data)
                file.flush()
                return _map_over(content, file)
    return False


def store(content: Array, key: str) -> bool:
    """Write a copy to the cache if there is room for it, and return whether that worked."""
    if content.size > _LARGEST_IN_CACHE or not storage.is_writable():
        return False
    has_room = False
    with contextlib.suppress(OSError):
        disk = os.statvfs(storage.folder())
        has_room = disk.f_bavail * disk.f_frsize >= _FREE_SPACE_FACTOR * content.size
    is_stored = has_room and storage.write(key, content.data, kind=storage.MODEL)
    storage.trim(storage.MODEL)
    return is_stored


def map_stored(content: Array, key: str, pages: FilePages) -> bool:
    """Map the cache's copy if it has the same bytes. Comparing is quicker than its checksum."""
    if not pages.is_mapped(content):
        return False
    with contextlib.suppress(OSError), storage.opened(key, storage.MODEL) as file:
        buffer = (ctypes.c_char * _COMPARED_AT_ONCE)()
        for start in range(0, content.size, _COMPARED_AT_ONCE):
            part = content[start : start + _COMPARED_AT_ONCE]
            is_whole = os.preadv(file.fileno(), [buffer], start) >= part.size
            if not is_whole or libc.memcmp(buffer, part.ctypes.data, part.size):
                return False
            pages.release(part)
        return _map_over(content, file)
    return False


def _map_over(content: Array, file: BinaryIO) -> bool:
    address, flags = content.ctypes.data, mmap.MAP_SHARED | _MAP_FIXED
    return bool(
        libc.mmap(address, content.size, mmap.PROT_READ, flags, file.fileno(), 0) == address
    )
