"""The signatures of the GEMM's kernels. Strides and sizes count elements, unless stated."""

from __future__ import annotations

from typing import NamedTuple

from ...core.sizes import ceil_div
from ...target.dots import Dot
from ..call import (
    ABSENT,
    Address,
    Arguments,
    Call,
    Integer,
    MaybeAddress,
    MaybeInteger,
)
from ..weighted.call import EpilogueCall

# An outlier's record has a header of this many bytes. It starts with two int32s: the segment, and
# the position within that segment.
OUTLIER_HEADER = 16
PREFETCHED_PLANES = 3  # These are the colours of a planar image.


class GemmTile(NamedTuple):
    """The shape of a register tile: `height` rows (mr) by `width` output channels (nr)."""

    height: int
    width: int
    ragged: bool = False  # If set, a call may have fewer rows than the tile.
    # A last tile has this smaller height, if no more rows than that are left. 0 means no such tile.
    rest: int = 0


def columns_at_once(dot: Dot, width: int) -> int:
    """Return how many of a panel's channels an inner-product tile sums together."""
    return ceil_div(width, ceil_div(width, dot.registers.weights))


class LeftArgs(Arguments):
    """Where the left operand's rows lie: at a stride, or at offsets in an indirection table."""

    source: Address
    source_stride: MaybeInteger = ABSENT  # If there are offsets too, it divides each of them.
    row_offsets: MaybeAddress = ABSENT
    # These two come with `row_offsets`, unless each row is a single segment at offset zero.
    segment_offsets: MaybeAddress = ABSENT
    segments: MaybeInteger = ABSENT
    # If given, bit n of a row's mask says that its segment n is padding, to be read from `zeros`.
    padding_masks: MaybeAddress = ABSENT
    zeros: MaybeAddress = ABSENT


class EdgeArgs(Arguments):
    """The rows at an image's top and bottom, which can skip the segments that lie over padding."""

    top_rows: Integer  # This many rows may skip their first segments.
    bottom_row: Integer  # The rows from this one on may skip their last segments.
    skipped_segments: Integer
    # The top's bias lies this far after the usual one, and the bottom's twice as far.
    bias_stride: Integer


class DepthArgs(Arguments):
    """The loop along one segment: some unrolled iterations, and then a tail of single k-groups.

    If the weights are quantized in blocks along the depth, `iterations` counts those blocks, and
    `panels.pack_block_scales` lays out their scales.
    """

    block: int  # A quantization block has this many k-groups. It is 0 if there are none.
    loops: bool  # It is false if there are no iterations.
    tail: int | None  # It is None if the depth is variable, and then `tail_k_groups` gives it.
    parts: int  # The loop reads this many distant parts of the segment side by side.
    iterations: Integer
    tail_k_groups: MaybeInteger = ABSENT
    # After this many iterations the accumulators are flushed into int64 sums.
    flush_interval: MaybeInteger = ABSENT


class UnpackedArgs(Arguments):
    """What an inner-product kernel needs to read both operands as they lie."""

    column_stride: Integer  # This leads from one output channel's weights to the next one's.
    segment_length: Integer
    # If a segment is not whole vectors, its last one repeats this many elements.
    repeated_lanes: MaybeInteger = ABSENT
    columns: MaybeInteger = ABSENT  # If given, only this many channels may be read.
    left_zero: MaybeInteger = ABSENT  # These zero points are given if the kernel must cancel them.
    right_zero: MaybeInteger = ABSENT


class RightArgs(Arguments):
    """The right operand: neighbouring panels of weights."""

    weights: Address
    panels: Integer
    panel_size: Integer
    unpacked: UnpackedArgs | None = None
    # If given, each panel is some columns of a row-major matrix, whose rows lie this far apart.
    row_stride: MaybeInteger = ABSENT


class OutlierArgs(Arguments):
    """The corrections for weights that were clipped to a byte, from `outliers.pack_outliers`."""

    records: Address  # Each is a header, and then k-groups of weights.
    # Panel i's records lie between the byte offsets `starts[i]` and `starts[i + 1]`.
    starts: Address


class PrefetchArgs(Arguments):
    """Data that are needed later, and how their prefetches are spread over a call's work."""

    prefetched: Address
    bytes_per_panel: Integer
    bytes_per_row: Integer
    bytes_per_iteration: Integer
    # If given, `PREFETCHED_PLANES` planes that lie so many bytes apart are prefetched side by side.
    plane_bytes: MaybeInteger = ABSENT


class LookaheadArgs(Arguments):
    """How many bytes ahead of its loads an inner loop prefetches into the level 1 cache."""

    rows_ahead: Integer
    weights_ahead: Integer


class GemmCall(EpilogueCall, builder="kernel.gemm"):
    """Multiplies some rows by some panels of one width, and stores the finished outputs."""

    dot: Dot
    shape: GemmTile
    left: LeftArgs
    edges: EdgeArgs | None = None
    rows: Integer
    depth: DepthArgs
    right: RightArgs
    target_stride: Integer
    # Each row has a vector here, of its sum times the weight offset, which is subtracted from its
    # accumulators. `Gemm._sum_rows` computes them.
    row_terms: MaybeAddress = ABSENT
    outliers: OutlierArgs | None = None
    prefetch: PrefetchArgs | None = None
    lookahead: LookaheadArgs | None = None


class CopyPatchesCall(Call, builder="packing_kernel.copy_patches"):
    """Explicit im2col: copies each row's `segments`, of `length` elements each, side by side."""

    segments: int
    length: int
    source: Address
    row_offsets: Address
    segment_offsets: Address
    target: Address
    target_stride: Integer
    rows: Integer


class WidenCall(Call, builder="packing_kernel.widen"):
    """Unpacks a panel of compressed weights, int8 or int4, into the Dot's type."""

    k_group_size: int
    source: Address
    target: Address
    k_groups: Integer


class PackPanelsCall(Call, builder="packing_kernel.pack_panels"):
    """Packs a right operand at run time. The panels are numbered through all the matrices."""

    dot: Dot
    columns_per_panel: int
    # If the source is contiguous along the depth, this many columns by as many k-groups are
    # transposed at a time. It is 0 if the source is contiguous along the columns.
    square: int
    # If set, the last square along the depth may be partial. With no squares, the last panel may.
    is_ragged: bool
    source: Address
    target: Address
    first_panel: Integer
    stop_panel: Integer
    panels: Integer  # Each matrix has this many.
    matrix_stride: Integer
    depth: Integer
    row_stride: Integer
    columns: Integer  # The matrix has this many columns from `source` on.
    zero_point: Integer
    # If given, `bias` receives `-left_zero * sum(column - zero_point)` for each column, where
    # `left_zero` is the left operand's zero point.
    bias: MaybeAddress = ABSENT
    own_bias: MaybeAddress = ABSENT  # If given, this is added to the bias of every matrix.
    left_zero: MaybeInteger = ABSENT
    bias_stride: MaybeInteger = ABSENT  # This leads from one matrix's bias to the next's.
