"""Sine and cosine of float32 vectors, good to 2 ulp for any argument."""

from ...core.elements import FLOAT32, INT32, INT64
from ..loops import repeat_if_any
from ..vector import Value, call, math, select, type_suffix
from .transcendental import polynomial

# This is pi / 2 in two parts. The first has 27 bits, so a count of quadrants times it is exact.
_QUADRANT_HIGH, _QUADRANT_LOW = 1.570796325802803, 9.920935796805404e-10
_LARGEST_REDUCED = 2.0**26  # The count then has 26 bits, and the product a float64's 53.
_ROUNDER = 1.5 * 2**52  # Adding it leaves a rounded integer in the low bits.
_SIGN = -(2**31)

# These are Cephes's fits up to pi / 4, in powers of x**2, with the highest first.
# _SINE is (sin(x) - x) / x**3.
_SINE = (-1.9515295891e-4, 8.3321608736e-3, -1.6666654611e-1)
_COSINE = (2.443315711809948e-5, -1.388731625493765e-3, 4.166664568298827e-2, -0.5, 1)


def sine(x: Value) -> Value:
    signed = _shifted_sine(abs(x), 0).view(INT32) ^ (x.view(INT32) & _SIGN)
    return _fix_up_huge("sin", x, signed.view(FLOAT32))


def cosine(x: Value) -> Value:
    return _fix_up_huge("cos", x, _shifted_sine(abs(x), 1))


def _shifted_sine(x: Value, quadrants: int) -> Value:
    """Return sin(x + quadrants * pi / 2), for x from 0 to _LARGEST_REDUCED.

    The argument is reduced in float64, which keeps the result accurate beside each of its zeros.
    """
    wide = x.astype("float64")
    rounded = math("fmuladd", wide, 1 / (_QUADRANT_HIGH + _QUADRANT_LOW), _ROUNDER)
    for part in (_QUADRANT_HIGH, _QUADRANT_LOW):
        wide = math("fmuladd", rounded - _ROUNDER, -part, wide)
    quadrant = rounded.view(INT64).astype(INT32) + quadrants
    rest = wide.astype(FLOAT32)
    square = rest * rest
    odd = math("fmuladd", rest * square, polynomial(square, _SINE), rest)
    unsigned = select((quadrant & 1).equals(0), odd, polynomial(square, _COSINE))
    return (unsigned.view(INT32) ^ (quadrant << 30 & _SIGN)).view(FLOAT32)  # type: ignore[no-any-return]


def _fix_up_huge(name: str, x: Value, result: Value) -> Value:
    """Replace the results for huge arguments with the C library's, if any lane has one."""
    huge = abs(x) > _LARGEST_REDUCED
    any_huge = huge.astype(INT32)
    if any_huge.lanes:
        any_huge = call(f"llvm.vector.reduce.or.{type_suffix(any_huge)}", INT32, 0, any_huge)
    # A loop of 0 or 1 iterations serves as a branch.
    return repeat_if_any(  # type: ignore[no-any-return]
        any_huge.astype(INT64), lambda _, fast: select(huge, math(name, x), fast), result
    )
