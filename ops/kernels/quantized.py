"""Functions for `mapping` on quantized bytes, with the reference kernels' roundings."""

from collections.abc import Sequence

from ..core.elements import FLOAT32, INT16, INT32, INT64
from ..signatures.elementwise import FunctionCall
from ..simd.portable import Isa
from ..simd.vector import Value, maximum, minimum, select
from . import fixed_point


def _centred(isa: Isa, value: Value, zero_point: Value) -> Value:
    # NEON widens in two moves, and the first can subtract. x86 widens in one.
    kind = INT16 if isa.tier.is_arm else INT32
    return (value.astype(kind) - zero_point.astype(kind)).astype(INT32)


def _both_centred(isa: Isa, args: FunctionCall, first: Value, second: Value) -> tuple[Value, Value]:
    return _centred(isa, first, args.first_zero), _centred(isa, second, args.second_zero)


def _stored(isa: Isa, args: FunctionCall, levels: Value) -> Value:
    return isa.to_bytes([levels], args.zero_point, args.low, args.high)


def _factor(args: FunctionCall, lanes: int, prefix: str = "") -> list[Value]:
    """The fields of the `Factor` whose arguments have this prefix."""
    names = ("multiplier", "left", "right")
    return [getattr(args, prefix + name).astype(INT32).splat(lanes) for name in names]


def _stored_smaller(isa: Isa, args: FunctionCall, value: Value) -> Value:
    """Rescale and store, given a right shift of 1 or more. That is nearly always so, and faster."""
    multiplier, right = (v.astype(INT32).splat(isa.lanes) for v in (args.multiplier, args.right))
    nudge = ((1 << args.right.astype(INT64) + 30) + (1 << 30)).splat(isa.lanes // 2).view(INT32)
    planes = {"multiplier": multiplier, "odd_multiplier": multiplier}
    planes |= {"even_nudge": nudge, "odd_nudge": nudge}
    planes |= {"right": right, "left_to_halves": 17 - right, "right_less_one": right - 1}
    vectors = value.resized(max(value.lanes, isa.lanes)).pieces(isa.lanes)
    levels = [isa.rescale_down(vector, planes, signed=True) for vector in vectors]
    return isa.to_bytes(levels, args.zero_point, args.low, args.high, rescaled=True)[: value.lanes]


def _finish(isa: Isa, args: FunctionCall, value: Value) -> Value:
    if args.left is not None:
        return _stored(isa, args, isa.rescale(value, *_factor(args, value.lanes)))
    return _stored_smaller(isa, args, value)


def _on_common_scale(
    isa: Isa, args: FunctionCall, operands: Sequence[Value], headroom: int
) -> tuple[Value, Value]:
    """The first operand has the larger scale, so its multiplier is exactly one half."""
    coarse, fine = _both_centred(isa, args, *operands)
    multiplier = args.fine_multiplier.astype(INT32)
    product = fixed_point.times(isa, fine << headroom, multiplier)
    right = args.fine_right.astype(INT32).splat(fine.lanes)
    return coarse << headroom - 1, isa.rounding_shift(product, right)


def add(isa: Isa, args: FunctionCall, *operands: Value) -> Value:
    coarse, fine = _on_common_scale(isa, args, operands, 20)
    return _finish(isa, args, coarse + fine)


def subtract(isa: Isa, args: FunctionCall, *operands: Value) -> Value:
    coarse, fine = _on_common_scale(isa, args, operands, 20)
    return _finish(isa, args, coarse - fine)


def subtract_from(isa: Isa, args: FunctionCall, *operands: Value) -> Value:
    coarse, fine = _on_common_scale(isa, args, operands, 20)
    return _finish(isa, args, fine - coarse)


def weighted_sum(isa: Isa, args: FunctionCall, first: Value, second: Value) -> Value:
    """ADD or SUB, by weights that were shown at load to give the same bytes."""
    total = args.bias.astype(INT32) + first.astype(INT32) * args.first_weight.astype(INT32)
    total += second.astype(INT32) * args.second_weight.astype(INT32)
    return _stored(isa, args, total >> args.shift.astype(INT32))


def squared_difference(isa: Isa, args: FunctionCall, *operands: Value) -> Value:
    coarse, fine = _on_common_scale(isa, args, operands, 7)
    difference = coarse - fine
    return _finish(isa, args, difference * difference)


def multiply(isa: Isa, args: FunctionCall, *operands: Value) -> Value:
    first, second = _both_centred(isa, args, *operands)
    return _finish(isa, args, first * second)


def divide(isa: Isa, args: FunctionCall, *operands: Value) -> Value:
    dividend, divisor = _both_centred(isa, args, *operands)
    dividend = select(divisor < 0, -dividend, dividend)
    inverse, right = fixed_point.reciprocal(isa, maximum(abs(divisor), 1))
    headroom = fixed_point.leading_zeros(dividend ^ dividend >> 31) - 1
    quotient = fixed_point.times(isa, dividend << headroom, inverse)
    product = fixed_point.times(isa, quotient, args.multiplier.astype(INT32))
    shift = right + headroom - args.exponent.astype(INT32)
    # For a small dividend the reference shifts by 32 or more, which its CPUs take modulo 32.
    wrapped = (product >> (shift & 31)) + (product >= 0).astype(INT32)
    return _stored(isa, args, select(shift > 31, wrapped, isa.rounding_shift(product, shift & 31)))


def prelu(isa: Isa, args: FunctionCall, *operands: Value) -> Value:
    value, alpha = _both_centred(isa, args, *operands)
    sides = zip(_factor(args, value.lanes, "negative_"), _factor(args, value.lanes))
    chosen = [select(value < 0, *pair) for pair in [(value * alpha, value), *sides]]
    return _stored(isa, args, isa.rescale(*chosen))


def inverse_square_root(isa: Isa, args: FunctionCall, value: Value) -> Value:
    levels = _centred(isa, value, args.first_zero)
    multiplier, right = fixed_point.inverse_square_root(isa, levels)
    inverse = fixed_point.rescale(isa, levels * 0 + 1, multiplier, 20 - right)
    exponent = args.exponent.astype(INT32) - 20
    result = fixed_point.rescale(isa, inverse, args.multiplier.astype(INT32), exponent)
    return _stored(isa, args, select(levels.equals(0), 255, result))


def quantize(isa: Isa, args: FunctionCall, value: Value) -> Value:
    levels = value / args.scale
    bounded = minimum(select(levels > -256, levels, -256), 256)  # a NaN becomes the lowest value
    return _stored(isa, args, isa.nearest_integers(bounded))


def dequantize(isa: Isa, args: FunctionCall, value: Value) -> Value:
    return _centred(isa, value, args.first_zero).astype(FLOAT32) * args.scale
