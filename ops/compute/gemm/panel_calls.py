"""The arguments of a GEMM call that follow from its panels: loop counts, widening, prefetches."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ...core.algebra import Size, larger
from ...core.buffers import ALIGNMENT
from ...core.elements import INT8, INT16, INT32, UINT8, limits
from ...core.sizes import Span, ceil_div, fixed_or, provably, round_up, varies
from ...core.tensor import SCRATCH, Ref
from ...numerics.nibbles import NIBBLES
from ...target.cores import Lookahead
from ...target.tiers import Target
from ..emitter import Emitter
from .blocking import Blocking
from .call import DepthArgs, GemmTile, LookaheadArgs, PrefetchArgs, UnpackedArgs, WidenCall
from .layout import PanelLayout, Panels
from .tiling import LONG_STREAM_BYTES

# Up to this depth, sums over int4 weights fit 32 bits even when they are 16 times too large: each
# product is below 2**8 * 2**7.
_MAX_DEPTH_TIMES_16 = 1 << 16
# A whole tile's rows are prefetched only if they take at most an eighth of a level 1 cache.
_LARGEST_PREFETCHED_TILE = 4096
_MIN_PART_ITERATIONS = 8  # A prefetcher needs some lines to find a stream. This is an estimate.


def _flush_interval(layout: PanelLayout) -> int | None:
    """Return how many iterations, and a tail, int32 accumulators can take from int16 inputs.

    Return None if they cannot overflow in the whole depth.
    """
    dot = layout.dot
    # The largest product is of an int16's unsigned low byte, or else of a whole int16 and an int8.
    largest = (
        255 * -limits(dot.weight)[0]
        if dot.packing.in_halves
        else limits(INT16)[0] * limits(INT8)[0]
    )
    k_groups: int = limits(INT32)[1] // (largest * dot.kr)
    if not varies(layout.k_groups) and layout.segments * layout.k_groups <= k_groups:
        return None
    return k_groups // dot.loop.unroll - 1  # One iteration's worth is left for the tail.


def _depth_parts(panels: Panels, blocking: Blocking, target: Target) -> int:
    """Return how many parts of each panel a matrix-vector product reads side by side.

    It waits for its weights, and a core's prefetcher keeps only a few lines in flight for each
    sequential stream.
    """
    layout, dot = panels.layout, panels.layout.dot
    parts = target.costs.gemm.matrix_vector_parts
    is_plain = not (panels.unpacked or panels.channel_layout.block_scales or dot.packing.is_amx)
    is_one_row = all(tile.height == 1 for tile in blocking.tiles)
    is_long = fixed_or(layout.k_groups, 0) >= _MIN_PART_ITERATIONS * parts * dot.loop.unroll
    is_large = fixed_or(layout.matrix_bytes, 0) > target.memory.level1_bytes
    return parts if is_plain and is_one_row and is_long and is_large else 1


def next_panel_prefetch(
    shape: GemmTile, rows: Size, weights: Ref, panel_size: Size, iterations: Size
) -> PrefetchArgs:
    """Spread each next panel's bytes over the rows of this one, and the iterations of each tile."""
    panel_bytes = panel_size * weights.dtype.itemsize
    share = ceil_div(panel_bytes, rows)
    return PrefetchArgs(
        prefetched=weights.advance(panel_size)._replace(dtype=UINT8),
        bytes_per_panel=panel_bytes,
        bytes_per_row=share,
        bytes_per_iteration=ceil_div(share * shape.height, iterations),
    )


class Stream(NamedTuple):
    """Data that a GEMM prefetches for later use, in step with its progress down its rows."""

    start: Ref
    nbytes: int
    is_planar: bool = False  # If set, `PREFETCHED_PLANES` planes have `nbytes` each.


class ReadyPanels(NamedTuple):
    """Neighbouring panels of one run, in a form that one call of the kernel can take."""

    panels: Span  # These count from the start of the run.
    weights: Ref
    panel_size: Size
    prefetch: PrefetchArgs | None = None


