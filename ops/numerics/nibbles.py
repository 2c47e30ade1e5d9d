"""Packing and unpacking int4 values, which lie two to a byte with the low half first."""

from __future__ import annotations

import math

import numpy as np

from ..core.buffers import Array
from ..core.elements import INT8, UINT8
from ..core.tensor import Int4, Tensor

# This type marks a panel of int4 weights. No other panel of bytes is unsigned.
NIBBLES = UINT8


def unpacked(pairs: Array, start: int, stop: int) -> Array:
    """Return the values from index `start` up to `stop`, as int8."""
    part = pairs[start // 2 : (stop + 1) // 2].view(INT8)
    low, high = (part << 4) >> 4, part >> 4  # The right shifts extend the signs.
    return np.stack([low, high], axis=-1).ravel()[start % 2 :][: stop - start]


def paired(low: Array, high: Array) -> Array:
    """Pack two arrays of int8 into the low and the high halves of bytes."""
    return np.asarray((low.view(UINT8) & 15) | (high.view(UINT8) << 4))


def unpacked_value(tensor: Tensor) -> Array:
    """Return a constant's elements, unpacked if it is int4."""
    if not isinstance(tensor.content, Int4):
        return tensor.value
    return unpacked(tensor.content.pairs, 0, int(tensor.size)).reshape(tensor.shape)


class NibbleMatrices:
    """An int4 array of [matrix, channel, depth]. `[:, a:b]` unpacks just those channels."""

    def __init__(self, pairs: Array, shape: tuple[int, int, int]) -> None:
        self.pairs = pairs
        self.shape = shape
        self.size = math.prod(shape)

    def __getitem__(self, index: tuple[slice, slice]) -> Array:
        matrices, channels, depth = self.shape
        first, stop, _ = index[1].indices(channels)
        starts = range(0, self.size, channels * depth)
        parts = [unpacked(self.pairs, at + first * depth, at + stop * depth) for at in starts]
        return np.stack(parts).reshape(matrices, -1, depth)
