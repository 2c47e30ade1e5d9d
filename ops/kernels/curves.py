"""Functions for `mapping` on int16, along the curves of `numerics.curves`."""

from ..core.elements import INT16, INT32, UINT16, UINT32
from ..numerics.curves import SAMPLED_SEGMENTS, SIGMOID_SEGMENTS
from ..signatures.elementwise import FunctionCall
from ..simd.portable import Isa
from ..simd.segments import find_segments, part_of_rise, saturated_positions, widened_product
from ..simd.vector import Pointer, Value, select
from . import quantized
from .fixed_point import shift_half_up


def along(isa: Isa, curve: Pointer, value: Value) -> Value:
    """The upper nine bits choose a segment of a sampled curve."""
    starts, rises = find_segments(isa, curve, SAMPLED_SEGMENTS, value.view(UINT16) ^ 0x8000)
    return starts + part_of_rise(isa, rises, (value & 127) << 8, rounds=True)


def _along_sigmoid(isa: Isa, args: FunctionCall, value: Value, bits: int, rounds: bool) -> Value:
    """For the value's magnitude. Once it is scaled, a segment is 2**bits long."""
    assert args.curve
    product = widened_product(isa, value, args.gain)
    scaled = abs(shift_half_up(isa, product, args.shift.astype(INT32)))
    positions = saturated_positions(isa, scaled.view(UINT32) >> bits - 8)  # the curve ends flat
    starts, rises = find_segments(isa, args.curve, SIGMOID_SEGMENTS, positions)
    fractions = (scaled.astype(INT16) & (1 << bits) - 1) << 15 - bits
    return starts + part_of_rise(isa, rises, fractions, rounds)


def tanh(isa: Isa, args: FunctionCall, value: Value) -> Value:
    size = _along_sigmoid(isa, args, value, 8, rounds=True)
    return select(value < 0, -size, size)  # type: ignore[no-any-return]


def logistic(isa: Isa, args: FunctionCall, value: Value) -> Value:
    size = (_along_sigmoid(isa, args, value, 9, rounds=False).view(UINT16) >> 1).view(INT16)
    return select(value < 0, -size, size) + (1 << 14)  # type: ignore[no-any-return]


def swish(isa: Isa, args: FunctionCall, value: Value) -> Value:
    return quantized.multiply(isa, args, value, logistic(isa, args, value))


def sampled(isa: Isa, args: FunctionCall, value: Value) -> Value:
    assert args.curve
    return along(isa, args.curve, value)
