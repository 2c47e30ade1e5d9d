"""The reference kernels' fixed-point routines, on int32 scalars or vectors.

Qm.n has m integer bits and n bits of fraction, and Q31 is Q0.31. The constants and the order of the
roundings are the reference's, since the results must match bit for bit.
"""

import math

from ...core.elements import BOOL, INT32, INT64
from ..arm_multipliers import neon
from ..portable import Isa
from ..vector import Value, call, concatenate, maximum, minimum, scalar, select, type_suffix, unify

INT32_MAX = 2**31 - 1


def _fixed(real: float, integer_bits: int = 0) -> int:
    return round(real * 2 ** (31 - integer_bits))


def times(isa: Isa, first: Value, second: Value | int) -> Value:
    """Return the Q31 product, rounded half up."""
    return isa.high_multiply(*unify(first, second))


def shift_down(isa: Isa, value: Value, shift: Value | int) -> Value:
    """Divide by 2**shift, with ties away from zero. A shift past 31 gives 0."""
    value, shift = unify(value, shift)
    return select(shift > 31, 0, isa.rounding_shift(value, minimum(shift, 31)))


def shift_half_up(isa: Isa, value: Value, shift: Value) -> Value:
    """Divide a vector by 2**shift, for a scalar shift of 0 to 30, with ties rounded up.

    Adding 2**(shift - 1) must not overflow. Arm uses srshl.
    """
    if isa.tier.is_arm and value.lanes % 4 == 0:
        negated = (-shift).splat(4)
        return concatenate([neon("srshl.v4i32", four, four, negated) for four in value.pieces(4)])
    return value + ((1 << shift) >> 1) >> shift


def rescale(isa: Isa, value: Value, multiplier: Value, exponent: Value) -> Value:
    """Multiply by a Q31 multiplier and by 2**exponent, with both the reference's roundings."""
    product = times(isa, value << maximum(exponent, 0), multiplier)
    return shift_down(isa, product, maximum(-exponent, 0))


def leading_zeros(value: Value) -> Value:
    return call(f"llvm.ctlz.{type_suffix(value)}", INT32, value.lanes, value, scalar(0, BOOL))


def _saturating_shift(value: Value, shift: Value | int) -> Value:
    """Shift left, and saturate to int32."""
    limit = scalar(INT32_MAX, INT32) >> shift
    return select(value > limit, INT32_MAX, maximum(value, -limit - 1) << shift)


def _half_sum(first: Value, second: Value | int) -> Value:
    """Return the mean of two values whose sum is not negative, rounded up."""
    first, second = (value.astype(INT64) for value in unify(first, second))
    return ((first + second + 1) >> 1).astype(INT32)


def _one_over_one_plus(isa: Isa, fraction: Value) -> Value:
    """Return 1 / (1 + fraction) from Q31 to Q31, by three Newton steps in Q2.29.

    This is gemmlowp's one_over_one_plus_x_for_x_in_0_1.
    """
    half_denominator = _half_sum(fraction, INT32_MAX)
    x = times(isa, half_denominator, _fixed(-32 / 17, 2)) + _fixed(48 / 17, 2)
    for _ in range(3):
        x += times(isa, x, _fixed(1, 2) - times(isa, half_denominator, x)) << 2
    return _saturating_shift(x, 1)


def reciprocal(isa: Isa, value: Value) -> tuple[Value, Value]:
    """Return a Q31 multiplier and a right shift that divide by a positive integer.

    This is TFLite's GetReciprocal.
    """
    zeros = leading_zeros(value)
    return _one_over_one_plus(isa, (value << zeros) & INT32_MAX), 31 - zeros


def inverse_square_root(isa: Isa, value: Value) -> tuple[Value, Value]:
    """Return a Q31 multiplier and a right shift that divide by an integer's square root.

    This is TFLite's GetInvSqrtQuantizedMultiplierExp, whose shift starts at 11. It takes five
    Newton steps in Q3.28. A value of 0 counts as 1.
    """
    # A left shift by this many pairs of bits brings the value between 2**27 and 2**29.
    pairs = ((leading_zeros(maximum(value, 1)) - 1) >> 1) - 1
    normalized = select(pairs < 0, value >> 2, value << 2 * maximum(pairs, 0))
    half = ((normalized >> 1) + 1) >> 1
    x = scalar(_fixed(1, 3), INT32).splat(value.lanes)
    for _ in range(5):
        cube = _saturating_shift(times(isa, times(isa, x, x), x), 6)
        x = _saturating_shift(times(isa, x, _fixed(1.5, 3)) - times(isa, half, cube), 3)
    multiplier = times(isa, x, _fixed(0.5**0.5)) << maximum(pairs - 11, 0)
    return select(value <= 1, INT32_MAX, multiplier), select(value <= 1, 0, maximum(11 - pairs, 0))


def logarithm(isa: Isa, value: Value) -> Value:
    """Return the natural logarithm in Q5.26 of a Q12.19 value that is 1 or more.

    This is TFLite's log_x_for_x_greater_than_or_equal_to_1, with its constants. It uses a rational
    approximation around the fourth root of 1/2.
    """
    root_of_half, centre = _fixed(0.5**0.5), _fixed(0.5**0.25)
    # Of two ways to split off a power of the square root of 2, one leaves the rest in range.
    first_shift = leading_zeros(value) - 1
    second_shift = leading_zeros(times(isa, value, root_of_half)) - 1
    rest = minimum(
        _saturating_shift(times(isa, value << first_shift, root_of_half), 1),
        _saturating_shift(value, second_shift),
    )
    quarters = maximum(4 * (11 - first_shift) + 1, 4 * (12 - second_shift) - 1)

    offset = (rest - centre) * 2
    square = times(isa, offset, offset)
    cubic = times(isa, times(isa, offset, square), _fixed(11 / 240 * 2**0.25))
    quadratic = _fixed(2**0.75 - 2**0.25) + offset + times(isa, square, _fixed(2**0.25 / 20))
    numerator = shift_down(isa, times(isa, offset, rest) + cubic, 6)
    denominator = times(isa, _half_sum(rest, centre), quadratic)
    denominator += times(isa, offset, _fixed(2**0.25 / 4))
    fraction = times(isa, numerator, _one_over_one_plus(isa, denominator))
    return _saturating_shift(times(isa, quarters << 23, _fixed(math.log(2))) + fraction, 1)
