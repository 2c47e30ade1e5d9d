"""Winograd's transforms for 3x3 convolutions: their points, and when integers stay exact.

A row of inputs and a row of the filter are treated as polynomials. Each is transformed by
evaluating it at zero, at some pairs of opposite points, and at infinity. The transformed rows are
multiplied point by point, and the output transform interpolates a row of outputs from the products.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ..core.buffers import Array
from ..core.elements import INT16, INT32, limits

TAPS = 3
# In floats, an output's error is about 6e-7 of the largest input under its tile, for a filter of
# norm 1. If that input is at most 2**4 times the largest in the output's own window, the error is
# 1e-5 of the window's largest input. The fix-up computes all other outputs directly.
MAGNITUDE_RANGE_BITS = 4
# If inputs and weights are below these powers of two, no transform or sum can overflow a float32.
LARGEST_INPUT_EXPONENT, LARGEST_WEIGHT_EXPONENT = 72, 20


class Transform(NamedTuple):
    """The transform F(side, 3), given by its points and by the scaling of its filter transform.

    Interpolation divides each product by a constant. The filter transform takes part of that as its
    `gains`, and the output transform takes the rest. Integers cannot divide, so their outputs come
    out `multiple` times too large along each axis.
    """

    positive_points: tuple[float, ...]  # Each stands for itself and its negative.
    gains: tuple[float, ...]  # There is one for zero, one for each pair, and one for infinity.
    multiple: int = 1

    @property
    def side(self) -> int:
        """The side of a tile of outputs."""
        return 2 * len(self.positive_points)

    @property
    def span(self) -> int:
        """The side of the inputs under a tile, which is also the number of points along an axis."""
        return self.side + TAPS - 1

    @property
    def point_count(self) -> int:
        """The number of transform points in two dimensions. Each takes one GEMM."""
        return self.span**2

    @property
    def output_gains(self) -> list[float]:
        """The output transform's factor for each point, in the order of `gains`."""
        squares = [point**2 for point in self.positive_points]
        at_pairs = [
            2 * s * math.prod(s - other for other in squares if other != s) for s in squares
        ]
        divisors = math.prod(-square for square in squares), *at_pairs, 1
        return [self.multiple / (divisor * gain) for divisor, gain in zip(divisors, self.gains)]

    @property
    def filter_matrix(self) -> Array:
        """The matrix G, which transforms one row of a filter."""
        zero, *gains, infinity = self.gains
        pairs = [
            [gain, gain * sign * point, gain * point**2]
            for gain, point in zip(gains, self.positive_points)
            for sign in (1, -1)
        ]
        return np.array([[zero, 0, 0], *pairs, [0, 0, infinity]])

    @property
    def filter_matrix_2d(self) -> Array:
        """The matrix from a filter's taps, row by row, to its transform, column by column."""
        rows = self.filter_matrix
        return (rows[None, :, :, None] * rows[:, None, None, :]).reshape(self.point_count, -1)

    @property
    def shift(self) -> int:
        """The exponent of the greatest power of two that divides `multiple`**2."""
        return 2 * ((self.multiple & -self.multiple).bit_length() - 1)

    @property
    def inverse(self) -> int:
        """The inverse modulo 2**32 of the odd part of `multiple`**2."""
        return pow(self.multiple**2 >> self.shift, -1, 2**32)


# Points whose product is 1 have a quarter of the rounding error of the usual 1 and 2.
FLOAT_TRANSFORMS = (
    Transform((math.sqrt(0.5), math.sqrt(2)), gains=(1, 1, 0.5, 1)),
    Transform((1,), gains=(-1, 0.5, 1)),
)
# The input transform multiplies a byte's magnitude by 100 at most, so its results fit 16 bits.
INTEGER_TRANSFORMS = (
    Transform((1, 2), gains=(6, 4, 1, 6), multiple=24),
    Transform((1,), gains=(-2, 1, 2), multiple=2),
)


def is_exact(transform: Transform, filters: Array) -> bool:
    """Whether an integer transform gives exact results for these filters on any input bytes.

    `filters` are [output channel, tap, input channel], less their zero point. Their transforms must
    fit 16 bits. Intermediate sums may overflow 32 bits, since the arithmetic is modular, but each
    output must fit before its final shift.
    """
    magnitudes = np.abs(filters, dtype=INT16)
    filter_matrix_2d = transform.filter_matrix_2d
    most = limits(INT16)[1]
    could_overflow = np.abs(filter_matrix_2d).sum(axis=1).max() * magnitudes.max() > most
    if could_overflow and any(np.abs(filter_matrix_2d @ taps).max() > most for taps in filters):
        return False
    # Inputs lie in a range of 256 that holds zero, so the weights of one sign bound a sum.
    absolute, net = (values.sum(axis=(1, 2), dtype=np.int64) for values in (magnitudes, filters))
    of_one_sign = ((absolute + np.abs(net)) // 2).max()
    return bool((256 * of_one_sign) << transform.shift <= limits(INT32)[1])
