"""The choice of how a GEMM reads its left operand, among the cases in `im2col.py`."""

from __future__ import annotations

from ...core.algebra import Size
from ...core.elements import FLOAT32, DType
from ...core.sizes import memoized, varies
from ...target.dots import FMA, SDOT
from ...target.tiers import Tier
from ..window import Axis
from .geometry import Geometry
from .im2col import CopiedPatches, MaskedPatches, Patches, WindowPatches


def _suits_masks(geometry: Geometry, channels: Size) -> bool:
    """Whether masks can replace a padded copy, and that copy would cost more than they do.

    It does if each pixel meets few weights, and is long enough to be a segment of its own.
    """
    _, depth, height, width, inputs, groups = geometry
    if varies(*height, *width, inputs, channels) or groups > 1 or depth != Axis():
        return False
    is_padded = not (height.is_unpadded() and width.is_unpadded())
    # A mask is an int32. A column's copy is short already.
    if not (is_padded and 1 < geometry.taps < 32 and width.size > 1):
        return False
    # These limits are estimates.
    if height.stride * width.stride > 1:
        return bool(inputs >= 16 >= channels)
    return bool(inputs >= 48 and channels <= 8)


@memoized
def segment_length(geometry: Geometry, source_type: DType, channels: Size, tier: Tier) -> Size:
    return patches_type(geometry, source_type, channels, tier).segment_length(geometry)


def patches_type(
    geometry: Geometry, source_type: DType, channels: Size, tier: Tier
) -> type[Patches]:
    """Choose how the left operand is read. `channels` counts the output channels."""
    if geometry.is_dense:
        return Patches
    if source_type == tier.floats.activation == FLOAT32 and _suits_masks(geometry, channels):
        return MaskedPatches
    length = Patches.segment_length(geometry)
    segments = geometry.taps // geometry.taps_in_segment
    dot = tier.fastest_dot(source_type)
    # These limits are estimates. A segment of 32 bytes is copied by one or two loads and stores.
    is_short = length * dot.activation.itemsize <= 32 and 1 < segments <= 16
    # The inner loop is wasteful on a segment that ends in a partial iteration, or has few k-groups.
    is_wasteful = length % (dot.kr * dot.loop.unroll) or length <= 4 * dot.kr
    # The copy costs about as much as multiplying the padding for one vector of output channels, or
    # for two with sdot, which is cheap. Floats that are broadcast from memory have no padding.
    vectors = 4 if dot is FMA else 2 if dot is SDOT else 1
    if is_short and is_wasteful and geometry.groups == 1 and channels > vectors * tier.lanes:
        return CopiedPatches
    return WindowPatches
