"""The model builder, and seeded values for its tensors."""

import numpy as np

from tflite_accel.generated.builder import ACTIVATIONS, SAME, VALID, Handle, Model

__all__ = [
    "ACTIVATIONS",
    "SAME",
    "SIGNALLING_NAN",
    "VALID",
    "Handle",
    "Model",
    "random_quantization",
    "random_values",
]

# A conversion to another float type, such as Python's, would make it a quiet NaN.
SIGNALLING_NAN = np.uint32(0x7FA00000).view(np.float32)


def random_values(rng, shape, dtype):
    """Return values from the whole range of an 8-bit or 16-bit type, or else moderate ones."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return np.asarray(rng.standard_normal(shape), dtype)
    low, high = (0, 1) if dtype.kind == "b" else (-1000, 1000)
    if dtype.itemsize <= 2 and dtype.kind != "b":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.asarray(rng.integers(low, high, shape, endpoint=True), dtype)


def random_quantization(rng, dtype, scale=0.05):
    """Return keyword arguments for a tensor: a scale near `scale`, and any zero point.

    int16 covers the same reals as a byte would, and has no zero point.
    """
    if np.dtype(dtype) == np.int16:
        return {"scale": float(scale / 256 * 2 ** rng.uniform(-1, 1)), "zero_point": 0}
    if np.dtype(dtype).itemsize > 1:
        return {}
    limits = np.iinfo(dtype)
    zero_point = rng.choice([limits.min, limits.max, *rng.integers(limits.min, limits.max, 6)])
    return {"scale": float(scale * 2 ** rng.uniform(-1, 1)), "zero_point": int(zero_point)}
