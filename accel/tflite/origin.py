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

from ..ops.core.buffers import Array
from ..ops.core.elements import UINT8
from ..ops.core.errors import Unsupported
from ..ops.core.tiers import Target
from . import abi
from .contexts import every_subgraph, is_at_least_2_14
from .layout import safe_reader
from .pages import FilePages

_ALLOCATION = struct.Struct("16xiiPN")  # its kind, a mapped file's descriptor, its start and size
_MAPPED, _KINDS = 0, range(3)
_LARGEST_FILE = 128 << 20  # a larger one takes longer to hash and store than to plan
_HASHED_AT_ONCE = 1 << 20


class Origin:
    """What the subgraphs of one interpreter share."""

    def __init__(self, address: int | None, context: abi.Context) -> None:
        self.address, self.pages = address, FilePages()
        # Its `LoadedModel` for each target, while some subgraph has one.
        self.loaded: weakref.WeakValueDictionary[Target, Any] = weakref.WeakValueDictionary()
        self.content: Array = np.empty(0, UINT8)
        self._descriptor: int | None = None
        self._stamp: object = None
        self._numbers: dict[int, int] = {}
        # An old runtime cannot say which subgraph is which, so there the bytes are no use.
        if address and is_at_least_2_14(context):
            self._find_content(context)

    def _find_content(self, context: abi.Context) -> None:
        with contextlib.suppress(Unsupported, OSError), safe_reader() as read:
            kind, descriptor, start, size = _ALLOCATION.unpack(read(self.address, _ALLOCATION.size))
            is_sized = kind in _KINDS and 8 <= size <= _LARGEST_FILE
            if is_sized and read(start + 4, 4) == b"TFL3" and read(start + size - 1, 1):
                if kind == _MAPPED:
                    self._descriptor, self._stamp = descriptor, _stamp(descriptor)
                self._numbers = {ctypes.addressof(c): n for n, c in every_subgraph(context)}
                self.content = np.frombuffer((ctypes.c_char * size).from_address(start), UINT8)

    @property
    def is_file(self) -> bool:
        """Rather than bytes that the program gave, which it may want to keep off the disk."""
        return self._descriptor is not None

    @property
    def is_unchanged(self) -> bool:
        """A file that is overwritten changes beneath us."""
        try:
            return self._descriptor is None or _stamp(self._descriptor) == self._stamp
        except OSError:
            return False

    def name_of(self, context: abi.Context) -> tuple[str, int] | None:
        """A subgraph's name in any process, if it can have one."""
        number = self._numbers.get(ctypes.addressof(context))
        return None if number is None else (self._digest, number)

    @functools.cached_property
    def _digest(self) -> str:
        hashed = hashlib.sha256()
        for start in range(0, self.content.size, _HASHED_AT_ONCE):
            hashed.update((part := self.content[start : start + _HASHED_AT_ONCE]).data)
            self.pages.release(part)
        return hashed.hexdigest()


def address_of(context: abi.Context) -> int | None:
    """One that the subgraphs of a loaded model have in common, while it lives."""
    address = _allocation(context)
    if not address and is_at_least_2_14(context):
        with contextlib.closing(every_subgraph(context)) as subgraphs:
            return next(filter(None, (_allocation(other) for _, other in subgraphs)), None)
    return address


def _allocation(context: abi.Context) -> int | None:
    tensors = (context.tensors[index] for index in range(context.tensors_size))
    return next((raw.allocation for raw in tensors if raw.allocation), None)


def _stamp(descriptor: int) -> object:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
