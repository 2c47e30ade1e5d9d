"""The arguments that the kernels of GEMMs and convolutions have in common."""

from __future__ import annotations

from ...numerics.scaling import Rounding
from ..call import (
    ABSENT,
    Address,
    Call,
    Integer,
    MaybeAddress,
    MaybeInteger,
    MaybeNumber,
    MaybeReal,
)


class EpilogueCall(Call):
    """How accumulators start, and how they become outputs."""

    rounding: Rounding
    target: Address  # bytes are uint8, unless they are int8s that need no clamp
    bias: Address  # if it is int64, so are the sums
    requantization: MaybeAddress = ABSENT  # as `scaling.pack_requantization` lays them out
    scales: MaybeAddress = ABSENT  # of each channel's weights
    ranges: MaybeAddress = ABSENT  # of an input that was quantized as the model ran
    range_stride: MaybeInteger = ABSENT  # from row to row, unless all have the same
    sums: MaybeAddress = ABSENT  # of each channel's weights, negated, if there is a zero point
    factor: MaybeReal = ABSENT
    zero_point: MaybeInteger = ABSENT
    low: MaybeNumber = ABSENT
    high: MaybeNumber = ABSENT
    addend: MaybeAddress = ABSENT  # laid out as the target
    sum_low: MaybeReal = ABSENT
    sum_high: MaybeReal = ABSENT


class RepackCall(Call, builder="kernel.repack"):
    source: Address
    target: Address
    positions: Address
    slabs: Integer
    count: Integer
    source_stride: Integer
    target_stride: Integer
    zero_point: Integer
