"""The tables that the runtime fills from the C library, whose last bit NumPy does not match.

Versions of that library differ in the last bit too, and now and then an entry follows. So each
function here takes plain data, and its calls can be recorded, to be checked on another machine.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import zlib
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np

from ..core.buffers import Array
from ..core.elements import FLOAT32, INT16, INT64, limits
from ..core.libm_names import TABLE_FUNCTIONS
from . import piecewise_linear
from .fixed_point import every_byte
from .quantization import round_half_away

Function = TypeVar("Function", bound=Callable[..., Any])
Encoding = tuple[float, int]  # An Encoding is a tensor's scale and zero point.
# Calls maps a function's name and arguments to the CRC of its result.
Calls = dict[tuple[Hashable, ...], int]

_calls: ContextVar[Calls | None] = ContextVar("calls", default=None)
_functions: dict[Hashable, Callable[..., Any]] = {}


@contextlib.contextmanager
def recording(calls: Calls) -> Iterator[None]:
    """Record in `calls` every table that is asked for inside the block."""
    token = _calls.set(calls)
    try:
        yield
    finally:
        _calls.reset(token)


def agrees_with(calls: Calls) -> bool:
    """Whether this process gets the same results as the recorded calls did."""
    return all(
        _checksum(_functions[name](*arguments)) == crc for (name, *arguments), crc in calls.items()
    )


def _checksum(result: Any) -> int:
    return zlib.crc32(result.tobytes() if isinstance(result, np.ndarray) else repr(result).encode())


def _recorded(function: Function) -> Function:
    """Cache a function's results, and make its calls visible to `recording`."""

    def quietly(*arguments: Hashable) -> Any:
        with np.errstate(all="ignore"):
            return function(*arguments)

    compute = functools.lru_cache(256)(quietly)
    _functions[function.__name__] = compute

    @functools.wraps(function)
    def record(*arguments: Hashable) -> Any:
        result = compute(*arguments)
        if (calls := _calls.get()) is not None:
            calls[(function.__name__, *arguments)] = _checksum(result)
        return result

    return record  # type: ignore[return-value]


@functools.cache
def _c_function(name: str) -> Callable[[Array], Array]:
    """Return a function that applies the C library's function of that name to an array."""
    assert name in TABLE_FUNCTIONS
    function = ctypes.PYFUNCTYPE(ctypes.c_float, ctypes.c_float)((name, ctypes.CDLL(None)))
    return lambda values: np.array([function(value) for value in values.tolist()], FLOAT32)


def _gelu_by_tanh(x: Array, fused: bool) -> Array:
    cubic = (0.044715 * x * x).astype(np.float64 if fused else FLOAT32) * x
    return (
        0.5 * x * (1 + _c_function("tanhf")(math.sqrt(2 / math.pi) * (x + cubic).astype(FLOAT32)))
    )


# Each takes float32s, and whether the reference fuses its multiply-adds.
_OF_REALS: dict[str, Callable[[Array, bool], Array]] = {
    "logistic": lambda x, _: 1 / (1 + _c_function("expf")(-x)),
    "tanh": lambda x, _: _c_function("tanhf")(x),
    "exp": lambda x, _: _c_function("expf")(x),
    "elu": lambda x, _: np.where(x < 0, _c_function("expm1f")(x), x),
    "gelu": lambda x, _: 0.5 * x * _c_function("erfcf")(x * -math.sqrt(0.5)),
    "gelu_by_tanh": _gelu_by_tanh,
    "log": lambda x, _: np.where(x > 0, _c_function("logf")(x), np.float32(-np.inf)),
}


@_recorded
def exponent_of(scale: float) -> int | None:
    """Return log2(scale), if it is so near an integer that TFLite's CheckedLog2 accepts it."""
    logarithm, of_two = _c_function("logf")(np.array([scale, 2]))
    real = logarithm * (np.float32(1) / of_two)
    return round(real) if abs(real - round(real)) < np.float32(1e-3) else None


@_recorded
def byte_results(name: str, dtype: str, source: Encoding, output_scale: float) -> Array:
    """Return the quantized result for `every_byte` of the input, before its zero point is added."""
    scale, zero_point = source
    inputs = every_byte(np.dtype(dtype)).astype(INT64) - zero_point
    reals = _OF_REALS[name](inputs.astype(FLOAT32) * np.float32(scale), False)
    results = np.nan_to_num(reals * (np.float32(1) / np.float32(output_scale)))
    # Beyond 256 a byte saturates, whatever its zero point is.
    return round_half_away(np.clip(results, -256, 256)).astype(INT64)


@_recorded
def short_knots(name: str, source: Encoding, output: Encoding, fused: bool) -> Array:
    """Return the knots of a function's piecewise-linear table on int16."""

    def function(x: Array) -> Array:
        results = _OF_REALS[name](x, fused)
        lowest = limits(INT16)[0] * np.float32(output[0])
        return np.where(x > 0, results, lowest) if name == "log" else results

    domain, image = (
        piecewise_linear.real_ends(*encoding, np.float32) for encoding in (source, output)
    )
    return piecewise_linear.sampled_knots(function, domain, image, fused)
