"""Where the reference kernels compute 8-bit results in float32, they differ by architecture.

The runtime's aarch64 builds fuse a multiply with the add that follows, and its x86-64 builds
round twice. We follow the build for the machine that we run on.
"""

import numpy as np

from ..core.buffers import Array
from ..core.elements import FLOAT32
from ..target.tiers import Tier


def reference_fuses(tier: Tier) -> bool:
    return tier.architecture == "aarch64"


def multiply_add(values: Array, scale: np.float32, offset: np.float32, fused: bool) -> Array:
    """In float32. When `fused`, the values must be short enough for float64 to be exact."""
    factors: Array = values.astype(np.float64 if fused else FLOAT32)
    return np.asarray(factors * scale + offset, FLOAT32)
