"""The signatures of the resizing kernels."""

from __future__ import annotations

from ...core.elements import INT16, INT32, INT64
from ..call import ABSENT, Address, Call, Integer, MaybeAddress

FIXED_POINT_BITS = 10  # of a resize's positions
# The fractional bits of a blend, by the type that holds it.
BLEND_BITS = {INT16: 8, INT32: 2 * FIXED_POINT_BITS, INT64: 2 * FIXED_POINT_BITS}


class CoordinatesCall(Call, builder="kernel.coordinates"):
    """Where the outputs of a resize lie among the inputs of one axis."""

    half_pixel_centers: bool
    rounds: bool  # to the nearest input rather than down, if there are no weights
    indices: Address  # a pair for each output, or just one if there are no weights
    weights: MaybeAddress = ABSENT
    inputs: Integer
    outputs: Integer
    corners: Integer  # 1 if the first and last of each coincide
    stride: Integer


class ResizeCall(Call):
    """Pitches count elements."""

    block: int
    lanes: int
    source: Address
    target: Address
    staged: Address
    rows: Address
    row_weights: Address
    columns: Address
    column_weights: Address
    first_row: Integer
    stop_row: Integer
    source_stride: Integer
    row_stride: Integer
    width: Integer
    channels: Integer


class SeparableResizeCall(ResizeCall, builder="kernel.separable"):
    pass


class ReferenceOrderResizeCall(ResizeCall, builder="kernel.reference_order"):
    pass
