"""Quantized ADD and SUB: the reference's three rescalings, and a shortcut that equals them."""

from __future__ import annotations

import numpy as np

from ..core.buffers import Array
from ..core.elements import INT16, INT32, DType
from ..core.tensor import Tensor
from .fixed_point import Factor, centred, every_byte, factor

# The search moves each weight up to _SEARCH from the nearest integer, and the bias up to
# _BIAS_SEARCH. Both ranges are estimates: wider ones would find more, but take longer at load.
_SEARCH, _BIAS_SEARCH = 4, 2048
# A candidate's sum is within 2 * 255 * _SEARCH + _BIAS_SEARCH of the first guess's, and the
# reference's sum is within 255 + 64 of it. So a pair of bytes whose sum is further than _MARGIN
# from a rounding boundary gives the same result in all of them, and need not be checked.
_MARGIN = 4096


def headroom(dtype: DType) -> int:
    """Return the bits by which the reference shifts the operands left before rescaling them."""
    return 15 if dtype == INT16 else 20


def common_scale(coarse: Tensor, fine: Tensor) -> tuple[float, Factor]:
    """Return the scale on which two inputs are added, and the Factor that takes `fine` there."""
    common = 2 * float(coarse.scale)
    return common, factor(fine.scale, over=common)


class QuantizedSum:
    """The signed sum of two quantized tensors, of which the first has the larger scale."""

    def __init__(
        self, coarse: Tensor, fine: Tensor, signs: tuple[int, int], output: Tensor
    ) -> None:
        self.inputs = coarse, fine
        self.signs = signs
        self.output = output
        common, self.fine_factor = common_scale(coarse, fine)
        self.headroom = headroom(output.dtype)
        self.last = factor(common, 2**-self.headroom, over=output.scale)

    def reference(self, coarse: Array, fine: Array) -> Array:
        """Return the reference's result. It and the operands are without their zero points."""
        # The common scale is twice the coarse one, so the coarse operand's factor is 1/2.
        first = coarse << (self.headroom - 1)
        second = self.fine_factor.times(fine << self.headroom)
        return self.last.times(self.signs[0] * first + self.signs[1] * second)

    def weights(self, bounds: tuple[float, float]) -> dict[str, int] | None:
        """Search for the integers of `(a * first_weight + b * second_weight + bias) >> shift`.

        That must give the reference's clamped result for all 65536 pairs of bytes. Return them as a
        kernel's arguments, or None if the search fails.
        """
        coarse, fine = (centred(every_byte(tensor.dtype), tensor) for tensor in self.inputs)
        ratios = [
            s * float(t.scale) / float(self.output.scale) for s, t in zip(self.signs, self.inputs)
        ]
        largest = sum(abs(ratio) * np.abs(v).max() for ratio, v in zip(ratios, (coarse, fine)))
        # Use as many fractional bits as leave room for the largest sum in an int32.
        shift = min(31 - int(largest + 2).bit_length(), 30)
        if shift < 18:  # With so few, more than 1 pair in 32 would be near a boundary.
            return None
        one = 1 << shift
        first, second = (round(ratio * one) for ratio in ratios)

        # Keep only the pairs whose sum lies near a rounding boundary.
        lifted = (coarse * first + one // 2 + _MARGIN).astype(INT32)
        sums = lifted[:, None] + (fine * second).astype(INT32)
        is_near = (sums & (one - 1)) <= 2 * _MARGIN
        rows, columns = np.divmod(np.flatnonzero(is_near), 256)
        coarse, fine = coarse[rows], fine[columns]
        low, high = (int(limit) - self.output.zero_point for limit in bounds)
        wanted = np.clip(self.reference(coarse, fine), low, high)
        needed = wanted * one - coarse * first - fine * second - one // 2

        # Try each move of each weight, unless there are too many pairs to check them all on.
        moves = np.arange(-_SEARCH, _SEARCH + 1) if len(needed) < 1024 else np.zeros(1, int)
        needed = needed - moves[:, None, None] * coarse - moves[:, None] * fine
        # Each pair bounds the bias from below and above, unless the clamp takes care of that.
        least = needed.max(-1, where=wanted > low, initial=-_BIAS_SEARCH)
        most = (needed + one - 1).min(-1, where=wanted < high, initial=_BIAS_SEARCH)
        solutions = np.argwhere(least <= most)
        if not len(solutions):
            return None
        row, column = solutions[0]
        first, second = first + int(moves[row]), second + int(moves[column])
        bias = int(least[row, column]) + one // 2
        bias -= first * self.inputs[0].zero_point + second * self.inputs[1].zero_point
        return {"first_weight": first, "second_weight": second, "bias": bias, "shift": shift}
