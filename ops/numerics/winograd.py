"""Winograd's minimal filtering for 3x3 convolutions: its points, and when integers stay exact.

A row of inputs and a row of the filter are polynomials. Both are sampled at zero, at some pairs of
opposite points and at infinity, and the products of the samples give the row of outputs.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ..core.buffers import Array
from ..core.elements import INT16, INT32, limits

TAPS = 3
# In floats, an output's error is about 6e-7 of the largest input under its tile, for a filter of
# norm 1. If that input is within 2**4 of the largest in its own window, that is 1e-5 of the latter.
MAGNITUDE_RANGE_BITS = 4
# Below these powers of two, no transform or sum can overflow a float32.
LARGEST_INPUT_EXPONENT, LARGEST_WEIGHT_EXPONENT = 72, 20


class Sampling(NamedTuple):
    """Interpolation divides each product by a constant. What the filter's gains leave of that
    goes to the outputs. Integers cannot divide, so theirs come out too large."""

    points: tuple[float, ...]  # the positive one of each pair
    gains: tuple[float, ...]  # of the filter's samples: at zero, at each pair, and at infinity
    multiple: int = 1  # of the true outputs, along each axis

    @property
    def side(self) -> int:
        """Of a tile of outputs."""
        return 2 * len(self.points)

    @property
    def span(self) -> int:
        """Of the inputs under it, and so of its samples."""
        return self.side + TAPS - 1

    @property
    def positions(self) -> int:
        return self.span**2

    @property
    def output_gains(self) -> list[float]:
        """In the order of `gains`."""
        squares = [point**2 for point in self.points]
        at_pairs = [
            2 * s * math.prod(s - other for other in squares if other != s) for s in squares
        ]
        divisors = math.prod(-square for square in squares), *at_pairs, 1
        return [self.multiple / (divisor * gain) for divisor, gain in zip(divisors, self.gains)]

    @property
    def filter_matrix(self) -> Array:
        """From a row's taps to its samples."""
        zero, *gains, infinity = self.gains
        pairs = [
            [gain, gain * sign * point, gain * point**2]
            for gain, point in zip(gains, self.points)
            for sign in (1, -1)
        ]
        return np.array([[zero, 0, 0], *pairs, [0, 0, infinity]])

    @property
    def both_axes(self) -> Array:
        """From a filter's taps, row by row, to its samples, column by column."""
        rows = self.filter_matrix
        return (rows[None, :, :, None] * rows[:, None, None, :]).reshape(self.positions, -1)

    @property
    def shift(self) -> int:
        """The power of two in the outputs' multiple."""
        return 2 * ((self.multiple & -self.multiple).bit_length() - 1)

    @property
    def inverse(self) -> int:
        """Of the rest of that multiple, modulo 2**32."""
        return pow(self.multiple**2 >> self.shift, -1, 2**32)


# Points whose product is 1 have a quarter of the rounding error of the usual 1 and 2.
FLOAT_SAMPLINGS = (
    Sampling((math.sqrt(0.5), math.sqrt(2)), (1, 1, 0.5, 1)),
    Sampling((1,), (-1, 0.5, 1)),
)
# The samples of bytes are at most 100 times as large, and so fit 16 bits.
INTEGER_SAMPLINGS = Sampling((1, 2), (6, 4, 1, 6), 24), Sampling((1,), (-2, 1, 2), 2)


def is_exact(sampling: Sampling, filters: Array) -> bool:
    """For any bytes, with centred `filters` as [output channel, tap, input channel].

    Sums may wrap in 32 bits on the way, so long as the last one fits before its shift.
    """
    magnitudes = np.abs(filters, dtype=INT16)
    both_axes, most = sampling.both_axes, limits(INT16)[1]
    could_overflow = np.abs(both_axes).sum(axis=1).max() * magnitudes.max() > most
    if could_overflow and any(np.abs(both_axes @ taps).max() > most for taps in filters):
        return False
    # Inputs lie in a range of 256 that holds zero, so the weights of one sign bound a sum.
    both, net = (values.sum(axis=(1, 2), dtype=np.int64) for values in (magnitudes, filters))
    return bool(256 * ((both + np.abs(net)) // 2).max() << sampling.shift <= limits(INT32)[1])
