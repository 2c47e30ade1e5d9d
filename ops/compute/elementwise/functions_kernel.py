"""The table of elementwise functions, by name.

Each function takes the `Isa`, the call's arguments and a vector for each operand, and emits the
code for one vector of results. The loops around it are in `kernel.py`. Reports show the names as
step kinds, so they must not change.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from math import pi
from typing import Any

import numpy as np

from ...core.elements import FLOAT16, FLOAT32, INT32, INT64, DType, dispatch, limits
from ...simd.math.transcendental import (
    exp,
    exp_of_negative,
    gelu,
    logistic,
    logistic_of_float16,
    natural_log,
    tanh,
)
from ...simd.math.trigonometry import cosine, sine
from ...simd.portable import Isa
from ...simd.vector import Value, math, maximum, minimum, repeat, scalar, select
from . import int16_kernel, quantized_kernel
from .call import INTEGER_POWERS, FunctionCall

Function = Callable[..., Value]


def _plain(function: Function) -> Function:
    """Adapt a function of the operands alone."""
    return lambda isa, args, *values: function(*values)


def _clamped(function: Function) -> Function:
    """Adapt a function of the operands alone, and clamp its result if the call has bounds."""

    def clamped(isa: Isa, args: FunctionCall, *values: Value) -> Value:
        result = function(*values)
        if args.low is None:
            return result
        return isa.clamp(result, args.low.astype(result.dtype), args.high.astype(result.dtype))

    return clamped


def _shifted(function: Function) -> Function:
    """Adapt a function of int16s whose scales are powers of two.

    The first operand has the output's scale, and the second is shifted right to match.
    """
    return lambda isa, args, x, y: _clamped(function)(
        isa, args, x, quantized_kernel.shifted_down(args, y)
    )


def _is_float(dtype: DType) -> bool:
    """Whether the type is a float rather than an integer. A type with no arithmetic raises."""
    return dispatch(dtype, floats=True, quantized=False, integers=False)


def _divide(dividend: Value, divisor: Value) -> Value:
    """Divide floats or int32s.

    Int32s go through float64, which truncates to the right quotient, vectorizes and never traps.
    The lowest value divided by -1 saturates.
    """
    if _is_float(dividend.dtype):
        return dividend / divisor
    quotient = dividend.astype("float64") / divisor.astype("float64")
    return minimum(quotient, 2.0**31 - 1).astype(INT32)


def _floor_divide(dividend: Value, divisor: Value) -> Value:
    quotient = math("floor", dividend.astype("float64") / divisor.astype("float64"))
    if _is_float(dividend.dtype):
        return quotient.astype(FLOAT32)
    # Only the lowest int32 divided by -1 reaches 2**31. Converting that is undefined, so it is
    # negated to the value that it would wrap to. The runtime's answer varies with CPU and shape.
    return select(quotient < 2.0**31, quotient, -quotient).astype(INT32).astype(dividend.dtype)


def _floor_mod(dividend: Value, divisor: Value) -> Value:
    """Return the remainder that has the divisor's sign. No divisor causes a trap."""
    if dividend.dtype == INT64:
        divisor = select(divisor.equals(0) | divisor.equals(-1), 1, divisor)
    elif dividend.dtype != FLOAT32:
        return dividend - _floor_divide(dividend, divisor) * divisor
    rest = dividend % divisor
    return select(rest.differs(0) & ((rest < 0) ^ (divisor < 0)), rest + divisor, rest)


def _round(value: Value) -> Value:
    """Round with ties to even. As in the reference, only a negative zero gives a negative zero."""
    rounded = math("rint", value)
    return select(value < 0, rounded + 0, rounded)  # type: ignore[no-any-return]


def _sign(value: Value) -> Value:
    """Return 1, -1 or 0. A NaN stays one, and both zeros give the positive zero."""
    return select(value > 0, 1, select(value < 0, -1, value + 0))  # type: ignore[no-any-return]


def _square(value: Value) -> Value:
    return value * value


