"""How the accumulators of a convolution or a matrix product become its outputs."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..compute.step import Bounds
from ..core.buffers import Array
from ..core.elements import INT16, INT32, INT64, DType, is_quantized, limits
from ..core.tensor import Ref, Tensor, constant, zeros
from ..target.tiers import Tier
from .quantization import activation_range, quantize_multiplier


class Rounding(enum.Enum):
    FLOAT = enum.auto()  # none: clamp and store
    SCALED = enum.auto()  # the same, for sums of quantized weights that are yet to be scaled
    RAW = enum.auto()  # store the int32 accumulators
    # These four give the reference kernels' double rounding, each at the least cost.
    UNSIGNED = enum.auto()  # multipliers below one half; negative results are clamped away
    AMPLIFIED = enum.auto()  # the same, for any multiplier that overflows no accumulator
    SIGNED = enum.auto()  # multipliers below one half
    GENERAL = enum.auto()
    FLOAT64 = enum.auto()  # one float64 product, as FULLY_CONNECTED does it
    # These two give the single rounding of the reference's 64-bit sums, with 15-bit multipliers.
    SINGLE = enum.auto()  # multipliers below one half, and sums that may saturate at 32 bits
    SINGLE_WIDE = enum.auto()

    def __repr__(self) -> str:
        return self.name.lower()

    __str__ = __repr__
    __hash__ = object.__hash__  # Enum's own is in Python, and planning asks for it often


@functools.cache
def requantization_names(tier: Tier, rounding: Rounding) -> tuple[str, ...]:
    """The int32 vectors that are packed, in this order, for each vector of channels."""
    if rounding in (Rounding.FLOAT, Rounding.SCALED, Rounding.RAW):
        return ()
    if rounding == Rounding.FLOAT64:
        return ("lower_doubles", "upper_doubles")
    if rounding == Rounding.GENERAL:
        return ("multiplier", "left", "right")
    if rounding == Rounding.AMPLIFIED:
        return ("left", *requantization_names(tier, Rounding.UNSIGNED))
    if rounding == Rounding.SINGLE_WIDE:
        return ("short_multiplier", "shift")
    if tier.name == "portable" or (tier.is_arm and rounding == Rounding.SINGLE):
        return ("multiplier", "right")
    if tier.is_arm:
        return ("multiplier", "left_to_halves")
    shift = "right" if rounding == Rounding.SIGNED else "right_less_one"
    return ("multiplier", "odd_multiplier", "even_nudge", "odd_nudge", shift)


class Scaling(NamedTuple):
    bounds: Bounds
    # A channel's multiplier is input scale * weight scale / output scale, in float64.
    weight_scales: Sequence[float] = ()  # for each output channel or for all; none for floats
    input_scale: float = 0
    output_scale: float = 0
    zero_point: int = 0
    in_float64: bool = False
    in_64_bits: bool = False  # whether the reference's sums are, where others wrap at 32
    to_shorts: bool = False  # whether the results are int16s, which have no zero point

    def clamp_fields(self, bounds: Bounds) -> dict[str, int]:
        low, high = map(int, bounds)
        if self.to_shorts:
            ends = zip(("low", "high"), (low, high), limits(INT16))
            return {name: end for name, end, limit in ends if end != limit}
        fields = {"zero_point": self.zero_point}
        if low != 0:
            fields["low"] = low
        if high - low < 255:
            fields["high"] = high
        return fields


def pack_requantization(
    tier: Tier, steps: Sequence[Scaling], counts: Array, real: Array, largest: Array
) -> list[tuple[Rounding, Ref]]:
    """For each step the cheapest exact rounding, and its planes.

    Each has `counts` lanes, which fill whole vectors. For the lanes of all in turn, `real` are the
    multipliers, and `largest` bounds the accumulators, if it is finite.
    """
    multiplier, exponent = quantize_multiplier(real)
    large = (exponent >= 0) & (multiplier != 0)
    overflows = large & ~(np.ldexp(largest, exponent + 1) < 2**31)
    # x86 adds the shift's half in 32 bits.
    nudge_overflows = ~(largest * (multiplier / 2**31) + np.ldexp(0.5, -exponent) < 2**31 - 2)
    # A sum may saturate if its result then does too, and would not have wrapped.
    needs_64_bits = (largest >= 2**31) & ~((real >= 2**-15) & (largest < 2.0 ** (30 - exponent)))
    by_lane = [large, overflows, nudge_overflows, needs_64_bits]
    flags = np.logical_or.reduceat(by_lane, counts.cumsum() - counts, 1)
    roundings = [_cheapest(step, *flag) for step, flag in zip(steps, flags.T.tolist())]

    starts: dict[Rounding, Ref] = {}
    for rounding in dict.fromkeys(roundings):
        lanes = np.repeat([chosen is rounding for chosen in roundings], counts)
        if rounding is Rounding.FLOAT64:
            starts[rounding] = constant(real[lanes].view(INT32)).at()
        else:
            starts[rounding] = pack_multipliers(
                tier, rounding, multiplier[lanes], exponent[lanes]
            ).at()
    packed = []
    for rounding, count in zip(roundings, counts.tolist()):
        packed.append((rounding, starts[rounding]))
        starts[rounding] = starts[rounding].advance(
            count * len(requantization_names(tier, rounding))
        )
    return packed


def _cheapest(
    step: Scaling, large: bool, overflows: bool, nudge_overflows: bool, needs_64_bits: bool
) -> Rounding:
    clamps_negatives = step.bounds[0] == step.zero_point
    if step.in_float64:
        return Rounding.FLOAT64
    if step.in_64_bits:
        return Rounding.SINGLE_WIDE if large or needs_64_bits else Rounding.SINGLE
    if step.to_shorts:  # the cheaper ways end in bytes
        return Rounding.GENERAL
    if large:
        return Rounding.AMPLIFIED if clamps_negatives and not overflows else Rounding.GENERAL
    if clamps_negatives:
        return Rounding.UNSIGNED
    return Rounding.GENERAL if nudge_overflows else Rounding.SIGNED


def pack_multipliers(tier: Tier, rounding: Rounding, multiplier: Array, exponent: Array) -> Tensor:
    names = requantization_names(tier, rounding)
    multiplier, exponent = multiplier.reshape(-1, tier.lanes), exponent.reshape(-1, tier.lanes)
    right = np.maximum(-exponent, multiplier == 0)
    packed = zeros((len(multiplier), len(names), tier.lanes), INT32)
    requantization = dict(zip(names, packed.value.swapaxes(0, 1)))
    if rounding in (Rounding.SINGLE, Rounding.SINGLE_WIDE):
        multiplier = np.minimum((multiplier + (1 << 15)) >> 16, limits(INT16)[1]) << 16
    if rounding == Rounding.SINGLE_WIDE:
        requantization["short_multiplier"][...], requantization["shift"][...] = (
            multiplier >> 16,
            15 - exponent,
        )
        return packed
    requantization["multiplier"][...] = multiplier
    if "left" in requantization:
        requantization["left"][...] = np.maximum(exponent, 0)
    if "right" in requantization:
        requantization["right"][...] = right
    if "left_to_halves" in requantization:
        requantization["left_to_halves"][...] = 17 - right
    if "right_less_one" in requantization:
        requantization["right_less_one"][...] = np.maximum(right - 1, 0)
    if "even_nudge" in requantization:
        nudge = ((1 << 30) << right) + (0 if rounding == Rounding.SINGLE else 1 << 30)
        requantization["odd_multiplier"][:, :-1] = multiplier[:, 1:]
        requantization["even_nudge"].view(INT64)[...] = nudge[:, 0::2]
        requantization["odd_nudge"].view(INT64)[...] = nudge[:, 1::2]
        if "left" in requantization:  # x86 always shifts right by 1 or more, so double these first
            requantization["left"] += right == 0
    return packed


def scaling_of(
    source: Tensor, weights: Tensor, output: Tensor, activation: int, sum_type: DType = INT64
) -> Scaling:
    """`sum_type` is what the reference sums int16 inputs in."""
    bounds = activation_range(activation, output)
    if not is_quantized(source.dtype):
        return Scaling(bounds)
    scales = weights.quantization.scales, float(source.scale), float(output.scale)
    in_64_bits = source.dtype == INT16 and sum_type == INT64
    return Scaling(bounds, *scales, output.zero_point, in_64_bits=in_64_bits)


UNSCALED = Scaling((-math.inf, math.inf))
