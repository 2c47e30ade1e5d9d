"""The reference kernels' quantization arithmetic, as far as it happens before the model runs."""

import enum

import numpy as np
from numpy.typing import ArrayLike

from ..core.model import BYTES, FLOAT32, INT64, Array, Tensor, Unsupported, require


class Activation(enum.IntEnum):
    NONE = 0
    RELU = 1
    RELU_N1_TO_1 = 2
    RELU6 = 3


_LIMITS: dict[int, tuple[float | None, float | None]] = {
    Activation.NONE: (None, None),
    Activation.RELU: (0, None),
    Activation.RELU_N1_TO_1: (-1, 1),
    Activation.RELU6: (0, 6),
}


def round_half_away(values: ArrayLike) -> Array:
    """C's `round`, in the precision of `values`."""
    whole = np.trunc(values)
    return whole + np.sign(values) * (np.abs(values - whole) >= 0.5)


def quantize_multiplier(real: ArrayLike) -> tuple[Array, Array]:
    """Q31 multipliers and exponents: real = multiplier * 2 ** (exponent - 31)."""
    fraction, exponent = np.frexp(np.asarray(real, np.float64))
    multiplier = round_half_away(fraction * 2.0**31).astype(INT64)
    carry = multiplier == 1 << 31
    multiplier, exponent = multiplier >> carry, exponent.astype(INT64) + carry
    vanishes = exponent < -31
    return np.where(vanishes, 0, multiplier), np.where(vanishes, 0, exponent)


def require_quantized(*tensors: Tensor) -> None:
    """Each 8-bit tensor must have one usable scale and zero point."""
    for tensor in tensors:
        if tensor.dtype in BYTES:
            require(len(tensor.scales) == 1, f"{tensor.name!r} is not quantized per tensor")
            require_usable_scales(tensor)


def require_usable_scales(tensor: Tensor) -> None:
    limits, scales, zero_points = np.iinfo(tensor.dtype), tensor.scales, tensor.zero_points.tolist()
    if not (len(scales) and scales.min() > 0 and scales.max() < np.inf):
        raise Unsupported(f"{tensor.name!r} has a scale that is missing, or not a positive number")
    if not limits.min <= min(zero_points) <= max(zero_points) <= limits.max:
        raise Unsupported(f"{tensor.name!r} has a zero point outside {tensor.dtype.name}")


def same_quantization(first: Tensor, second: Tensor) -> bool:
    return bool(first.scale == second.scale and first.zero_point == second.zero_point)


def activation_range(activation: int, output: Tensor) -> tuple[float, float]:
    """The clamp of a fused activation, in stored values. They are ints for an integer tensor."""
    require(activation in _LIMITS, f"fused activation {activation} is not a clamp")
    low, high = _LIMITS[activation]
    if output.dtype == FLOAT32:
        largest = float(np.finfo(FLOAT32).max)
        return (-largest if low is None else float(low), largest if high is None else float(high))

    def stored(limit: float) -> int:
        if output.dtype not in BYTES:
            return int(limit)
        with np.errstate(all="ignore"):
            levels = round_half_away(np.float32(limit) / output.scale)
        require(abs(levels) < 2**30, "the output's scale is too small for its activation")
        return output.zero_point + int(levels)

    limits = np.iinfo(output.dtype)
    return (
        limits.min if low is None else max(limits.min, stored(low)),
        limits.max if high is None else min(limits.max, stored(high)),
    )


def narrow_range(first: tuple[float, float], then: tuple[float, float]) -> tuple[float, float]:
    """The one clamp that equals two in a row."""
    low, high = then
    return min(max(first[0], low), high), min(max(first[1], low), high)