def _integer_power(base: Value, exponent: int) -> Value:
    """Raise to a constant power by repeated squaring, as TFLite's `IntegerExponentPow` does."""
    if exponent == 1:
        return base
    even = _square(_integer_power(base, exponent // 2))
    return even * base if exponent % 2 else even


def _power(base: Value, exponent: Value) -> Value:
    """Raise to a power. Integer results wrap, and integer exponents must not be negative."""
    if _is_float(base.dtype):
        return math("pow", base, exponent)

    def take_bit(_: Value, state: list[Value]) -> list[Value]:
        result, factor, bits = state
        return [select((bits & 1).differs(0), result * factor, result), _square(factor), bits >> 1]

    one = scalar(1, base.dtype).splat(base.lanes)
    exponent_bits = scalar(31, INT64)  # An int32 that is not negative has 31 bits.
    return repeat(exponent_bits, take_bit, [one, base, exponent])[0]  # type: ignore[no-any-return]


def _power_by_scalar(isa: Isa, args: FunctionCall, base: Value, exponent: Value) -> Value:
    """Raise to a scalar power, as TFLite's optimized `BroadcastPow4D` does.

    If the exponent is within 1e-5 of a positive int32, TFLite multiplies repeatedly, and clamps
    each product so that it stays finite.
    """
    nearest = math("floor", exponent + 0.5)
    multiplies = (abs(exponent - nearest) < 1e-5) & (nearest >= 1) & (nearest < 2.0**31)
    result = math("pow", base, select(multiplies, nearest, exponent))
    return select(multiplies & (nearest > 1), isa.clamp(result, *limits(FLOAT32)), result)


def _gelu_by_tanh(isa: Isa, args: FunctionCall, x: Value) -> Value:
    """Approximate GELU with the formula and the constant of TFLite's `reference_ops::Gelu`.

    (1 + tanh(y)) / 2 is the logistic of 2y, which does not cancel in the left tail.
    """
    return x * logistic(isa, 2 * (2 / pi) ** 0.5 * (x + 0.044715 * (x * x * x)))  # type: ignore[no-any-return]


def _cast(isa: Isa, args: FunctionCall, x: Value) -> Value:
    dtype = args.target.dtype
    if x.dtype.kind != "f" or dtype.kind == "f":
        return x.astype(dtype)
    bounds = np.iinfo(dtype)
    # The runtime saturates, and treats a NaN as too large.
    above = ~(x < float(bounds.max + 1))
    inside = select(above, 0, maximum(x, float(bounds.min)))
    return select(above, bounds.max, inside.astype(dtype))


_COMPARISONS: dict[str, Function] = {
    "equal": Value.equals,
    "not_equal": Value.differs,
    "less": lambda x, y: x < y,
    "less_equal": lambda x, y: x <= y,
    "greater": lambda x, y: x > y,
    "greater_equal": lambda x, y: x >= y,
}
FUNCTIONS: dict[str, Function] = {
    "copy": _plain(lambda x: x),
    "clamp": _clamped(lambda x: x),
    "cast": _cast,
    "nonzero": _plain(lambda x: x.differs(0)),
    "abs": _plain(abs),
    "negate": _plain(lambda x: -x),
    "square": _plain(_square),
    "floor": _plain(lambda x: math("floor", x)),
    "ceil": _plain(lambda x: math("ceil", x)),
    "round": _plain(_round),
    "sign": _plain(_sign),
    "sqrt": _plain(lambda x: math("sqrt", x)),
    "rsqrt": _plain(lambda x: 1 / math("sqrt", x)),
    "log": _plain(natural_log),
    "sin": lambda isa, args, x: sine(isa, x),
    "cos": lambda isa, args, x: cosine(isa, x),
    "exp": lambda isa, args, x: exp(isa, x),
    "tanh": lambda isa, args, x: tanh(isa, x),
    "logistic": lambda isa, args, x: logistic(isa, x),
    # The call computes exp(x) - 1, for an x that is negative.
    "elu": lambda isa, args, x: select(x < 0, exp_of_negative(isa, x, plus=-1), x),
    "gelu": lambda isa, args, x: gelu(isa, x),
    "gelu_by_tanh": _gelu_by_tanh,
    "hard_swish": lambda isa, args, x: x * isa.clamp(x + 3, 0, 6) * (1 / 6),
    "leaky_relu": lambda isa, args, x: select(x > 0, x, x * args.alpha.astype(x.dtype)),
    "add": _clamped(lambda x, y: x + y),
    "subtract": _clamped(lambda x, y: x - y),
    "multiply": _clamped(lambda x, y: x * y),
    "divide": _clamped(_divide),
    "floor_divide": _plain(_floor_divide),
    "floor_mod": _plain(_floor_mod),
    "power": _plain(_power),
    "power_by_scalar": _power_by_scalar,
    **{name: _clamped(partial(_integer_power, exponent=n)) for n, name in INTEGER_POWERS.items()},
    # With a NaN these two give `y`, as TFLite does, whereas `maximum` and `minimum` would give `x`.
    "maximum": _plain(lambda x, y: select(x > y, x, y)),
    "minimum": _plain(lambda x, y: select(x < y, x, y)),
    "squared_difference": _plain(lambda x, y: _square(x - y)),
    "prelu": _plain(lambda x, alpha: select(x >= 0, x, x * alpha)),
    **{name: _plain(compare) for name, compare in _COMPARISONS.items()},
    **{f"quantized_{name}": quantized_kernel.comparison(c) for name, c in _COMPARISONS.items()},
    "logical_and": _plain(lambda x, y: x.differs(0) & y.differs(0)),
    "logical_or": _plain(lambda x, y: x.differs(0) | y.differs(0)),
    "logical_not": _plain(lambda x: x.equals(0)),
    "select": _plain(lambda condition, x, y: select(condition.differs(0), x, y)),
    "dequantize": quantized_kernel.dequantize,
    "requantize": quantized_kernel.requantize,
    "shifted_add": _shifted(lambda x, y: math("sadd.sat", x, y)),
    "shifted_subtract": _shifted(lambda x, y: math("ssub.sat", x, y)),
    "shifted_subtract_from": _shifted(lambda x, y: math("ssub.sat", y, x)),
    "weighted_sum": quantized_kernel.weighted_sum,
    "quantized_add": quantized_kernel.add,
    "quantized_subtract": quantized_kernel.subtract,
    "quantized_subtract_from": quantized_kernel.subtract_from,
    "quantized_multiply": quantized_kernel.multiply,
    "quantized_divide": quantized_kernel.divide,
    "quantized_squared_difference": quantized_kernel.squared_difference,
    "quantized_prelu": quantized_kernel.prelu,
    "quantized_rsqrt": quantized_kernel.inverse_square_root,
    "quantized_sqrt": quantized_kernel.square_root,
    "quantized_abs": quantized_kernel.absolute,
    "quantized_leaky_relu": quantized_kernel.leaky_relu,
    # The rest take int16 only, since 8 bits use a lookup table. "Swish" is another name for SiLU,
    # and a "curve" is any function that is given as a piecewise-linear table.
    "quantized_logistic": int16_kernel.logistic,
    "quantized_tanh": int16_kernel.tanh,
    "quantized_swish": int16_kernel.swish,
    "curve": int16_kernel.piecewise_linear,
}
# These functions of one operand come in stages, which the loop along a row overlaps.
_STAGED_FUNCTIONS = {"quantize": quantized_kernel.quantize_stages}
# These functions compute in float16 itself. The logistic is within 1e-3, and the others are exact
# or round at most three times.
_FLOAT16_FUNCTIONS: dict[str, Function] = {
    **{name: FUNCTIONS[name] for name in ("copy", "clamp", "abs", "negate", "maximum", "minimum")},
    **{name: FUNCTIONS[name] for name in ("add", "subtract", "multiply", "prelu", "leaky_relu")},
    "logistic": lambda isa, args, x: logistic_of_float16(isa, x),
    "hard_swish": lambda isa, args, x: x * isa.clamp(math("fmuladd", x, 1 / 6, 0.5), 0, 1),
}


def working_type(stored: DType, functions: Iterable[str]) -> DType:
    """Return the type to compute in. Float16 is widened if any function needs more bits."""
    leaves = {"source", "number"}  # An expression's inputs and constants compute nothing.
    needs_float32 = set(functions) - leaves - _FLOAT16_FUNCTIONS.keys()
    return FLOAT32 if stored == FLOAT16 and needs_float32 else stored


def function_for(name: str, working: DType) -> Function:
    return (_FLOAT16_FUNCTIONS if working == FLOAT16 else FUNCTIONS)[name]


def stages_for(
    name: str, working: DType, isa: Isa, args: FunctionCall, lanes: int
) -> Sequence[Callable[..., Any]]:
    """Return a function as one stage or more. The first takes a vector for each operand."""
    if name in _STAGED_FUNCTIONS:
        return _STAGED_FUNCTIONS[name](isa, args, lanes)
    return [partial(function_for(name, working), isa, args)]
