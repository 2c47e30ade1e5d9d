"""The kernels of matrix products and convolutions. Pitches and sizes count elements."""

from __future__ import annotations

from typing import NamedTuple

from ...target.dots import Dot
from ..call import (
    ABSENT,
    Address,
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


class GemmCall(EpilogueCall, builder="kernel.gemm"):
    """A row is `segments` runs of `iterations` and `tail` k-groups each. Weights in blocks
    take a turn for each, and their `scales` are those of `panels.pack_block_scales`."""

    dot: Dot
    shape: GemmTile
    block: int  # plies in a block, or 0
    loops: bool  # whether there are any turns
    tail: int | None  # None if the depth is variable, and `tail_k_groups` gives it
    source: Address
    source_stride: MaybeInteger = ABSENT  # or the next; with both, it divides those offsets
    row_offsets: MaybeAddress = ABSENT
    segment_offsets: MaybeAddress = ABSENT  # with those, unless there is one segment, at zero
    segments: MaybeInteger = ABSENT
    top_rows: MaybeInteger = ABSENT  # these many may leave out their first `edge_segments`
    bottom_row: MaybeInteger = ABSENT  # and those from this one on, their last
    edge_segments: MaybeInteger = ABSENT
    edge_stride: MaybeInteger = ABSENT  # from the bias to the top's, and from that to the bottom's
    rows: Integer
    iterations: Integer
    tail_k_groups: MaybeInteger = ABSENT
    burst: MaybeInteger = ABSENT  # turns after which the totals are emptied into int64 sums
    weights: Address
    panels: Integer
    panel_size: Integer
    target_stride: Integer
    row_terms: MaybeAddress = ABSENT  # a vector for each row, taken off its accumulators
    outliers: MaybeAddress = ABSENT  # more plies of weights, each after a header
    outlier_starts: MaybeAddress = ABSENT  # for each panel and the next, in bytes
    prefetch_share: MaybeInteger = ABSENT  # bytes of the next panel, for each row
    prefetch_step: MaybeInteger = ABSENT  # and for each turn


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
