"""Whether the reference kernels fuse a multiply and an add, which differs by architecture.

The runtime's aarch64 builds round the pair once, and its x86-64 builds round twice. That shows
where they compute 8-bit results in float32, so we follow the build for the tier's architecture.
"""

import numpy as np

from ..core.buffers import Array
from ..core.elements import FLOAT32
from ..target.tiers import Tier


def reference_fuses(tier: Tier) -> bool:
    return tier.architecture == "aarch64"


def multiply_add(values: Array, scale: np.float32, offset: np.float32, fused: bool) -> Array:
    """Return values * scale + offset in float32.

    If `fused`, the values must have few enough bits for float64 to hold the result exactly.
    """
    factors: Array = values.astype(np.float64 if fused else FLOAT32)
    return np.asarray(factors * scale + offset, FLOAT32)
