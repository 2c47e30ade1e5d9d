"""Elementwise int16 functions that interpolate in the reference's piecewise-linear tables."""

from ...core.elements import INT16, INT32, UINT16, UINT32
from ...numerics.piecewise_linear import SAMPLED_SEGMENTS, SIGMOID_SEGMENTS
from ...simd.math.fixed_point import shift_half_up
from ...simd.portable import Isa
from ...simd.segments import find_segments, part_of_rise, saturated_positions, widening_multiply
from ...simd.vector import Pointer, Value, select
from . import quantized_kernel
from .call import FunctionCall


def interpolate(isa: Isa, table: Pointer, value: Value) -> Value:
    """Interpolate in a table of 512 segments. The value's upper nine bits select the segment."""
    # Flipping the sign bit counts up from -32768. The low seven bits become a Q15 fraction.
    starts, rises = find_segments(isa, table, SAMPLED_SEGMENTS, value.view(UINT16) ^ 0x8000)
    return starts + part_of_rise(isa, rises, (value & 127) << 8, rounds=True)


def _sigmoid(isa: Isa, args: FunctionCall, value: Value, extra_bits: int) -> Value:
    """Evaluate an odd function from a table of its positive half.

    The scaled input and the table's entries both have `extra_bits` more bits, which are rounded
    off.
    """
    assert args.table
    if args.wide_gain is None:
        product = widening_multiply(isa, value, args.gain)
        scaled = shift_half_up(isa, product, args.shift.astype(INT32))
        is_negative = value < 0
    else:  # This product can wrap, as it does in the reference.
        scaled = value.astype(INT32) * args.wide_gain.astype(INT32)
        is_negative = scaled < 0
    magnitude = abs(scaled).view(UINT32)
    bits = 8 + extra_bits  # So many low bits give the position within a segment.
    # The table's last segment is flat, so larger inputs can saturate to it.
    positions = saturated_positions(isa, magnitude >> extra_bits)
    starts, rises = find_segments(isa, args.table, SIGMOID_SEGMENTS, positions)
    fractions = (magnitude.astype(INT16) & (1 << bits) - 1) << 15 - bits
    heights = starts + part_of_rise(isa, rises, fractions, rounds=not extra_bits)
    heights = (heights.view(UINT16) >> extra_bits).view(INT16)
    return select(is_negative, -heights, heights)  # type: ignore[no-any-return]


def tanh(isa: Isa, args: FunctionCall, value: Value) -> Value:
    return _sigmoid(isa, args, value, extra_bits=0)


def logistic(isa: Isa, args: FunctionCall, value: Value) -> Value:
    """Compute the logistic function as one half, in Q15, plus an odd function."""
    return _sigmoid(isa, args, value, extra_bits=1) + (1 << 14)


def swish(isa: Isa, args: FunctionCall, value: Value) -> Value:
    """Compute SiLU, which is x * logistic(x), with the roundings of the two separate nodes."""
    return quantized_kernel.multiply(isa, args, value, logistic(isa, args, value))


def piecewise_linear(isa: Isa, args: FunctionCall, value: Value) -> Value:
    assert args.table
    return interpolate(isa, args.table, value)
