"""What each 8-bit function of one tensor gives for `every_byte` of its input."""

import ctypes
import functools
import math
from collections.abc import Callable

import numpy as np

from ..core.buffers import Array
from ..core.elements import FLOAT32, INT16, INT64
from ..core.errors import require
from ..core.model import Node
from .fixed_point import centred, every_byte, factor, rounding_shift, stored
from .quantization import round_half_away


@functools.cache
def libm(name: str) -> Callable[[Array], Array]:
    """The runtime fills its tables from the C library, whose last bit NumPy does not match."""
    function = ctypes.PYFUNCTYPE(ctypes.c_float, ctypes.c_float)((name, ctypes.CDLL(None)))
    return lambda values: np.array([function(value) for value in values.tolist()], FLOAT32)


def exponent_of(scale: np.float32) -> int | None:
    """If the runtime takes the scale for a power of two, which it need only be near."""
    logarithm, of_two = libm("logf")(np.array([scale, 2]))
    real = logarithm * (np.float32(1) / of_two)
    return round(real) if abs(real - round(real)) < np.float32(1e-3) else None


def _levels(node: Node) -> Array:
    return centred(every_byte(node.inputs[0].dtype), node.inputs[0])


def _reals(node: Node) -> Array:
    return _levels(node).astype(FLOAT32) * node.inputs[0].scale


def _quantized(reals: Array, node: Node) -> Array:
    levels = np.nan_to_num(reals * (np.float32(1) / node.output.scale))
    return stored(round_half_away(np.clip(levels, -256, 256)), node.output)


def _rescaled(levels: Array, node: Node) -> Array:
    return factor(node.inputs[0].scale, over=node.output.scale).times(levels)


def relu(node: Node, low: float, high: float) -> Array:
    limits = np.array([low, high], FLOAT32) / node.output.scale
    lowest, highest = round_half_away(np.clip(limits, -256, 256))
    return stored(np.clip(_rescaled(_levels(node), node), lowest, highest), node.output)


def leaky_relu(node: Node) -> Array:
    levels, alpha = _levels(node), np.float32(node.options.alpha)
    slope = factor(node.inputs[0].scale, abs(alpha), over=node.output.scale)
    below = slope.times(levels) * (-1 if alpha < 0 else 1)
    return stored(np.where(levels < 0, below, _rescaled(levels, node)), node.output)


def absolute(node: Node) -> Array:
    return stored(_rescaled(np.abs(_levels(node)), node), node.output)


def hard_swish(node: Node) -> Array:
    """In Q15: the input on the output's scale, times a gate that runs from 0 to 1."""

    def times(values: Array, multiplier: int) -> Array:
        return (values * min((multiplier + (1 << 15)) >> 16, 32767) + (1 << 14)) >> 15

    def saturated(values: Array) -> Array:
        return np.clip(values, -32768, 32767)

    values, scale = _levels(node) << 7, node.inputs[0].scale / np.float32(128)
    to_output, to_gate = factor(scale / node.output.scale), factor(scale / np.float32(3 / 32768))
    require(not to_output.left, "its output's scale is too small for its input's")
    require(max(to_output.right, to_gate.right) < 16, "its input's scale is too small")
    gate = times(saturated(values << max(to_gate.left - 1, 0)), to_gate.multiplier)
    gate = rounding_shift(saturated(gate << min(to_gate.left, 1)), to_gate.right)
    product = ((gate + (1 << 15)) >> 1) * times(values, to_output.multiplier)
    truncated = np.sign(product) * (np.abs(product) >> 15)
    # The reference adds the zero point in 16 bits, where it can wrap.
    total = (rounding_shift(truncated, to_output.right) + node.output.zero_point).astype(INT16)
    return stored(centred(total, node.output), node.output)


def logistic(node: Node) -> Array:
    require(node.output.scale == 1 / 256, "its output's scale is not 1/256")
    return _quantized(1 / (1 + libm("expf")(-_reals(node))), node)


def tanh(node: Node) -> Array:
    return _quantized(libm("tanhf")(_reals(node)), node)


def exp(node: Node) -> Array:
    return _quantized(libm("expf")(_reals(node)), node)


def elu(node: Node) -> Array:
    x = _reals(node)
    return _quantized(np.where(x < 0, libm("expm1f")(x), x), node)


def real_gelu(x: Array, approximate: bool, fused: bool = False) -> Array:
    if not approximate:
        return 0.5 * x * libm("erfcf")(x * -math.sqrt(0.5))
    cubic = (0.044715 * x * x).astype(np.float64 if fused else FLOAT32) * x
    return 0.5 * x * (1 + libm("tanhf")(math.sqrt(2 / math.pi) * (x + cubic).astype(FLOAT32)))


def gelu(node: Node) -> Array:
    return _quantized(real_gelu(_reals(node), node.options.approximate), node)


def log(node: Node) -> Array:
    x = _reals(node)
    return _quantized(np.where(x > 0, libm("logf")(x), np.float32(-np.inf)), node)


def sqrt(node: Node) -> Array:
    """The reference truncates here."""
    levels = np.sqrt(np.maximum(_reals(node), 0)) / node.output.scale
    return stored(np.minimum(levels, 256).astype(INT64), node.output)
