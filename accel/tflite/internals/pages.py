"""Find the mapping of a model's file, and give back the pages whose weights have been packed."""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

from ...ops.core.buffers import Array
from ..abi import libc


class FilePages:
    """Releases pages of shared, read-only mappings only. A later read just maps them again."""

    PART_BYTES = 1 << 18  # This estimate fits a level 2 cache.

    def __init__(self) -> None:
        self._mappings: list[range] | None = None

    def is_mapped(self, values: Array) -> bool:
        if self._mappings is None:
            self._mappings = [*shared_read_only_mappings()]
        start = values.ctypes.data
        stop = start + values.nbytes
        return any(start in mapping and stop <= mapping.stop for mapping in self._mappings)

    def release(self, values: Array) -> None:
        """Release the pages that lie wholly inside `values`."""
        address = values.ctypes.data
        start = (address + mmap.PAGESIZE - 1) // mmap.PAGESIZE * mmap.PAGESIZE
        stop = (address + values.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
        if values.flags.c_contiguous and start < stop and self.is_mapped(values):
            libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)

    def in_parts(self, content: Array) -> Iterator[Array]:
        """Yield a model in parts, and release each, so that reading it all takes little memory."""
        for start in range(0, content.size, self.PART_BYTES):
            yield (part := content[start : start + self.PART_BYTES])
            self.release(part)


def is_mapping_of(content: Array, descriptor: int) -> bool:
    """Whether `content` is a mapping of the very file that a descriptor has open."""
    start = content.ctypes.data
    stop = start + content.size + -content.size % mmap.PAGESIZE
    try:
        mapped = os.readlink(f"/proc/self/map_files/{start:x}-{stop:x}")
        return mapped == os.readlink(f"/proc/self/fd/{descriptor}")
    except OSError:
        return False


def shared_read_only_mappings() -> dict[range, bytes]:
    """Return each such mapping's addresses, with the path of its file."""
    try:
        lines = Path("/proc/self/maps").read_bytes().splitlines()
    except OSError:
        return {}
    # A line has the addresses, the permissions, three more fields and the path. Few need splitting.
    fields = (line.split(maxsplit=5) for line in lines if b" r--s " in line)
    spans = ((*words[0].split(b"-"), words[-1]) for words in fields if words[1] == b"r--s")
    return {range(int(start, 16), int(stop, 16)): path for start, stop, path in spans}
