"""int4 values, two to a byte."""

from __future__ import annotations

import math

import numpy as np

from ..core.buffers import Array
from ..core.elements import INT8, UINT8
from ..core.tensor import Int4, Tensor

NIBBLES = UINT8  # the type of packed panels that hold them; no others are unsigned


def unpacked(pairs: Array, start: int, stop: int) -> Array:
    """A range of the values, as int8."""
    part = pairs[start // 2 : (stop + 1) // 2].view(INT8)
    return np.stack([part << 4 >> 4, part >> 4], -1).ravel()[start % 2 :][: stop - start]


def paired(low: Array, high: Array) -> Array:
    return np.asarray(low.view(UINT8) & 15 | high.view(UINT8) << 4)


def whole_value(tensor: Tensor) -> Array:
    """A constant's elements, even if it is int4."""
    if not isinstance(tensor.content, Int4):
        return tensor.value
    return unpacked(tensor.content.pairs, 0, int(tensor.size)).reshape(tensor.shape)


class NibbleMatrices:
    """Stands for an array of [matrix, channel, depth]. Only a slice of channels is unpacked."""

    def __init__(self, pairs: Array, shape: tuple[int, int, int]) -> None:
        self.pairs, self.shape, self.size = pairs, shape, math.prod(shape)

    def __getitem__(self, index: tuple[slice, slice]) -> Array:
        matrices, channels, depth = self.shape
        first, stop, _ = index[1].indices(channels)
        starts = range(0, self.size, channels * depth)
        parts = [unpacked(self.pairs, at + first * depth, at + stop * depth) for at in starts]
        return np.stack(parts).reshape(matrices, -1, depth)
