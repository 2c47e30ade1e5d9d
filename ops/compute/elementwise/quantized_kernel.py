"""Elementwise functions of quantized tensors, which round exactly as the reference kernels do.

Most subtract the zero points, compute in int32 lanes, and then requantize. The loops around them
are in `kernel.py`.
"""

from collections.abc import Callable, Sequence
from functools import partial

from ...core.elements import BYTES, FLOAT32, INT16, INT32, INT64, UINT8
from ...numerics.sums import headroom
from ...simd.loops import Stage, in_turn
from ...simd.math import fixed_point
from ...simd.portable import Isa
from ...simd.vector import Value, concatenate, math, maximum, minimum, scalar, select
from .call import FunctionCall

# Floats near this one are 1 apart.
_UNIT_STEP_FLOAT, _UNIT_STEP_BITS = 1.5 * 2**23, 0x4B400000


def _centred(isa: Isa, value: Value, zero_point: Value | None) -> Value:
    """Return the values minus their zero point, as int32s."""
    if zero_point is None:
        return value.astype(INT32)
    # NEON widens bytes in two instructions, and the first can also subtract. x86 widens in one.
    if not (isa.tier.is_arm and value.dtype in BYTES):
        return value.astype(INT32) - zero_point.astype(INT32)  # type: ignore[no-any-return]
    zeros = _opaque_registers(zero_point.astype(value.dtype).splat(value.lanes))
    return (value.astype(INT16) - zeros.astype(INT16)).astype(INT32)  # type: ignore[no-any-return]


def _both_centred(isa: Isa, args: FunctionCall, first: Value, second: Value) -> tuple[Value, Value]:
    return _centred(isa, first, args.first_zero), _centred(isa, second, args.second_zero)


def _to_output(isa: Isa, args: FunctionCall, quantized: Value) -> Value:
    """Add the output's zero point to int32s, clamp them, and narrow them to the output's type."""
    if args.target.dtype in BYTES:
        return isa.to_bytes([quantized], args.zero_point, args.low, args.high)
    if args.zero_point is not None:
        quantized += args.zero_point.astype(INT32)
    if args.target.dtype == INT16:
        return isa.to_shorts([quantized], args.low, args.high)
    return isa.clamp(quantized, args.low.astype(INT32), args.high.astype(INT32))


def _factor(args: FunctionCall, lanes: int, prefix: str = "") -> list[Value]:
    """Return the multiplier and both shifts of the `Factor` whose arguments have this prefix."""
    names = ("multiplier", "left", "right")
    return [getattr(args, prefix + name).astype(INT32).splat(lanes) for name in names]


