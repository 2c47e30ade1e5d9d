"""The model that a subgraph comes from, and the bytes of its file, which name it in the cache.

No function of the context gives them. A constant points to the runtime's record of the file, which
we read in a way that cannot crash.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import struct
import weakref
from typing import Any

import numpy as np

from ...cache import storage, toolchain
from ...ops.core.buffers import Array
from ...ops.core.elements import UINT8
from ...ops.core.errors import Unsupported
from ...ops.target.tiers import Target
from .. import abi
from ..contexts import every_subgraph, is_at_least_2_14
from . import snapshot
from .layout import safe_reader
from .pages import FilePages

# These are an Allocation's kind, a mapped file's descriptor, and the start and size of its bytes.
_ALLOCATION = struct.Struct("16xiiPN")
_KINDS = range(3)  # Allocation::Type is a mapped file, a copy of a file, or the program's memory.
_MAPPED = 0
_LARGEST_HASHED = 128 << 20  # A larger file takes longer to hash and store than to plan.
_HASHED_AT_ONCE = 1 << 20


class Origin:
    """The loaded model that the subgraphs of one interpreter share."""

    def __init__(self, address: int | None, context: abi.Context) -> None:
        self.address = address
        self.pages = FilePages()
        # This has the `SharedConstants` for each target, while some compiled subgraph uses them.
        self.constants: weakref.WeakValueDictionary[Target, Any] = weakref.WeakValueDictionary()
        self.content: Array = np.empty(0, UINT8)  # It stays empty if the bytes cannot be found.
        self._descriptor: int | None = None
        self._stamp: object = None
        self._numbers: dict[int, int] = {}  # These number the subgraphs, by context address.
        self._is_copied = False
        if address:
            self._find_content()
        if 0 < self.content.size <= _LARGEST_HASHED:  # A runtime before 2.14 lists no subgraph.
            self._numbers = {ctypes.addressof(other): n for n, other in every_subgraph(context)}
        if self.is_file:
            is_copied = self._map_copy()
            self.require_as_loaded()  # The copy counts only if the file did not change meanwhile.
            self._is_copied = is_copied

    def _find_content(self) -> None:
        """Set `content` if the runtime's record leads to readable bytes that look like a model."""
        with contextlib.suppress(Unsupported, OSError), safe_reader() as read:
            kind, descriptor, start, size = _ALLOCATION.unpack(read(self.address, _ALLOCATION.size))
            is_sized = kind in _KINDS and size >= 8  # Bytes 4 to 7 identify a FlatBuffer's schema.
            if is_sized and read(start + 4, 4) == b"TFL3" and read(start + size - 1, 1):
                if kind == _MAPPED:
                    self._descriptor, self._stamp = descriptor, _stamp(descriptor)
                self.content = np.frombuffer((ctypes.c_char * size).from_address(start), UINT8)

    def _map_copy(self) -> bool:
        """Map the model's snapshot in place of its file, and return whether that worked.

        Hashing is slow, so the cache remembers each file's digest. That counts only if the snapshot
        which it names has the very bytes of the file.
        """
        key = self._digest_key()
        stored = (storage.read(key, storage.DIGEST) or b"").decode() if key else ""
        if stored and snapshot.map_stored(self.content, toolchain.key(stored), self.pages):
            self._digest = stored
            return True
        if key and self._digest != stored and storage.is_writable():
            storage.write(key, self._digest.encode(), kind=storage.DIGEST)
        return snapshot.map_copy(self.content, self._copy_key, self.pages)

    def _digest_key(self) -> str:
        """Return the key of the entry that holds the digest of the file as it is now.

        It is empty if the file is not hashed, or is so new that a change could get the same time.
        """
        assert self._descriptor is not None
        ctime_ns = os.fstat(self._descriptor).st_ctime_ns  # No program can set this time back.
        if self.content.size > _LARGEST_HASHED or not toolchain.has_settled(ctime_ns):
            return ""
        return toolchain.key(self._stamp, ctime_ns, self.content.size)

    @property
    def is_file(self) -> bool:
        """Whether the model was loaded by its path, and not from bytes that the program gave."""
        return self._descriptor is not None

    @property
    def is_file_unchanged(self) -> bool:
        """Whether the model's file has not been overwritten since it was loaded."""
        try:
            return self._descriptor is None or _stamp(self._descriptor) == self._stamp
        except OSError:
            return False

    def require_as_loaded(self) -> None:
        """Raise if the bytes have changed, or a plan would mix two files' nodes and weights."""
        if not (self._is_copied or self.is_file_unchanged):
            raise RuntimeError("the model's file has been overwritten; make a new interpreter")

    def store_copy(self) -> None:
        """Store the model's snapshot now, for a machine that cannot write to its cache."""
        if self._numbers:
            snapshot.store(self.content, self._copy_key)

    def name_of(self, context: abi.Context) -> tuple[str, int] | None:
        """Return a name that a subgraph has in any process: its model's digest, and its number."""
        number = self._numbers.get(ctypes.addressof(context))
        return None if number is None else (self._digest, number)

    @property
    def _copy_key(self) -> str:
        is_hashed = self.content.size <= _LARGEST_HASHED
        return toolchain.key(self._digest if is_hashed else self._stamp)

    @functools.cached_property
    def _digest(self) -> str:
        hashed = hashlib.sha256()
        for start in range(0, self.content.size, _HASHED_AT_ONCE):
            part = self.content[start : start + _HASHED_AT_ONCE]
            hashed.update(part.data)
            self.pages.release(part)
        return hashed.hexdigest()


def address_of(context: abi.Context) -> int | None:
    """Return the address of the runtime's record of the model, which its subgraphs share."""
    address = _allocation(context)
    if not address and is_at_least_2_14(context):
        with contextlib.closing(every_subgraph(context)) as subgraphs:
            return next(filter(None, (_allocation(other) for _, other in subgraphs)), None)
    return address


def _allocation(context: abi.Context) -> int | None:
    tensors = (context.tensors[index] for index in range(context.tensors_size))
    return next((raw.allocation for raw in tensors if raw.allocation), None)


def _stamp(descriptor: int) -> object:
    """Return what changes when a file is written. Its ctime would also follow a rename."""
    status = os.fstat(descriptor)
    return status.st_ino, status.st_size, status.st_mtime_ns
