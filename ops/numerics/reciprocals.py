"""Quantizing by two multiplies in place of a division, where that is shown to round alike."""

from __future__ import annotations

import numpy as np

from ..core.buffers import Array
from ..core.elements import FLOAT32, INT32

_STEPS = 256  # A byte saturates within this many quantization steps of its zero point.
# This many floats are tried on each side of a tie. Either expression is within an ulp or two of
# the true quotient, so further ones cannot round differently.
_NEIGHBOURS = 4


def split_inverse(scale: np.float32) -> tuple[float, float] | None:
    """Return `high` and `low` such that `fma(x, high, x * low)` quantizes as `x / scale` does.

    Both expressions rise with `x`, so they agree everywhere if they agree around each tie. If they
    do not, the result is None. Both factors are positive, so an infinity stays one.
    """
    if not 2.0**-60 < scale < 2.0**60:  # Stay far from float32's underflow and overflow.
        return None
    inverse = 1 / float(scale)
    high = np.float32(inverse)
    if float(high) >= inverse:  # Round down, so that `low` is positive.
        high = np.nextafter(high, np.float32(0))
    low = np.float32(inverse - float(high))
    ties = ((np.arange(_STEPS) + 0.5) * float(scale)).astype(FLOAT32).view(INT32)
    values = (ties[:, None] + np.arange(-_NEIGHBOURS, _NEIGHBOURS + 1, dtype=INT32)).view(FLOAT32)
    # Float64 holds the product exactly. The sum may round, so it is tried a step to each side.
    sums = values.astype(float) * float(high) + values * low
    wanted = _rounded(values / scale)
    sides = (np.nextafter(sums, toward).astype(FLOAT32) for toward in (0, np.inf))
    agree = all(np.array_equal(_rounded(side), wanted) for side in sides)
    return (float(high), float(low)) if agree else None


def _rounded(quotients: Array) -> Array:
    return np.floor(quotients.astype(float) + 0.5)
