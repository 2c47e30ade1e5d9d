"""Quantized ADD and SUB: the reference's three rescalings, and a shortcut that equals them."""

from __future__ import annotations

import numpy as np

from ..core.buffers import Array
from ..core.elements import INT16, INT32, DType
from ..core.tensor import Tensor
from .fixed_point import Factor, centred, every_byte, factor

_SEARCH = 4  # how far a weight may move from the nearest integer
# The most by which a candidate's sum, with any bias within _BIAS_SEARCH, can differ from the first
# guess is 2 * 255 * _SEARCH + _BIAS_SEARCH. The reference's own sum is within 255 + 64 of that
# guess. So a pair that is further than _MARGIN from a rounding boundary comes out the same in all.
_BIAS_SEARCH = 2048
_MARGIN = 4096


def headroom(dtype: DType) -> int:
    """The bits by which the operands move up before they are rescaled."""
    return 15 if dtype == INT16 else 20


def common_scale(coarse: Tensor, fine: Tensor) -> tuple[float, Factor]:
    """The scale on which two inputs meet, and the factor that takes the finer one there."""
    common = 2 * float(coarse.scale)
    return common, factor(fine.scale, over=common)


class QuantizedSum:
    """The signed sum of two quantized tensors, of which the first has the larger scale."""

    def __init__(
        self, coarse: Tensor, fine: Tensor, signs: tuple[int, int], output: Tensor
    ) -> None:
        self.inputs, self.signs, self.output = (coarse, fine), signs, output
        common, self.fine_factor = common_scale(coarse, fine)
        self.headroom = headroom(output.dtype)
        self.last = factor(common, 2**-self.headroom, over=output.scale)

    def levels(self, coarse: Array, fine: Array) -> Array:
        """The reference's result. Like the operands, it counts from the zero point."""
        total = self.signs[0] * (coarse << self.headroom - 1)
        return self.last.times(
            total + self.signs[1] * self.fine_factor.times(fine << self.headroom)
        )

    def weights(self, bounds: tuple[float, float]) -> dict[str, int] | None:
        """Integers with which `(a * first_weight + b * second_weight + bias) >> shift` gives
        the reference's clamped result for all 65536 pairs of bytes, if any are found."""
        coarse, fine = (centred(every_byte(tensor.dtype), tensor) for tensor in self.inputs)
        ratios = [
            s * float(t.scale) / float(self.output.scale) for s, t in zip(self.signs, self.inputs)
        ]
        largest = sum(abs(ratio) * np.abs(v).max() for ratio, v in zip(ratios, (coarse, fine)))
        shift = min(31 - int(largest + 2).bit_length(), 30)
        if shift < 18:
            return None
        one, (first, second) = 1 << shift, (round(ratio * 2**shift) for ratio in ratios)

        lifted = (coarse * first + one // 2 + _MARGIN).astype(INT32)
        sums = lifted[:, None] + (fine * second).astype(INT32)
        rows, columns = np.divmod(np.flatnonzero(sums & one - 1 <= 2 * _MARGIN), 256)
        coarse, fine = coarse[rows], fine[columns]
        low, high = (int(limit) - self.output.zero_point for limit in bounds)
        wanted = np.clip(self.levels(coarse, fine), low, high)
        needed = wanted * one - coarse * first - fine * second - one // 2

        # Each pair bounds the bias from below and above, unless the clamp takes care of that.
        moves = np.arange(-_SEARCH, _SEARCH + 1) if len(needed) < 1024 else np.zeros(1, int)
        needed = needed - moves[:, None, None] * coarse - moves[:, None] * fine
        least = needed.max(-1, where=wanted > low, initial=-_BIAS_SEARCH)
        most = (needed + one - 1).min(-1, where=wanted < high, initial=_BIAS_SEARCH)
        for row, column in np.argwhere(least <= most)[:1]:
            first, second = first + int(moves[row]), second + int(moves[column])
            bias = int(least[row, column]) + one // 2
            bias -= first * self.inputs[0].zero_point + second * self.inputs[1].zero_point
            return {"first_weight": first, "second_weight": second, "bias": bias, "shift": shift}
        return None
