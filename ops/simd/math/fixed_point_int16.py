"""gemmlowp's logistic and tanh on int16 vectors, with each of its roundings. Results are Q0.15."""

from math import exp

from ..portable import Isa
from ..vector import Value, math, select, unify

ONE = 2**15 - 1
_EXP_VANISHES = 4  # exp(-2**4) rounds to zero.


def _fixed(real: float, integer_bits: int = 0) -> int:
    return round(real * 2 ** (15 - integer_bits))


def _times(isa: Isa, first: Value, second: Value | int) -> Value:
    return isa.high_multiply_shorts(*unify(first, second))


def _doubled(value: Value) -> Value:
    return math("sadd.sat", value, value)


def _exp_of_negative(isa: Isa, value: Value, integer_bits: int) -> Value:
    """Return exp(value) for a value below 0. The result for 0 itself is wrong.

    It is a series around -1/8, times a constant factor for each bit from 1/4 up.
    """
    quarter = _fixed(1 / 4, integer_bits)
    fraction = value | -quarter
    x = (fraction << integer_bits) + _fixed(1 / 8)
    square = _times(isa, x, x)
    # Neither shift meets a negative value, so adding a half rounds it.
    higher = ((_times(isa, square, square) + 2) >> 2) + _times(isa, square, x)
    series = x + ((_times(isa, higher, _fixed(1 / 3)) + square + 1) >> 1)
    centre = _fixed(exp(-1 / 8))
    result = math("sadd.sat", _times(isa, series, centre), centre)
    for power in range(-2, min(integer_bits, _EXP_VANISHES)):
        scaled = _times(isa, result, _fixed(exp(-(2.0**power))))
        result = select((value & _fixed(2.0**power, integer_bits)).equals(0), scaled, result)
    if integer_bits > _EXP_VANISHES:
        return select(value < _fixed(-(2**_EXP_VANISHES), integer_bits), 0, result)
    return result


def _two_over_one_plus(isa: Isa, fraction: Value) -> Value:
    """Return 2 / (1 + fraction) in Q2.13, by three Newton steps."""
    half_denominator = (fraction >> 1) + _fixed(1 / 2)
    x = _times(isa, half_denominator, _fixed(-32 / 17, 2)) + _fixed(48 / 17, 2)
    for _ in range(3):
        x += _times(isa, x, _fixed(1, 2) - _times(isa, half_denominator, x)) << 2
    return x


def logistic(isa: Isa, value: Value) -> Value:
    """Return the logistic function of a Q3.12 value."""
    upper = _doubled(_two_over_one_plus(isa, _exp_of_negative(isa, -abs(value), 3)))
    return select(value.equals(0), _fixed(1 / 2), select(value < 0, ONE - upper, upper))


def tanh(isa: Isa, value: Value, integer_bits: int) -> Value:
    """Return the tanh of a value with that many integer bits."""
    power = _exp_of_negative(isa, -abs(value), integer_bits + 1)
    upper = _doubled(_doubled(_two_over_one_plus(isa, power) - _fixed(1, 2)))
    return select(value.equals(0), 0, select(value < 0, -upper, upper))
