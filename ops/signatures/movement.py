"""The kernels that move elements, or make indices. Pitches and steps count bytes."""

from __future__ import annotations

from ..core.elements import INT16, INT32, INT64
from ..core.linkage import ABSENT, Address, Call, Integer, MaybeAddress, MaybeInteger, Number

MOST_INTERLEAVED = 8
REGISTER_BYTES = 16  # wider x86 shuffles would have to cross halves
FIXED_POINT_BITS = 10  # of a resize's positions
# The fractional bits of a blend, by the type that holds it.
BLEND_BITS = {INT16: 8, INT32: 2 * FIXED_POINT_BITS, INT64: 2 * FIXED_POINT_BITS}


class MoveCall(Call, builder="staging.move"):
    source: Address
    target: Address
    count: Integer


class PlanesCall(Call):
    """Rows are numbered through all the planes."""

    source: Address
    target: Address
    outer: Address  # for each loop over planes, innermost first: its size and both strides
    outer_count: Integer
    first_row: Integer
    stop_row: Integer
    tile_height: Integer  # lines in a row
    height: Integer
    source_pitch: Integer
    target_pitch: Integer
    width: Integer
    source_step: Integer
    target_step: Integer
    # Indices that move the target along, once they are clamped.
    starts: MaybeAddress = ABSENT
    free_axes: MaybeAddress = ABSENT  # for each: its place in `starts`, the greatest, its stride
    free_count: MaybeInteger = ABSENT


class CopyRunsCall(PlanesCall, builder="copying.copy_runs"):
    piece: int
    pieces: int
    run: Integer
    mask: Integer


class TransposeCall(PlanesCall, builder="copying.transpose"):
    unit: int
    down: int
    across: int


class ReverseCall(PlanesCall, builder="copying.reverse"):
    unit: int


class InterleaveCall(Call, builder="copying.interleave_sources"):
    source0: Address
    source1: Address
    source2: MaybeAddress = ABSENT
    source3: MaybeAddress = ABSENT
    source4: MaybeAddress = ABSENT
    source5: MaybeAddress = ABSENT
    source6: MaybeAddress = ABSENT
    source7: MaybeAddress = ABSENT
    target: Address
    rows: Integer


class GatherCall(Call, builder="copying.gather"):
    depth: int
    piece: int
    pieces: int
    source: Address
    indices: Address
    target: Address
    sizes: Address
    first_row: Integer
    stop_row: Integer
    count: Integer  # of runs picked from each slab
    slab_bytes: Integer
    slabs_in_batch: Integer
    run: Integer


class ScatterCall(Call, builder="scattering.scatter"):
    """Its counts are of elements."""

    depth: int
    is_logical: bool
    updates: Address
    indices: Address
    target: Address
    sizes: Address
    count: Integer  # of runs
    pitch: Integer
    width: Integer


class ProgressionCall(Call, builder="indices.progression"):
    target: Address
    count: Integer
    first: Number
    step: Number


class SamplesCall(Call, builder="indices.samples"):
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
    source_pitch: Integer
    pitch: Integer
    width: Integer
    channels: Integer


class SeparableResizeCall(ResizeCall, builder="resize.separable"):
    pass


class InOrderResizeCall(ResizeCall, builder="resize.in_order"):
    pass
