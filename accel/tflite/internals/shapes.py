"""Copy the shapes of all a subgraph's tensors at once. One by one, that would slow every start."""

from __future__ import annotations

import ctypes
import hashlib
from typing import Any

import numpy as np

from ...ops.core.buffers import Array
from ...ops.core.elements import INT32
from .. import abi

_ALL_MEMORY: Any = ctypes.c_char * (1 << 62)
_UNTAGGED = (1 << 56) - 1  # On Arm, the top byte of a pointer may hold a tag.


class TensorShapes:
    """The shapes as they were when this was made."""

    def __init__(self, context: abi.Context) -> None:
        pointers = np.asarray(abi.tensor_words(context, abi.Tensor.dims.offset))
        self._indices = pointers.nonzero()[0]  # The other tensors have no shape.
        arrays = (pointers[self._indices] & _UNTAGGED) >> 2
        # A TfLiteIntArray is a count, and then the elements.
        self._ranks = np.maximum(_int32s_at(arrays), 0)
        self._stops = self._ranks.cumsum()
        places = (arrays - self._stops + self._ranks).repeat(self._ranks)
        self._sizes = _int32s_at(places + np.arange(1, places.size + 1))

    def digest(self) -> str:
        parts = self._indices.tobytes(), self._ranks.tobytes(), self._sizes.tobytes()
        return f"{self._indices.size} {hashlib.sha256(b''.join(parts)).hexdigest()}"

    def by_index(self) -> dict[int, tuple[int, ...]]:
        sizes = self._sizes.tolist()
        spans = zip(self._indices.tolist(), self._ranks.tolist(), self._stops.tolist())
        return {index: tuple(sizes[stop - rank : stop]) for index, rank, stop in spans}


def _int32s_at(places: Array) -> Array:
    """Follow many pointers in one call. Each place is an address over 4."""
    # The view starts at the second int32, since NumPy takes a null address for no buffer at all.
    return np.frombuffer(_ALL_MEMORY.from_address(4), INT32).take(places - 1)
