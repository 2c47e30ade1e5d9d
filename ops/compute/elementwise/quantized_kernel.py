"""Functions for `mapping` on quantized tensors, with the reference kernels' roundings."""

from collections.abc import Callable, Sequence

from ...core.elements import BYTES, FLOAT32, INT16, INT32, INT64, UINT8
from ...numerics.sums import headroom
from ...simd.math import fixed_point
from ...simd.portable import Isa
from ...simd.vector import Value, concatenate, math, maximum, minimum, select
from .call import FunctionCall


def _centred(isa: Isa, value: Value, zero_point: Value | None) -> Value:
    if zero_point is None:
        return value.astype(INT32)
    # NEON widens bytes in two moves, and the first can subtract. x86 widens in one.
    dtype = INT16 if isa.tier.is_arm and value.dtype in BYTES else INT32
    return (value.astype(dtype) - zero_point.astype(dtype)).astype(INT32)


def _both_centred(isa: Isa, args: FunctionCall, first: Value, second: Value) -> tuple[Value, Value]:
    return _centred(isa, first, args.first_zero), _centred(isa, second, args.second_zero)


def _to_output(isa: Isa, args: FunctionCall, quantized: Value) -> Value:
    if args.target.dtype in BYTES:
        return isa.to_bytes([quantized], args.zero_point, args.low, args.high)
    if args.zero_point is not None:
        quantized += args.zero_point.astype(INT32)
    if args.target.dtype == INT16:
        return isa.to_shorts([quantized], args.low, args.high)
    return isa.clamp(quantized, args.low.astype(INT32), args.high.astype(INT32))


def _factor(args: FunctionCall, lanes: int, prefix: str = "") -> list[Value]:
    """The fields of the `Factor` whose arguments have this prefix."""
    names = ("multiplier", "left", "right")
    return [getattr(args, prefix + name).astype(INT32).splat(lanes) for name in names]


