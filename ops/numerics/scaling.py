"""How the accumulators of a convolution or a matrix product become its outputs."""

from __future__ import annotations

import enum
from dataclasses import dataclass

import numpy as np

from ..core.model import FLOAT32, INT32, INT64, Array, Tensor, constant
from ..core.step import Argument
from ..core.tiers import Tier
from .quantization import quantize_multiplier


class Rounding(enum.Enum):
    FLOAT = enum.auto()  # none: clamp and store
    RAW = enum.auto()  # store the int32 accumulators
    # These four give the reference kernels' double rounding, each at the least cost.
    UNSIGNED = enum.auto()  # multipliers below one half; negative results are clamped away
    AMPLIFIED = enum.auto()  # the same, for any multiplier that overflows no accumulator
    SIGNED = enum.auto()  # multipliers below one half
    GENERAL = enum.auto()
    FLOAT64 = enum.auto()  # one float64 product, as FULLY_CONNECTED does it

    def __repr__(self) -> str:
        return self.name.lower()

    __str__ = __repr__


def plane_names(tier: Tier, rounding: Rounding) -> tuple[str, ...]:
    """The int32 vectors that are packed, in this order, for each vector of channels."""
    if rounding in (Rounding.FLOAT, Rounding.RAW):
        return ()
    if rounding == Rounding.FLOAT64:
        return ("lower_doubles", "upper_doubles")
    if rounding == Rounding.GENERAL:
        return ("multiplier", "left", "right")
    if rounding == Rounding.AMPLIFIED:
        return ("left", *plane_names(tier, Rounding.UNSIGNED))
    if tier.name == "portable":
        return ("multiplier", "right")
    if tier.is_arm:
        return ("multiplier", "left_to_halves")
    shift = "right" if rounding == Rounding.SIGNED else "right_less_one"
    return ("multiplier", "odd_multiplier", "even_nudge", "odd_nudge", shift)


@dataclass
class Scaling:
    bounds: tuple[float, float]
    multipliers: Array | None = None  # real, one for each output channel; None for floats
    zero_point: int = 0
    in_float64: bool = False

    def rounding(self, largest_sums: Array | None) -> Rounding:
        """The cheapest exact way, given a bound on each channel's accumulator if there is one."""
        if self.multipliers is None:
            return Rounding.FLOAT
        if self.in_float64:
            return Rounding.FLOAT64
        multiplier, exponent = quantize_multiplier(self.multipliers)
        large, clamped = (exponent >= 0) & (multiplier != 0), self.bounds[0] == self.zero_point
        if clamped and not large.any():
            return Rounding.UNSIGNED
        if largest_sums is None:
            return Rounding.GENERAL
        if large.any():
            fits = np.all(largest_sums[large] * 2.0 ** (exponent[large] + 1) < 2**31)
            return Rounding.AMPLIFIED if clamped and fits else Rounding.GENERAL
        # x86 adds the shift's half in 32 bits.
        nudged = largest_sums * (multiplier / 2**31) + 2.0 ** (-exponent - 1)
        return Rounding.SIGNED if np.all(nudged < 2**31 - 2) else Rounding.GENERAL

    def arguments(self, rounding: Rounding) -> dict[str, Argument]:
        low, high = self.bounds
        if rounding == Rounding.FLOAT:
            return {"low": float(low), "high": float(high)}
        # Kernels skip the work for an argument that is left out.
        arguments: dict[str, Argument] = {"zero_point": self.zero_point}
        if low != 0:
            arguments["low"] = int(low)
        if high - low < 255:
            arguments["high"] = int(high)
        return arguments

    def pack(self, tier: Tier, rounding: Rounding, channels: Array) -> Tensor:
        """The planes for a list of channel numbers, which fills whole vectors."""
        if self.multipliers is None:
            return constant(np.zeros(0, INT32))
        real = self.multipliers[channels].reshape(-1, tier.lanes)
        if rounding == Rounding.FLOAT64:
            return constant(real.view(INT32))
        multiplier, exponent = quantize_multiplier(real)
        left, right = np.maximum(exponent, 0), np.maximum(-exponent, multiplier == 0)
        nudge = (1 << 30) + (np.ones((), INT64) << (30 + right))
        if rounding == Rounding.AMPLIFIED and "even_nudge" in plane_names(tier, rounding):
            left += right == 0  # x86 always shifts right by 1 or more, so double these first
        planes = {
            "multiplier": multiplier,
            "odd_multiplier": np.roll(multiplier, -1, axis=1),
            "left": left,
            "right": right,
            "left_to_halves": 17 - right,
            "right_less_one": np.maximum(right - 1, 0),
            "even_nudge": np.ascontiguousarray(nudge[:, 0::2]).view(INT32),
            "odd_nudge": np.ascontiguousarray(nudge[:, 1::2]).view(INT32),
        }
        chosen = [planes[name].astype(INT32) for name in plane_names(tier, rounding)]
        return constant(np.stack(chosen, axis=1))


def product_multipliers(
    source: Tensor, weights: Tensor, output: Tensor, count: int
) -> Array | None:
    """input scale * weight scale / output scale, in float64, for `count` channels."""
    if source.dtype == FLOAT32:
        return None
    real = np.float64(source.scale) * weights.scales.astype(np.float64) / np.float64(output.scale)
    return np.broadcast_to(real, count)