def _requantize_down(isa: Isa, args: FunctionCall, value: Value) -> Value:
    """Requantize with a right shift of 1 or more, which is the usual case and has faster code."""
    to_bytes = args.target.dtype in BYTES
    # NEON's `rescale_down` keeps too few bits for an output that is wider than a byte.
    if isa.tier.is_arm and not to_bytes:
        product = fixed_point.times(isa, value, args.multiplier.astype(INT32))
        lowered = product + (product >> 31)  # One less for a negative rounds its ties downwards.
        return _to_output(
            isa, args, fixed_point.shift_half_up(isa, lowered, args.right.astype(INT32))
        )
    multiplier, right = (v.astype(INT32).splat(isa.lanes) for v in (args.multiplier, args.right))
    # The vectors that `rescale_down` takes are described in `numerics/scaling.py`.
    nudge = ((1 << args.right.astype(INT64) + 30) + (1 << 30)).splat(isa.lanes // 2).view(INT32)
    requantization = {"multiplier": multiplier, "odd_multiplier": multiplier}
    requantization |= {"even_nudge": nudge, "odd_nudge": nudge}
    requantization |= {"right": right, "left_to_halves": 17 - right, "right_less_one": right - 1}
    vectors = value.resized(max(value.lanes, isa.lanes)).pieces(isa.lanes)
    quantized = [isa.rescale_down(vector, requantization, signed=True) for vector in vectors]
    if not to_bytes:
        return _to_output(isa, args, concatenate(quantized)[: value.lanes])
    narrowed = isa.to_bytes(quantized, args.zero_point, args.low, args.high, rescaled=True)
    return narrowed[: value.lanes]


def _requantize(isa: Isa, args: FunctionCall, value: Value) -> Value:
    """Rescale int32s by the call's multiplier and shifts, and convert them to the output's type."""
    if args.left is not None:
        return _to_output(isa, args, isa.rescale(value, *_factor(args, value.lanes)))
    return _requantize_down(isa, args, value)


def _on_common_scale(
    isa: Isa, args: FunctionCall, operands: Sequence[Value], headroom_bits: int
) -> tuple[Value, Value]:
    """Shift both operands left by `headroom_bits`, and bring them to twice the first one's scale.

    The first operand has the larger scale, and its multiplier is exactly one half.
    """
    coarse, fine = _both_centred(isa, args, *operands)
    multiplier = args.fine_multiplier.astype(INT32)
    product = fixed_point.times(isa, fine << headroom_bits, multiplier)
    right = args.fine_right.astype(INT32).splat(fine.lanes)
    return coarse << headroom_bits - 1, isa.rounding_shift(product, right)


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
    """Shift int16s right by `args.shift`, rounding ties away from zero."""
    shift = args.shift.astype(INT16)
    mask = (1 << shift) - 1
    return (value >> shift) + ((value & mask) > (mask >> 1) - (value >> 15)).astype(INT16)


def comparison(compare: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    """Return a function that compares real values, rounded to eight fractional bits."""

    def function(isa: Isa, args: FunctionCall, *operands: Value) -> Value:
        sides = zip(_both_centred(isa, args, *operands), ("", "fine_"))
        return compare(*(isa.rescale(x, *_factor(args, x.lanes, prefix)) for x, prefix in sides))

    return function


def weighted_sum(isa: Isa, args: FunctionCall, first: Value, second: Value) -> Value:
    """Compute ADD or SUB as one weighted sum. Planning has proved that it gives the same bytes."""
    terms = (first, args.first_weight), (second, args.second_weight)
    if isa.tier.is_arm:
        return _weighted_sum_neon(isa, args, terms)
    total = args.bias.astype(INT32)
    for value, weight in terms:
        total += value.astype(INT32) * weight.astype(INT32)
    return _to_output(isa, args, total >> args.shift.astype(INT32))


def _weighted_sum_neon(isa: Isa, args: FunctionCall, terms: Sequence[Sequence[Value]]) -> Value:
    """Compute the weighted sum with 16-bit multiplies.

    NEON is slow to widen twice and to multiply 32 bits. The shift is at least 16, so only the upper
    half of the sum matters. The products with the weights' upper halves can be added to that half
    in 16 bits. Those halves are rounded, since the lower ones are read as signed.
    """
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
    """Hide each register's origin, or LLVM widens bytes straight to 32 bits and reorders sums."""
    lanes = 16 // value.dtype.itemsize
    if value.lanes % lanes:
        return value
    return concatenate([register.opaque("w") for register in value.pieces(lanes)])


def squared_difference(isa: Isa, args: FunctionCall, *operands: Value) -> Value:
    coarse, fine = _on_common_scale(isa, args, operands, headroom_bits=7)
    difference = coarse - fine
    return _requantize(isa, args, difference * difference)


def multiply(isa: Isa, args: FunctionCall, *operands: Value) -> Value:
    first, second = _both_centred(isa, args, *operands)
    return _requantize(isa, args, first * second)


def divide(isa: Isa, args: FunctionCall, *operands: Value) -> Value:
    dividend, divisor = _both_centred(isa, args, *operands)
    dividend = select(divisor < 0, -dividend, dividend)
    inverse, right = fixed_point.reciprocal(isa, maximum(abs(divisor), 1))
    # The dividend can shift left by as many bits as repeat its sign.
    headroom_bits = fixed_point.leading_zeros(dividend ^ dividend >> 31) - 1
    quotient = fixed_point.times(isa, dividend << headroom_bits, inverse)
    product = fixed_point.times(isa, quotient, args.multiplier.astype(INT32))
    shift = right + headroom_bits - args.exponent.astype(INT32)
    # The reference shifts by 32 or more for a small dividend, and by less than 0 for a quotient
    # that is far out of range. The CPUs that run it take the shift modulo 32.
    wrapped = (product >> (shift & 31)) + (product >= 0).astype(INT32)
    rounded = isa.rounding_shift(product, shift & 31)
    return _to_output(isa, args, select((shift & 32).differs(0), wrapped, rounded))


def _rescaled_by_sign(isa: Isa, args: FunctionCall, value: Value, if_negative: Value) -> Value:
    """Rescale `value`. Where it is below 0, rescale `if_negative` by the `negative_` factor."""
    sides = zip(_factor(args, value.lanes, "negative_"), _factor(args, value.lanes))
    return isa.rescale(*(select(value < 0, *pair) for pair in [(if_negative, value), *sides]))


def prelu(isa: Isa, args: FunctionCall, *operands: Value) -> Value:
    value, alpha = _both_centred(isa, args, *operands)
    return _to_output(isa, args, _rescaled_by_sign(isa, args, value, value * alpha))


def leaky_relu(isa: Isa, args: FunctionCall, value: Value) -> Value:
    """Compute a leaky ReLU. `gain` is the slope's sign, which is applied after the rounding."""
    value = _centred(isa, value, args.first_zero)
    quantized = _rescaled_by_sign(isa, args, value, value)
    # `flips` is all ones where the value and the slope are both negative, and negates the result.
    flips = (value & args.gain.astype(INT32)) >> 31
    return _to_output(isa, args, (quantized ^ flips) - flips)


def absolute(isa: Isa, args: FunctionCall, value: Value) -> Value:
    return _requantize(isa, args, abs(_centred(isa, value, args.first_zero)))


def requantize(isa: Isa, args: FunctionCall, value: Value) -> Value:
    return _requantize(isa, args, _centred(isa, value, args.first_zero))


def square_root(isa: Isa, args: FunctionCall, value: Value) -> Value:
    """Take the root in floats, and truncate the quantized result as the reference does."""
    quantized = math("sqrt", dequantize(isa, args, maximum(value, 0))) / args.output_scale
    # 2**16 saturates any output, and keeps the conversion within int32.
    return _to_output(isa, args, minimum(quantized, 1 << 16).astype(INT32))


def inverse_square_root(isa: Isa, args: FunctionCall, value: Value) -> Value:
    """Compute an 8-bit RSQRT. As in TFLite, the root has 20 fractional bits, and 0 saturates."""
    quantized = _centred(isa, value, args.first_zero)
    multiplier, right = fixed_point.inverse_square_root(isa, quantized)
    ones = quantized * 0 + 1
    inverse = fixed_point.rescale(isa, ones, multiplier, 20 - right)
    exponent = args.exponent.astype(INT32) - 20
    result = fixed_point.rescale(isa, inverse, args.multiplier.astype(INT32), exponent)
    return _to_output(isa, args, select(quantized.equals(0), 255, result))


def quantize_stages(isa: Isa, args: FunctionCall, lanes: int) -> list[Stage]:
    dtype = args.target.dtype
    if dtype not in BYTES:
        return [partial(_quantize_to_shorts, isa, args)]
    prescale = isa.rounding_prescale(lanes)

    def scaled(value: Value) -> Value:
        if args.inverse is None:
            return value / args.scale * prescale  # type: ignore[no-any-return]
        return math("fma", value, args.inverse * prescale, value * (args.inverse_rest * prescale))

    def clamped(result: Value) -> Value:
        if args.low is None:
            return result
        return isa.clamp(result, args.low.astype(dtype), args.high.astype(dtype))

    zero_point = scalar(0, INT64) if args.zero_point is None else args.zero_point
    stages = isa.nearest_bytes_stages(lanes, zero_point, dtype)
    stages[0] = partial(in_turn, [scaled, stages[0]])
    stages[-1] = partial(in_turn, [stages[-1], clamped])
    return stages


def _quantize_to_shorts(isa: Isa, args: FunctionCall, value: Value) -> Value:
    limit = 1 << 16  # So many steps saturate from any zero point. A NaN becomes the lowest value.
    quantized = value / args.scale
    bounded = minimum(select(quantized > -limit, quantized, -limit), limit)
    return _to_output(isa, args, isa.nearest_integers(bounded))


def dequantize(isa: Isa, args: FunctionCall, value: Value) -> Value:
    centred = _centred(isa, value, args.first_zero)
    if not (isa.tier.is_arm and value.dtype in BYTES):
        return centred.astype(FLOAT32) * args.scale
    # Arm cores convert slowly. Adding to a float's bits is exact too, and also does the widening.
    return ((centred + _UNIT_STEP_BITS).view(FLOAT32) - _UNIT_STEP_FLOAT) * args.scale