def _requantize_down(isa: Isa, args: FunctionCall, value: Value) -> Value:
    """Rescale and store, given a right shift of 1 or more. That is nearly always so, and faster."""
    to_bytes = args.target.dtype in BYTES
    if isa.tier.is_arm and not to_bytes:  # its `rescale_down` keeps too few bits
        product = fixed_point.times(isa, value, args.multiplier.astype(INT32))
        lowered = product + (product >> 31)
        return _to_output(
            isa, args, fixed_point.shift_half_up(isa, lowered, args.right.astype(INT32))
        )
    multiplier, right = (v.astype(INT32).splat(isa.lanes) for v in (args.multiplier, args.right))
    nudge = ((1 << args.right.astype(INT64) + 30) + (1 << 30)).splat(isa.lanes // 2).view(INT32)
    requantization = {"multiplier": multiplier, "odd_multiplier": multiplier}
    requantization |= {"even_nudge": nudge, "odd_nudge": nudge}
    requantization |= {"right": right, "left_to_halves": 17 - right, "right_less_one": right - 1}
    vectors = value.resized(max(value.lanes, isa.lanes)).pieces(isa.lanes)
    quantized = [isa.rescale_down(vector, requantization, signed=True) for vector in vectors]
    if not to_bytes:
        return _to_output(isa, args, concatenate(quantized)[: value.lanes])
    return isa.to_bytes(quantized, args.zero_point, args.low, args.high, rescaled=True)[
        : value.lanes
    ]


def _requantize(isa: Isa, args: FunctionCall, value: Value) -> Value:
    if args.left is not None:
        return _to_output(isa, args, isa.rescale(value, *_factor(args, value.lanes)))
    return _requantize_down(isa, args, value)


def _on_common_scale(
    isa: Isa, args: FunctionCall, operands: Sequence[Value], left: int
) -> tuple[Value, Value]:
    """The first operand has the larger scale, so its multiplier is exactly one half."""
    coarse, fine = _both_centred(isa, args, *operands)
    multiplier = args.fine_multiplier.astype(INT32)
    product = fixed_point.times(isa, fine << left, multiplier)
    right = args.fine_right.astype(INT32).splat(fine.lanes)
    return coarse << left - 1, isa.rounding_shift(product, right)


def add(isa: Isa, args: FunctionCall, *operands: Value) -> Value:
    coarse, fine = _on_common_scale(isa, args, operands, headroom(args.target.dtype))
    return _requantize(isa, args, coarse + fine)


def subtract(isa: Isa, args: FunctionCall, *operands: Value) -> Value:
    coarse, fine = _on_common_scale(isa, args, operands, headroom(args.target.dtype))
    return _requantize(isa, args, coarse - fine)


def subtract_from(isa: Isa, args: FunctionCall, *operands: Value) -> Value:
    coarse, fine = _on_common_scale(isa, args, operands, headroom(args.target.dtype))
    return _requantize(isa, args, fine - coarse)


def shifted_down(args: FunctionCall, value: Value) -> Value:
    """In 16 bits, with ties away from zero."""
    shift = args.shift.astype(INT16)
    mask = (1 << shift) - 1
    return (value >> shift) + ((value & mask) > (mask >> 1) - (value >> 15)).astype(INT16)


def comparison(compare: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    """Of the real values, rounded to eight fractional bits."""

    def function(isa: Isa, args: FunctionCall, *operands: Value) -> Value:
        sides = zip(_both_centred(isa, args, *operands), ("", "fine_"))
        return compare(*(isa.rescale(x, *_factor(args, x.lanes, prefix)) for x, prefix in sides))

    return function


def weighted_sum(isa: Isa, args: FunctionCall, first: Value, second: Value) -> Value:
    """ADD or SUB, by weights that were shown at load to give the same bytes."""
    terms = (first, args.first_weight), (second, args.second_weight)
    if isa.tier.is_arm:
        return _weighted_sum_neon(isa, args, terms)
    total = args.bias.astype(INT32)
    for value, weight in terms:
        total += value.astype(INT32) * weight.astype(INT32)
    return _to_output(isa, args, total >> args.shift.astype(INT32))


def _weighted_sum_neon(isa: Isa, args: FunctionCall, terms: Sequence[Sequence[Value]]) -> Value:
    """NEON is slow to widen twice and to multiply 32 bits. The shift keeps only the upper half of
    the sum, and the weights' upper halves can join that in 16 bits."""
    shorts = [(_opaque_registers(value.astype(INT16)), weight) for value, weight in terms]
    first, second = (
        value.astype(INT32) * weight.astype(INT16).splat(value.lanes).astype(INT32)
        for value, weight in shorts
    )
    upper = ((_opaque_registers(first + second) + args.bias.astype(INT32)) >> 16).astype(INT16)
    for value, weight in shorts:
        upper = _opaque_registers(upper) + value * ((weight + (1 << 15)) >> 16).astype(INT16)
    quantized = upper >> (args.shift - 16).astype(INT16)
    zero_point, low, high = (
        argument.astype(INT16) for argument in (args.zero_point, args.low, args.high)
    )
    return isa.clamp(quantized + zero_point, low, high).astype(UINT8)


def _opaque_registers(value: Value) -> Value:
    """Undisguised, LLVM widens bytes to 32 bits at once, and reorders sums."""
    lanes = 16 // value.dtype.itemsize
    if value.lanes % lanes:
        return value
    return concatenate([register.disguised("w") for register in value.pieces(lanes)])


def squared_difference(isa: Isa, args: FunctionCall, *operands: Value) -> Value:
    coarse, fine = _on_common_scale(isa, args, operands, 7)
    difference = coarse - fine
    return _requantize(isa, args, difference * difference)


def multiply(isa: Isa, args: FunctionCall, *operands: Value) -> Value:
    first, second = _both_centred(isa, args, *operands)
    return _requantize(isa, args, first * second)


def divide(isa: Isa, args: FunctionCall, *operands: Value) -> Value:
    dividend, divisor = _both_centred(isa, args, *operands)
    dividend = select(divisor < 0, -dividend, dividend)
    inverse, right = fixed_point.reciprocal(isa, maximum(abs(divisor), 1))
    headroom_bits = fixed_point.leading_zeros(dividend ^ dividend >> 31) - 1
    quotient = fixed_point.times(isa, dividend << headroom_bits, inverse)
    product = fixed_point.times(isa, quotient, args.multiplier.astype(INT32))
    shift = right + headroom_bits - args.exponent.astype(INT32)
    # The reference shifts by 32 or more for a small dividend, and by less than 0 for a quotient
    # far out of range. Its CPUs take that modulo 32.
    wrapped = (product >> (shift & 31)) + (product >= 0).astype(INT32)
    rounded = isa.rounding_shift(product, shift & 31)
    return _to_output(isa, args, select((shift & 32).differs(0), wrapped, rounded))


def _rescaled_by_sign(isa: Isa, args: FunctionCall, value: Value, if_negative: Value) -> Value:
    sides = zip(_factor(args, value.lanes, "negative_"), _factor(args, value.lanes))
    return isa.rescale(*(select(value < 0, *pair) for pair in [(if_negative, value), *sides]))


def prelu(isa: Isa, args: FunctionCall, *operands: Value) -> Value:
    value, alpha = _both_centred(isa, args, *operands)
    return _to_output(isa, args, _rescaled_by_sign(isa, args, value, value * alpha))


def leaky_relu(isa: Isa, args: FunctionCall, value: Value) -> Value:
    """The `gain` is the slope's sign, which comes after the rounding."""
    value = _centred(isa, value, args.first_zero)
    quantized = _rescaled_by_sign(isa, args, value, value)
    flips = (value & args.gain.astype(INT32)) >> 31
    return _to_output(isa, args, (quantized ^ flips) - flips)


def absolute(isa: Isa, args: FunctionCall, value: Value) -> Value:
    return _requantize(isa, args, abs(_centred(isa, value, args.first_zero)))


def requantize(isa: Isa, args: FunctionCall, value: Value) -> Value:
    return _requantize(isa, args, _centred(isa, value, args.first_zero))


def square_root(isa: Isa, args: FunctionCall, value: Value) -> Value:
    """The reference truncates here."""
    quantized = math("sqrt", dequantize(isa, args, maximum(value, 0))) / args.output_scale
    return _to_output(isa, args, minimum(quantized, 1 << 16).astype(INT32))


def inverse_square_root(isa: Isa, args: FunctionCall, value: Value) -> Value:
    quantized = _centred(isa, value, args.first_zero)
    multiplier, right = fixed_point.inverse_square_root(isa, quantized)
    inverse = fixed_point.rescale(isa, quantized * 0 + 1, multiplier, 20 - right)
    exponent = args.exponent.astype(INT32) - 20
    result = fixed_point.rescale(isa, inverse, args.multiplier.astype(INT32), exponent)
    return _to_output(isa, args, select(quantized.equals(0), 255, result))


def quantize(isa: Isa, args: FunctionCall, value: Value) -> Value:
    limit = 1 << 8 * args.target.dtype.itemsize
    if args.inverse is not None:  # NEON's conversion saturates, but would make a NaN zero
        quantized = math("fma", value, args.inverse, value * args.inverse_rest)
        bounded = math("maxnum", quantized, -limit)
    else:
        quantized = value / args.scale
        bounded = minimum(
            select(quantized > -limit, quantized, -limit), limit
        )  # a NaN is the lowest
    return _to_output(isa, args, isa.nearest_integers(bounded))


def dequantize(isa: Isa, args: FunctionCall, value: Value) -> Value:
    return _centred(isa, value, args.first_zero).astype(FLOAT32) * args.scale
