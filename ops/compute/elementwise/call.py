"""The kernels that apply a function to each element. Pitches count elements."""

from __future__ import annotations

from ..call import (
    ABSENT,
    Address,
    Call,
    Integer,
    MaybeAddress,
    MaybeInteger,
    MaybeNumber,
    MaybeReal,
    Number,
)

OPERANDS = ("first", "second", "third")
WHOLE_POWERS = {exponent: f"power_{exponent}" for exponent in range(2, 17)}  # their functions


class FunctionCall(Call):
    """A function of `kernels.functions`, with whichever of these parameters it has."""

    function: str
    repeated: tuple[bool, ...]  # which operands have one element for a whole row
    lanes: int
    first: Address
    second: MaybeAddress = ABSENT
    third: MaybeAddress = ABSENT
    target: Address
    width: Integer
    row_stride: Integer

    low: MaybeNumber = ABSENT
    high: MaybeNumber = ABSENT
    alpha: MaybeReal = ABSENT
    scale: MaybeReal = ABSENT
    inverse: MaybeReal = ABSENT  # these two from `split_inverse`, in place of a scale
    inverse_rest: MaybeReal = ABSENT
    output_scale: MaybeReal = ABSENT
    curve: MaybeAddress = ABSENT  # from `numerics.curves`
    gain: MaybeInteger = ABSENT
    wide_gain: MaybeInteger = ABSENT  # in place of one that has over 15 bits
    first_zero: MaybeInteger = ABSENT
    second_zero: MaybeInteger = ABSENT
    zero_point: MaybeInteger = ABSENT
    exponent: MaybeInteger = ABSENT
    # Three of `fixed_point.Factor`.
    multiplier: MaybeInteger = ABSENT
    left: MaybeInteger = ABSENT
    right: MaybeInteger = ABSENT
    fine_multiplier: MaybeInteger = ABSENT
    fine_left: MaybeInteger = ABSENT
    fine_right: MaybeInteger = ABSENT
    negative_multiplier: MaybeInteger = ABSENT
    negative_left: MaybeInteger = ABSENT
    negative_right: MaybeInteger = ABSENT
    # From `QuantizedSum.weights`.
    first_weight: MaybeInteger = ABSENT
    second_weight: MaybeInteger = ABSENT
    bias: MaybeInteger = ABSENT
    shift: MaybeInteger = ABSENT


class MapCall(FunctionCall, builder="kernel.map_block"):
    rows: Integer


class BroadcastCall(FunctionCall, builder="kernel.map_broadcast"):
    layout: Address  # for each outer axis, innermost first: its size, and every operand's stride
    axes: Integer
    start: Integer
    stop: Integer


class AnyInRangeCall(Call, builder="kernel.any_in_range"):
    source: Address
    count: Integer
    low: Number
    high: Number