class PanelCalls:
    """Prepares a GEMM's panels for the calls of its kernel.

    It adds scratch memory after the blocking's, at `spare_offset`. That holds a widened panel, or
    the results of a last, partial panel, whose elements have `itemsize` bytes.
    """

    def __init__(
        self,
        panels: Panels,
        blocking: Blocking,
        target: Target,
        itemsize: int,
        has_int64_sums: bool = False,
    ) -> None:
        self.layout = layout = panels.layout
        self.channel_layout = panels.channel_layout
        self.lanes = target.tier.lanes
        self.distances = target.costs.lookahead
        self.patches = blocking.patches
        self.prefetches = blocking.prefetches and not layout.dot.loop.stationary_k_groups
        self.depth_stride = panels.depth_stride
        # This is set only for an inner product.
        self.unpacked = panels.unpacked if layout.dot.loop.along_depth else None
        self.parts = _depth_parts(panels, blocking, target)
        if self.parts > 1:  # Such a loop relies on the core's own prefetcher.
            self.distances, self.prefetches = Lookahead(), False
        self.prefetches &= not panels.unpacked
        # The core's prefetcher follows long segments, and a window's inputs are mostly cached.
        if self.unpacked and (self._segment_bytes >= LONG_STREAM_BYTES or self.patches.tables):
            self.distances = Lookahead()
        self.spare_offset = round_up(blocking.scratch, ALIGNMENT)
        self.scratch = blocking.scratch
        self.flush_interval = (
            _flush_interval(layout)
            if has_int64_sums and panels.channel_layout.max_int16_sum >= 2**31
            else None
        )
        if layout.is_compressed:
            k_group_size = max(self._k_group_size(run.width) for run in layout.runs)
            panel_size = layout.segments * layout.k_groups * k_group_size
            self.scratch = self.spare_offset + panel_size * layout.dot.weight.itemsize
        elif varies(layout.channels):
            self.scratch = (
                self.spare_offset + blocking.patches.max_rows * layout.runs[0].width * itemsize
            )

    def _k_group_size(self, width: int) -> int:
        return round_up(width, self.lanes) * self.layout.dot.kr

    def depth_args(self) -> DepthArgs:
        """Return the loop along a segment. `DepthArgs` says what each field means."""
        loop = self.layout.dot.loop
        k_groups = self.layout.k_groups
        if self.unpacked:  # The kernel takes a last, partial k-group by itself.
            k_groups = self._segment_length // self.layout.dot.kr
        scales = self.channel_layout.block_scales
        # These four values stand for a variable depth, and the other cases replace them.
        iterations = k_groups // loop.unroll
        block = 0
        loops = True
        tail: int | None = None
        if scales:
            iterations = scales.size // len(self.channel_layout.channels)
            block, tail = int(k_groups // iterations), 0
        elif loop.stationary_k_groups:
            loops, tail = False, loop.stationary_k_groups
        elif isinstance(k_groups, int):
            loops, tail = k_groups >= loop.unroll, k_groups % loop.unroll
        return DepthArgs(
            block=block,
            loops=loops,
            tail=tail,
            parts=self.parts,
            iterations=iterations,
            tail_k_groups=k_groups % loop.unroll if tail is None else None,
            flush_interval=self.flush_interval,
        )

    @property
    def _segment_length(self) -> int:
        assert self.unpacked
        return int(self.unpacked.shape[-1]) // self.layout.segments

    @property
    def _segment_bytes(self) -> int:
        return self._segment_length * self.layout.dtype.itemsize

    def unpacked_args(self, left_zero: int, right_zero: int, columns: Size) -> UnpackedArgs | None:
        """Return an inner-product kernel's arguments. `columns` channels are left from here."""
        if not self.unpacked:
            return None
        dot = self.layout.dot
        cancels_left, cancels_right = dot.packing.cancels_zero_points
        return UnpackedArgs(
            column_stride=self.unpacked.row_stride,
            segment_length=self._segment_length,
            repeated_lanes=-self._segment_length % dot.kr or None,
            columns=columns if varies(self.layout.channels) else None,
            left_zero=left_zero if cancels_left else None,
            right_zero=right_zero if cancels_right else None,
        )

    def ready_panels(
        self,
        emitter: Emitter,
        shape: GemmTile,
        rows: Size,
        part: Span,
        weights: Ref,
        panel_size: Size,
    ) -> Iterator[ReadyPanels]:
        """Yield the panels, as many at a time as one call can take.

        A single tile widens compressed weights in its registers. Several tiles would each repeat
        that work, so for them each panel is first widened into scratch memory.
        """
        layout = self.layout
        is_one_tile = shape.height == 1 or provably(rows <= shape.height)
        may_overflow = layout.dtype == NIBBLES and self.channel_layout.depth > _MAX_DEPTH_TIMES_16
        widens_in_registers = is_one_tile and not may_overflow
        if not layout.is_compressed or widens_in_registers:
            prefetch = self._prefetch(shape, rows, weights, panel_size)
            yield ReadyPanels(part, weights, panel_size, prefetch)
            return
        wide = SCRATCH.at(self.spare_offset, layout.dot.weight)
        for panel in emitter.repeat(part.length):
            call = WidenCall(
                k_group_size=self._k_group_size(shape.width),
                source=weights.advance(panel * panel_size),
                target=wide,
                k_groups=layout.k_groups * layout.segments,
            )
            emitter.call(call)
            yield ReadyPanels(Span(part.start + panel, 1), wide, panel_size=0)

    def lookahead(self, shape: GemmTile, pixel_stride: int) -> LookaheadArgs | None:
        """Return how far ahead the inner loop prefetches, if the core needs that."""
        if not any(self.distances):
            return None
        # In a small tile each row prefetches for a later tile, and in a large one for itself.
        tile_bytes = fixed_or(shape.height * self.patches.row_stride_bytes(pixel_stride), 0)
        is_small = 0 < tile_bytes <= _LARGEST_PREFETCHED_TILE
        rows = round_up(self.distances.rows, tile_bytes) if is_small else self.distances.rows // 2
        # Each unpacked column prefetches for a later panel.
        panel_bytes = shape.width * self._segment_bytes if self.unpacked else 1
        weights: Size = round_up(self.distances.weights, panel_bytes)
        if self.depth_stride is not None:  # The same columns are prefetched in a later row.
            weights = ceil_div(weights, shape.width * self.layout.dtype.itemsize)
            weights *= self.depth_stride * self.layout.dtype.itemsize
        return LookaheadArgs(rows_ahead=rows, weights_ahead=weights)

    @property
    def iterations(self) -> Size:
        """The iterations of one tile, over all its segments."""
        layout = self.layout
        if layout.dot.loop.stationary_k_groups:
            return 1
        return larger(layout.k_groups // layout.dot.loop.unroll * layout.segments, 1)

    def stream_prefetch(
        self, stream: Stream, shape: GemmTile, rows: Span, all_rows: int, panel: Size
    ) -> PrefetchArgs:
        """Return the share of a stream for some rows, from this panel of the matrix on."""
        per_row = ceil_div(stream.nbytes, all_rows * int(self.layout.panel_count))
        per_panel = rows.length * per_row
        start = rows.start * stream.nbytes // all_rows + panel * per_panel
        return PrefetchArgs(
            prefetched=stream.start.advance(start),
            bytes_per_panel=per_panel,
            bytes_per_row=per_row,
            bytes_per_iteration=ceil_div(per_row * shape.height, int(self.iterations)),
            plane_bytes=stream.nbytes if stream.is_planar else None,
        )

    def _prefetch(
        self, shape: GemmTile, rows: Size, weights: Ref, panel_size: Size
    ) -> PrefetchArgs | None:
        # A single row has no work to hide a fetch behind, and AMX's kernel has no prefetches.
        if not self.prefetches or shape.height == 1 or self.layout.dot.packing.is_amx:
            return None
        return next_panel_prefetch(shape, rows, weights, panel_size, self.iterations)
