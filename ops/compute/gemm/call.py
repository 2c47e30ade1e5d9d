"""The kernels of matrix products and convolutions. Pitches and sizes count elements."""

from __future__ import annotations

from typing import NamedTuple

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

OUTLIER_HEADER = 16  # bytes, which start with two int32s: a segment, and a place in it


class GemmTile(NamedTuple):
    height: int
    width: int
    ragged: bool = False  # whether a call may have fewer rows than the tile
    rest: int = 0  # the height of a last tile, for when no more rows than that are left


class LeftArgs(Arguments):
    """Where the rows of the left operand lie: at a stride, or at offsets that a table gives."""

    source: Address
    source_stride: MaybeInteger = ABSENT  # If there are offsets too, it divides each of them.
    row_offsets: MaybeAddress = ABSENT
    # Rows that have offsets have these two as well, unless each is one segment at offset zero.
    segment_offsets: MaybeAddress = ABSENT
    segments: MaybeInteger = ABSENT


class EdgeArgs(Arguments):
    """The rows at an image's top and bottom, which can skip the segments that lie over padding."""

    top_rows: Integer  # This many rows may skip their first segments.
    bottom_row: Integer  # The rows from this one on may skip their last segments.
    skipped_segments: Integer
    bias_stride: Integer  # It leads from the bias to the top's, and from that to the bottom's.


class DepthArgs(Arguments):
    """The loop along one segment: some unrolled iterations, and then a tail of single k-groups.

    Weights whose scale changes along the depth take an iteration for each block, and their scales
    are those of `panels.pack_block_scales`.
    """

    block: int  # A block has this many k-groups. It is 0 if there are no blocks.
    loops: bool  # It is false if there are no iterations.
    tail: int | None  # It is None if the depth is variable, and then `tail_k_groups` gives it.
    iterations: Integer
    tail_k_groups: MaybeInteger = ABSENT
    # After this many iterations the accumulators are added into int64 sums.
    flush_interval: MaybeInteger = ABSENT


class RightArgs(Arguments):
    """The right operand: neighbouring panels of packed weights."""

    weights: Address
    panels: Integer
    panel_size: Integer


class OutlierArgs(Arguments):
    """What remains of the weights that do not fit a byte, from `outliers.pack_outliers`."""

    records: Address  # Each is a header, and then k-groups of weights.
    starts: Address  # These are the byte offsets of each panel's records, and of the next's.


class PrefetchArgs(Arguments):
    """How the prefetches of the next panel are spread over the work on this one."""

    bytes_per_row: Integer
    bytes_per_iteration: Integer


class GemmCall(EpilogueCall, builder="kernel.gemm"):
    dot: Dot
    shape: GemmTile
    left: LeftArgs
    edges: EdgeArgs | None = None
    rows: Integer
    depth: DepthArgs
    right: RightArgs
    target_stride: Integer
    row_terms: MaybeAddress = ABSENT  # Each row has a vector, which is taken off its accumulators.
    outliers: OutlierArgs | None = None
    prefetch: PrefetchArgs | None = None


class CopyPatchesCall(Call, builder="packing_kernel.copy_patches"):
    segments: int
    length: int
    source: Address
    row_offsets: Address
    segment_offsets: Address
    target: Address
    target_stride: Integer
    rows: Integer


class WidenCall(Call, builder="packing_kernel.widen"):
    """Unpacks a panel of narrow weights into the Dot's type."""

    k_group_size: int
    source: Address
    target: Address
    k_groups: Integer


class PackPanelsCall(Call, builder="packing_kernel.pack_panels"):
    """Panels are numbered through all the matrices."""

    dot: Dot
    vectors: int  # across a panel
    transposes: bool  # whether the source is contiguous along the depth, and not the columns
    source: Address
    target: Address
    first_panel: Integer
    stop_panel: Integer
    panels: Integer  # in a matrix
    matrix_stride: Integer
    depth: Integer
    row_stride: Integer
    columns: Integer  # from `source` to the end of the matrix
    zero_point: Integer
    bias: MaybeAddress = ABSENT  # gets each column's sum, times the next, negated
    left_zero: MaybeInteger = ABSENT
    bias_stride: MaybeInteger = ABSENT  # from matrix to matrix
