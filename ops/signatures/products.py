"""The kernels of matrix products and convolutions. Pitches and sizes count elements."""

from __future__ import annotations

from typing import NamedTuple

from ..core.linkage import (
    ABSENT,
    Address,
    Call,
    Integer,
    MaybeAddress,
    MaybeInteger,
    MaybeNumber,
    MaybeReal,
)
from ..core.tiers import Dot
from ..numerics.scaling import Rounding


class StoringCall(Call):
    """How accumulators start, and how they become outputs."""

    rounding: Rounding
    target: Address  # bytes are uint8, unless they are int8s that need no clamp
    bias: Address  # if it is int64, so are the sums
    planes: MaybeAddress = ABSENT  # as `scaling.pack_planes` lays them out
    scales: MaybeAddress = ABSENT  # of each channel's weights
    ranges: MaybeAddress = ABSENT  # of an input that was quantized as the model ran
    range_pitch: MaybeInteger = ABSENT  # from row to row, unless all have the same
    sums: MaybeAddress = ABSENT  # of each channel's weights, negated, if there is a zero point
    factor: MaybeReal = ABSENT
    zero_point: MaybeInteger = ABSENT
    low: MaybeNumber = ABSENT
    high: MaybeNumber = ABSENT
    addend: MaybeAddress = ABSENT  # laid out as the target
    sum_low: MaybeReal = ABSENT
    sum_high: MaybeReal = ABSENT


OUTLIER_HEADER = 16  # bytes, which start with two int32s: a segment, and a place in it


class GemmTile(NamedTuple):
    height: int
    width: int
    ragged: bool = False  # whether a call may have fewer rows than the tile
    rest: int = 0  # the height of a last tile, for when no more rows than that are left


class GemmCall(StoringCall, builder="gemm.gemm"):
    """A row is `segments` runs of `turns` unrolled turns and `tail` plies each. Weights in blocks
    take a turn for each, and their `scales` are those of `panels.pack_block_scales`."""

    dot: Dot
    shape: GemmTile
    block: int  # plies in a block, or 0
    loops: bool  # whether there are any turns
    tail: int | None  # None if the depth is variable, and `tail_plies` gives it
    source: Address
    source_pitch: MaybeInteger = ABSENT  # or the next; with both, it divides those offsets
    row_offsets: MaybeAddress = ABSENT
    segment_offsets: MaybeAddress = ABSENT  # with those, unless there is one segment, at zero
    segments: MaybeInteger = ABSENT
    top_rows: MaybeInteger = ABSENT  # these many may leave out their first `edge_segments`
    bottom_row: MaybeInteger = ABSENT  # and those from this one on, their last
    edge_segments: MaybeInteger = ABSENT
    edge_pitch: MaybeInteger = ABSENT  # from the bias to the top's, and from that to the bottom's
    rows: Integer
    turns: Integer
    tail_plies: MaybeInteger = ABSENT
    burst: MaybeInteger = ABSENT  # turns after which the totals are emptied into int64 sums
    weights: Address
    panels: Integer
    panel_size: Integer
    target_pitch: Integer
    row_terms: MaybeAddress = ABSENT  # a vector for each row, taken off its accumulators
    outliers: MaybeAddress = ABSENT  # more plies of weights, each after a header
    outlier_starts: MaybeAddress = ABSENT  # for each panel and the next, in bytes
    prefetch_share: MaybeInteger = ABSENT  # bytes of the next panel, for each row
    prefetch_step: MaybeInteger = ABSENT  # and for each turn


class DepthwiseTile(NamedTuple):
    pixels: int
    width: int  # in channels
    passes: int
    taps: int  # in a filter row
    stride: int


class DepthwiseCall(StoringCall):
    dot: Dot
    source: Address  # the first column that is inside the image
    source_pitch: Integer
    column_pitch: Integer
    blank_row: Address
    top: Integer  # the input row under the first output row; negative in the padding
    bottom: Integer
    left: Integer  # columns of padding
    inside: Integer  # columns after those
    weights: Address
    target_pitch: Integer
    pixel_pitch: Integer
    rows: Integer
    row_step: Integer
    outputs: Integer  # in a row
    channels: Integer
    first_block: Integer
    stop_block: Integer


class DirectDepthwiseCall(DepthwiseCall, builder="depthwise.direct"):
    shape: DepthwiseTile
    margins: tuple[int, int]  # a tile's first and last columns that may be padding


class ConvertingDepthwiseCall(DepthwiseCall):
    offset: Integer  # taken off each input
    layers: MaybeAddress = ABSENT  # how many each block has
    layer_size: MaybeInteger = ABSENT


class InterleavedDepthwiseCall(ConvertingDepthwiseCall, builder="depthwise.interleaved"):
    shape: DepthwiseTile
    advance: int
    ring: Address
    span: Integer  # columns in a row of the ring


SLIDING_CHANNELS = 8  # in a block


class SlidingWindow(NamedTuple):
    rows: int  # of outputs, at a time
    height: int  # of the filter
    width: int
    row_step: int
    stride: int


class SlidingDepthwiseCall(ConvertingDepthwiseCall, builder="sliding.slide"):
    """Padding on the left must all lie under the first output."""

    window: SlidingWindow


STAGING_LANES = 32  # bytes of input that the staging kernel moves at a time


class StageCall(Call, builder="staging.stage"):
    source: Address
    target: Address
    offset: Integer  # taken off each element
    fill: Integer
    rows: Integer
    length: Integer
    source_pitch: Integer
    before: Integer
    between: Integer
    after: Integer


class CopyPatchesCall(Call, builder="staging.copy_patches"):
    segments: int
    length: int
    source: Address
    row_offsets: Address
    segment_offsets: Address
    target: Address
    target_pitch: Integer
    rows: Integer


class WidenCall(Call, builder="staging.widen"):
    """Unpacks a panel of narrow weights into the Dot's type."""

    ply_size: int
    source: Address
    target: Address
    plies: Integer


class RepackCall(Call, builder="staging.repack"):
    source: Address
    target: Address
    positions: Address
    slabs: Integer
    count: Integer
    source_pitch: Integer
    target_pitch: Integer
    zero_point: Integer


class PackPanelsCall(Call, builder="packing.pack_panels"):
    """Panels are numbered through all the matrices."""

    dot: Dot
    vectors: int  # across a panel
    transposes: bool  # whether the source is contiguous along the depth, and not the columns
    source: Address
    target: Address
    first_panel: Integer
    stop_panel: Integer
    panels: Integer  # in a matrix
    matrix_pitch: Integer
    depth: Integer
    pitch: Integer
    columns: Integer  # from `source` to the end of the matrix
    zero_point: Integer
    bias: MaybeAddress = ABSENT  # gets each column's sum, times the next, negated
    left_zero: MaybeInteger = ABSENT
    bias_pitch: MaybeInteger = ABSENT  # from matrix to matrix
