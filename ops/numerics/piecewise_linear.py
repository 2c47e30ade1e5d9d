"""The piecewise-linear tables with which the reference kernels compute functions of int16.

A segment is one straight piece, and a knot is the function's value where two segments meet.
`simd.segments` evaluates the tables.
"""

import functools
from collections.abc import Callable

import numpy as np

from ..core.buffers import Array
from ..core.elements import INT16, limits
from ..core.tensor import Tensor, constant
from .quantization import round_half_away

SIGMOID_SEGMENTS, SAMPLED_SEGMENTS = 256, 512
_LOWEST, _HIGHEST = limits(INT16)


def segments(knots: Array) -> Tensor:
    """Pack each segment's start and its rise to the next knot, as int16s.

    The table has the (start, rise) pairs, for loads and gathers. Then it has all the starts and all
    the rises, for permutes.
    """
    columns = np.stack([knots[:-1], np.diff(knots)]).astype(INT16)
    return constant(np.concatenate([columns.T.ravel(), columns.ravel()]))


def _sigmoid_knots() -> Array:
    """Return the logistic function less one half, in Q16, at steps of 1/24 from 0.

    Each knot is raised by half the amount by which a chord around it would sag.
    """
    before, at, after = (
        2**16 / (1 + np.exp((shift - np.arange(SIGMOID_SEGMENTS - 1)) / 24))
        for shift in (0.5, 0, -0.5)
    )
    return np.round(at + (at - (before + after) / 2) / 2).astype(int) - 2**15


@functools.cache
def logistic() -> Tensor:
    """Return LOGISTIC's table. It has one extra bit, and the half that rounds that bit off."""
    return segments(np.append(_sigmoid_knots() + 1, [_HIGHEST, _HIGHEST]))


@functools.cache
def tanh() -> Tensor:
    return segments(np.append(_sigmoid_knots(), [_HIGHEST, _HIGHEST]))


def sampled_knots(
    function: Callable[[Array], Array], domain: Array, image: Array, fused: bool = False
) -> Array:
    """Return a function's knots, as the reference computes them.

    `domain` and `image` are the real values at the two ends of int16, for the input and the output.
    Their type sets the precision. Each knot is moved to cancel half the error in the middle of its
    segment. `fused` says whether float32 multiply-adds round only once.
    """

    def multiply_add(first: Array, second: Array, addend: Array) -> Array:
        products = first.astype(np.float64) * second if fused else first * second
        return np.asarray(products + addend, domain.dtype)

    with np.errstate(all="ignore"):
        # `step` and `gain` stay arrays, since NumPy 1 would widen a float32 scalar beside an int.
        step = np.diff(domain) / SAMPLED_SEGMENTS
        gain = domain.dtype.type(2**16) / np.diff(image)
        inputs = multiply_add(np.arange(SAMPLED_SEGMENTS + 1, dtype=domain.dtype), step, domain[0])
        values = function(inputs)
        starts = round_half_away(values[:-1] * gain)
        chords = round_half_away(multiply_add(values[1:], gain, starts) / 2)
        errors = chords - round_half_away(function(inputs[:-1] + step / 2) * gain)
        last = round_half_away(function(domain[1:]) * gain)
        knots = np.append(starts - round_half_away(errors / 2), last)
    return np.nan_to_num(np.clip(knots, _LOWEST, _HIGHEST)).astype(int)


def real_ends(scale: float | np.floating, zero_point: int, dtype: type[np.floating]) -> Array:
    """Return the real values that the least and the greatest int16 stand for."""
    with np.errstate(over="ignore"):
        return np.array([_LOWEST - zero_point, _HIGHEST - zero_point], dtype) * dtype(scale)


@functools.cache
def softmax() -> tuple[Tensor, Tensor]:
    """Return SOFTMAX's two Q15 tables: exp(x) from -10 to 0, and 1 / x from 1 to 2."""
    unit = 1 / (_HIGHEST - _LOWEST)
    image = real_ends(2 * unit, 0, np.float64)
    return (
        segments(sampled_knots(np.exp, real_ends(10 * unit, _HIGHEST, np.float64), image)),
        segments(sampled_knots(lambda x: 1 / (1 + x), real_ends(unit, _LOWEST, np.float64), image)),
    )
