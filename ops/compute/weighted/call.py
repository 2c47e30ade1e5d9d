"""The arguments that the kernels of GEMMs and convolutions have in common."""

from __future__ import annotations

from ...numerics.scaling import Rounding
from ..call import (
    ABSENT,
    Address,
    Arguments,
    Call,
    Integer,
    MaybeAddress,
    MaybeInteger,
    MaybeNumber,
    MaybeReal,
)


class DequantizationArgs(Arguments):
    """How sums of quantized weights become real values."""

    scales: Address  # There is one for each channel, or for each block of each channel.
    params: MaybeAddress = ABSENT  # These are the input's dynamic quantization parameters.
    params_stride: MaybeInteger = ABSENT  # It is left out if all rows share their parameters.
    sums: MaybeAddress = ABSENT  # An input with a zero point needs each channel's negated sum.


class ResidualArgs(Arguments):
    """A tensor that is added to float results, and the clamp that follows."""

    addend: Address  # It is laid out as the target is.
    sum_low: MaybeReal = ABSENT
    sum_high: MaybeReal = ABSENT


class EpilogueArgs(Arguments):
    """How accumulators start, and how they become outputs."""

    rounding: Rounding
    # 8-bit outputs are addressed as uint8, unless they are int8s that need no clamp.
    target: Address
    bias: Address  # If it is int64, so are the sums.
    requantization: MaybeAddress = ABSENT  # `scaling.pack_requantization` lays these out.
    dequantization: DequantizationArgs | None = None
    # Float results are multiplied by this before the clamp.
    factor: MaybeReal = ABSENT
    zero_point: MaybeInteger = ABSENT
    low: MaybeNumber = ABSENT
    high: MaybeNumber = ABSENT
    residual: ResidualArgs | None = None


class EpilogueCall(Call):
    """The signature of a kernel that ends in the epilogue."""

    epilogue: EpilogueArgs


class RepackCall(Call, builder="kernel.repack"):
    """Gathers `count` elements from each row. `positions` count from 1, and 0 gives a zero."""

    source: Address
    target: Address
    positions: Address
    rows: Integer
    count: Integer
    source_stride: Integer
    target_stride: Integer
    zero_point: Integer
