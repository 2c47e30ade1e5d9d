"""Formulas for functions of one quantized int16 tensor, which has too many values for a plain LUT.

Most take the node and `fused`, which says whether the reference kernels contract multiply-adds on
the target. Cycle counts are estimates for one register of elements.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ...core.buffers import Array
from ...core.elements import FLOAT32, INT16, limits
from ...core.errors import require
from ...core.node import Node
from ...core.tensor import Tensor
from ...numerics import libm, piecewise_linear
from ...numerics.fixed_point import factor
from ...numerics.quantization import require_symmetric, round_half_away, same_quantization
from .step import Formula

Int16Function = Callable[[Node, bool], Formula]
_INTERPOLATION_CYCLES = 10
_UNCLAMPED = dict(zip(("low", "high"), limits(INT16)))


def _scale_ratio(node: Node) -> dict[str, Any]:
    """Return the arguments that rescale from the input's scale to the output's."""
    require_symmetric(node.inputs[0], node.output)
    return factor(node.inputs[0].scale, over=node.output.scale).last_arguments()


def relu(node: Node, low: float, high: float) -> Formula:
    ratio = _scale_ratio(node)
    quantized = np.clip(np.array([low, high], FLOAT32) / node.output.scale, *limits(INT16))
    bounds = dict(zip(("low", "high"), map(int, round_half_away(quantized))))
    if same_quantization(node.inputs[0], node.output):
        return Formula("clamp", {**bounds})
    return Formula("requantize", ratio | bounds, cycles=4)


def leaky_relu(node: Node, fused: bool) -> Formula:
    source = node.inputs[0]
    output = node.output
    alpha = np.float32(node.options.alpha)
    require_symmetric(source, output)
    arguments = factor(source.scale, over=output.scale).arguments() | _UNCLAMPED
    arguments |= factor(source.scale, abs(alpha), over=output.scale).arguments("negative_")
    return Formula("quantized_leaky_relu", arguments | {"gain": -1 if alpha < 0 else 1}, cycles=8)


def absolute(node: Node, fused: bool) -> Formula:
    return Formula("quantized_abs", _scale_ratio(node) | _UNCLAMPED, cycles=4)


def sqrt(node: Node, fused: bool) -> Formula:
    source, output = node.inputs[0], node.output
    require_symmetric(source, output)
    scales = {"scale": float(source.scale), "output_scale": float(output.scale)}
    return Formula("quantized_sqrt", scales | _UNCLAMPED, cycles=12)


def _sigmoid(node: Node, name: str, table: Tensor, exact_exponents: tuple[int, ...]) -> Formula:
    """Return LOGISTIC or TANH by a table, whose input the reference scales to units of 2**-12 / 3.

    If the input's scale is 2 to one of `exact_exponents`, the reference needs no right shift.
    Otherwise it doubles the gain until that fills 15 bits, as TFLite's `activations.cc` does.
    """
    source, output = node.inputs[0], node.output
    require_symmetric(source, output)
    require(libm.exponent_of(float(output.scale)) == -15, "its output's scale is not 1/32768")
    gain, shift = float(source.scale) * 3 * 2**12, 0
    exponent = libm.exponent_of(float(source.scale))
    if exponent is not None and exponent in exact_exponents:
        gain = 3 << exponent + 12
    else:
        while gain <= 32767 / 2 and shift <= 30:
            gain, shift = 2 * gain, shift + 1
    require(gain < 2**31 and shift <= 30, "its input's scale is too large or too small")
    scaling = {"gain": int(gain), "shift": shift} if gain < 2**15 else {"wide_gain": int(gain)}
    return Formula(name, {"table": table.at(), **scaling}, _INTERPOLATION_CYCLES)


def logistic(node: Node, fused: bool = False) -> Formula:
    require(node.output.scale == 2**-15, "its output's scale is not 1/32768")
    return _sigmoid(node, "quantized_logistic", piecewise_linear.logistic(), exact_exponents=(-12,))


def tanh(node: Node, fused: bool) -> Formula:
    return _sigmoid(node, "quantized_tanh", piecewise_linear.tanh(), exact_exponents=(-12, -11))


def _piecewise_linear(node: Node, fused: bool, knots: Callable[[], Array]) -> Formula:
    """Return the formula that interpolates between `knots()`, whose table is made once per node."""
    table = node.memo.once(("segments", fused), lambda: piecewise_linear.segments(knots()))
    return Formula("curve", {"table": table.at()}, _INTERPOLATION_CYCLES)


def _from_libm(node: Node, fused: bool, name: str) -> Formula:
    """Return a formula whose knots come from the C library.

    A node is checked before its target is known, and calls to the library are recorded then. So the
    knots are computed both with and without contraction.
    """
    source, output = ((float(t.scale), t.zero_point) for t in (node.inputs[0], node.output))
    knots = {
        contracts: libm.short_knots(name, source, output, contracts) for contracts in (False, True)
    }
    return _piecewise_linear(node, fused, lambda: knots[fused])


def exp(node: Node, fused: bool) -> Formula:
    require_symmetric(node.inputs[0], node.output)
    return _from_libm(node, fused, "exp")


def gelu(node: Node, fused: bool) -> Formula:
    return _from_libm(node, fused, "gelu_by_tanh" if node.options.approximate else "gelu")


def log(node: Node, fused: bool) -> Formula:
    require_symmetric(node.inputs[0], node.output)
    return _from_libm(node, fused, "log")


def rsqrt(node: Node, fused: bool) -> Formula:
    tensors = node.inputs[0], node.output
    require_symmetric(*tensors)
    domain, image = (piecewise_linear.real_ends(t.scale, t.zero_point, np.float32) for t in tensors)

    def function(x: Array) -> Array:
        return np.where(x > 0, 1 / np.sqrt(x), limits(INT16)[1] * node.output.scale)

    return _piecewise_linear(
        node, fused, lambda: piecewise_linear.sampled_knots(function, domain, image, fused)
    )
