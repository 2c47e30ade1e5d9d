"""The loops of one GEMM tile along the depth.

The outer loop takes the segments, whose addresses come from the indirection tables. A plain matrix
has one segment, and no such loop. The inner loop takes `unroll` k-groups in each iteration, and a
tail takes those left over. The accumulators stay in vector registers throughout, and each row's
address and the weights' address in general registers.

Two variants wrap the iterations in one more loop. One flushes the accumulators into wider sums at
an interval. The other applies a scale after each quantization block of the weights.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ...core.buffers import ALIGNMENT
from ...core.elements import FLOAT32, INT32, INT64, UINT8
from ...core.sizes import ceil_div
from ...numerics.nibbles import NIBBLES
from ...simd.loops import quotient, repeat_if_any
from ...simd.nibbles import NibbleKGroups
from ...simd.portable import Grid, Isa, Multiplier, Pipelined, Prefetch
from ...simd.vector import (
    Bounded,
    Operand,
    Pointer,
    Value,
    math,
    maximum,
    minimum,
    pinned,
    repeat,
    scalar,
    select,
)
from ...target.dots import Dot
from ..weighted.wide_sums_kernel import WideSums
from .call import OUTLIER_HEADER, PREFETCHED_PLANES, GemmCall, LeftArgs, LookaheadArgs, OutlierArgs

# A quantization block of up to this many iterations is unrolled whole. The limit is an estimate,
# which bounds the size of the code.
_MAX_UNROLLED_ITERATIONS = 4


class LoopSettings(NamedTuple):
    """The compile-time settings of `DepthArgs`, under the same names."""

    block: int
    loops: bool
    tail: int | None
    parts: int


class _StationaryWeights(Pointer):
    """A Pointer to a panel that lies in registers. Its offsets must be known at compile time."""

    def __init__(self, origin: Pointer, loaded: list[Value], start: int = 0) -> None:
        super().__init__(origin.ir, origin.dtype)
        self.loaded = loaded
        self.start = start

    def __add__(self, offset: Operand) -> Pointer:
        assert isinstance(offset, int)
        return _StationaryWeights(self, self.loaded, self.start + offset)

    def load(self, lanes: int = 0) -> Value:
        return self.loaded[self.start // lanes]


class _MatrixColumns(Pointer):
    """A Pointer to a panel that is `width` columns of a row-major matrix.

    Offsets count as in a packed panel, whose k-groups have `k_group_size` weights. They must be
    known at compile time. No load goes past the last column.
    """

    def __init__(self, corner: Pointer, row_stride: Value, width: int, k_group_size: int) -> None:
        super().__init__(corner.ir, corner.dtype)
        self.corner, self.row_stride = corner, row_stride
        self.width, self.k_group_size = width, k_group_size
        self.offset = 0

    def __add__(self, offset: Operand) -> Pointer:
        assert isinstance(offset, int)
        moved = copy.copy(self)
        moved.offset += offset
        return moved

    def load(self, lanes: int = 0) -> Value:
        row, column = divmod(self.offset, self.k_group_size)
        return (Bounded(self.corner + row * self.row_stride, self.width) + column).load(lanes)


def row_starts(left: LeftArgs, row: Value, row_numbers: list[Any]) -> list[Pointer]:
    """Return the address of each row `row + row_numbers[i]`, without any segment's offset."""
    if left.row_offsets:
        return [left.source + left.row_offsets[row + number] for number in row_numbers]
    first = left.source + row * left.source_stride
    return [first + number * left.source_stride for number in row_numbers]


def unless_padding(
    left: LeftArgs, rows: list[Value], segment: Operand, starts: list[Pointer]
) -> list[Pointer]:
    """Return where a segment of these rows starts, or zeros for each that `left` has masked."""
    if not (masks := left.padding_masks):
        return starts
    bit = scalar(1, INT64) << segment
    return [
        select((masks[row].astype(INT64) & bit) > 0, left.zeros, start)
        for row, start in zip(rows, starts)
    ]


def lookahead_addresses(
    args: LookaheadArgs, rows: list[Pointer], weights: list[Pointer], weight_bytes: int
) -> list[Pointer]:
    """Return what an iteration prefetches: a line for each row, and each line of its weights.

    The weights are `weight_bytes` from each of some addresses.
    """
    ahead = [(start.view(UINT8) + args.weights_ahead).opaque() for start in weights]
    lines = [start + at for start in ahead for at in range(0, weight_bytes, ALIGNMENT)]
    return [row.view(UINT8) + args.rows_ahead for row in rows] + lines


class Outliers:
    """Reads one panel's outlier records, as `outliers.pack_outliers` lays them out."""

    def __init__(self, args: OutlierArgs, panel: Value, dot: Dot, width: int) -> None:
        starts = args.starts + panel
        first, stop = (starts[n].astype(INT64) for n in (0, 1))
        self.size = OUTLIER_HEADER + dot.packing.k_group_multiple * width * dot.kr
        self.first = args.records + first
        self.count = quotient(stop - first, self.size)

    def fold(self, add: Callable[[Grid, Value, Value, Pointer], Grid], accumulators: Grid) -> Grid:
        """Emit `accumulators = add(accumulators, segment, k, weights)` for each record."""

        def add_record(_: Value, state: tuple[Grid, Pointer]) -> tuple[Grid, Pointer]:
            accumulators, record = state
            segment, k = (record.view(INT32)[n] for n in (0, 1))
            return add(accumulators, segment, k, record + OUTLIER_HEADER), record + self.size

        return list(repeat_if_any(self.count, add_record, (accumulators, self.first))[0])


class DepthLoop:
    """Emits the loops along the depth, for any tile of one panel.

    The loops carry a `state` of four parts: the accumulators, a pointer into each row, a pointer
    into the weights, and a list of the pointers to prefetch, which has one or none.
    """

    def __init__(
        self,
        isa: Isa,
        multiplier: Multiplier,
        loops: LoopSettings,
        args: GemmCall,
        panel: Value,
        width: int,
    ) -> None:
        self.isa = isa
        self.multiplier = multiplier
        self.dot = dot = multiplier.dot
        self.block, self.loops, self.tail, self.parts = loops
        self.args = args
        self.panel = panel
        self.width = width
        self.vectors = vectors = ceil_div(width, isa.lanes)
        self.k_group_size = vectors * isa.lanes * dot.kr  # A panel's k-group has this many weights.
        self.weights = args.right.weights + panel * args.right.panel_size
        self.in_nibbles = args.right.weights.dtype == NIBBLES
        # An int4 is quickest to read as a byte's high half, which makes the sums 16 times too
        # large. A Dot that adds two products in 16 bits has no room for that.
        self.is_times_16 = self.in_nibbles and dot.is_bytewise and dot.packing.k_group_multiple == 1
        self.flushes = bool(dot.loop.flush_interval) or args.depth.flush_interval is not None
        if args.outliers:
            self.outliers = Outliers(args.outliers, panel, dot, vectors * isa.lanes)
        if dot.loop.stationary_k_groups:
            self.weights = _StationaryWeights(
                self.weights, multiplier.load(self.weights, dot.loop.stationary_k_groups * vectors)
            )

    def multiply(
        self,
        row: Value,
        row_numbers: list[Any],
        edge: Value | None,
        accumulators: Grid,
        sums: WideSums | None,
    ) -> Grid:
        """Add the whole depth's products for the rows `row + row_numbers[i]` to the accumulators.

        The accumulators are in the multiplier's arrangement. `edge` is 1 to skip the first
        segments, and 2 to skip the last.
        """
        args, weights = self.args, self.weights
        # Each tile prefetches its share of some later data, a little in every iteration.
        prefetches: list[Pointer] = []
        if args.prefetch:
            share = self.panel * args.prefetch.bytes_per_panel + row * args.prefetch.bytes_per_row
            prefetches = [args.prefetch.prefetched + share]
            if self.dot.loop.stationary_k_groups:  # Such a tile has no iterations.
                for prefetch in self._later_prefetches(prefetches.pop()):
                    prefetch()
        if not (args.left.row_offsets and args.left.segment_offsets):
            # If LLVM saw how these relate, it would keep one and add the stride in every iteration.
            starts = [start.opaque() for start in row_starts(args.left, row, row_numbers)]
            state = self._with_outliers(starts, accumulators), starts, weights, prefetches
            return self._blocks(state) if self.block else list(self._segment(sums, state)[0])

        rows = [row + number for number in row_numbers]
        offsets = [args.left.row_offsets[each] for each in rows]
        accumulators = self._with_outliers([args.left.source + at for at in offsets], accumulators)
        segments, count = args.left.segment_offsets, args.left.segments
        if args.edges and edge is not None:
            # Both edges have fewer segments, but only the top starts at a later one.
            skipped = (edge & 1) * args.edges.skipped_segments
            k_groups = args.depth.iterations * self.dot.loop.unroll
            k_groups += args.depth.tail_k_groups if self.tail is None else self.tail
            segments = segments + skipped
            weights = weights + skipped * k_groups * self.k_group_size
            count -= (edge > 0).astype(INT64) * args.edges.skipped_segments

        def segment(index: Operand, state: Any) -> Any:
            accumulators, weights, prefetches = state
            source = args.left.source + segments[index]
            starts = unless_padding(args.left, rows, index, [source + at for at in offsets])
            accumulators, _, *rest = self._segment(
                sums, (accumulators, starts, weights, prefetches)
            )
            return accumulators, *rest

        start = accumulators, weights, prefetches
        if self.dot.loop.stationary_k_groups:
            return list(segment(0, start)[0])
        return list(repeat(count, segment, start)[0])

    def _panel(self, weights: Pointer) -> Pointer:
        """Return the weights as the multiplier reads them."""
        if (row_stride := self.args.right.row_stride) is not None:
            return _MatrixColumns(weights, row_stride, self.width, self.k_group_size)
        if not self.in_nibbles:
            return weights
        return NibbleKGroups(
            self.isa, weights, self.k_group_size, self.dot.weight, self.is_times_16
        )

    def _stored_size(self, k_groups: int) -> Any:
        if (row_stride := self.args.right.row_stride) is not None:
            return k_groups * row_stride
        return k_groups * self.k_group_size // (2 if self.in_nibbles else 1)

    def _moved(self, k_groups: int, starts: list[Pointer], weights: Pointer) -> Any:
        """Return the pointers moved past some k-groups."""
        starts = [start + k_groups * self.dot.kr for start in starts]
        if self.args.lookahead:  # Otherwise LLVM keeps a second pointer for each prefetch.
            starts = [start.opaque() for start in starts]
        return starts, weights + self._stored_size(k_groups)

    def _advance(self, k_groups: int, state: Any) -> Any:
        """Multiply the next `k_groups`, and move the pointers past them."""
        accumulators, starts, weights, prefetches = state
        accumulators = self.multiplier.multiply(
            accumulators, starts, self._panel(weights), k_groups
        )
        return accumulators, *self._moved(k_groups, starts, weights), prefetches

    def _later_prefetches(self, pointer: Pointer) -> list[Prefetch]:
        assert self.args.prefetch
        pointers = [pointer]
        if (plane_bytes := self.args.prefetch.plane_bytes) is not None:
            pointers += [pointer + plane * plane_bytes for plane in range(1, PREFETCHED_PLANES)]
        # On Arm the lookahead or the core's own prefetcher takes them on to the level 1 cache.
        level = 2 if self.isa.tier.is_arm else 1
        return [partial(each.prefetch, level) for each in pointers]

    def _prefetched(self, k_groups: int, state: Any) -> tuple[list[Prefetch], list[Pointer]]:
        """Return one iteration's prefetches, and the last part of the next one's state."""
        _, starts, weights, prefetches = state
        emitters = [each for pointer in prefetches for each in self._later_prefetches(pointer)]
        if prefetch := self.args.prefetch:
            prefetches = [pointer + prefetch.bytes_per_iteration for pointer in prefetches]
        if lookahead := self.args.lookahead:
            if (row_stride := self.args.right.row_stride) is None:
                pieces, size = [weights], self._stored_size(k_groups)
            else:
                pieces, size = [weights + k * row_stride for k in range(k_groups)], self.width
            nbytes = size * weights.dtype.itemsize
            emitters += [
                at.prefetch for at in lookahead_addresses(lookahead, starts, pieces, nbytes)
            ]
        return emitters, prefetches

    def _iteration(self, _: object, state: Any, k_groups: int = 0) -> Any:
        """Emit one iteration and its prefetches. It takes `unroll` k-groups if `k_groups` is 0."""
        k_groups = k_groups or self.dot.loop.unroll
        emitters, prefetches = self._prefetched(k_groups, state)
        for prefetch in emitters:
            prefetch()
        return *self._advance(k_groups, state)[:-1], prefetches

    def _iterations(self, count: Value, state: Any) -> Any:
        """Emit `count` iterations, which are at least one."""
        multiplier, k_groups = self.multiplier, self.dot.loop.unroll
        if self.parts > 1:
            return self._iterate_in_parts(count, state)
        if not isinstance(multiplier, Pipelined):
            return repeat(count, self._iteration, state)

        def iteration(_: object, both: Any, is_last: bool = False) -> Any:
            state, preloaded = both
            accumulators, starts, weights, _ = state
            emitters, prefetches = self._prefetched(k_groups, state)
            accumulators, preloaded = multiplier.iterate(
                accumulators, starts, self._panel(weights), k_groups, preloaded, emitters, is_last
            )
            return (accumulators, *self._moved(k_groups, starts, weights), prefetches), preloaded

        _, starts, weights, _ = state
        preloaded = multiplier.preload(starts, self._panel(weights), self.vectors)
        both = repeat_if_any(count - 1, iteration, (state, preloaded))
        return iteration(None, both, is_last=True)[0]

    def _iterate_in_parts(self, count: Value, state: Any) -> Any:
        """Cut the iterations into equal parts, and take one from each part in turn."""
        accumulators, starts, weights, prefetches = state
        length = quotient(count, self.parts)
        k_groups = length * self.dot.loop.unroll
        parts = [(starts, weights)]
        while len(parts) < self.parts:
            starts = [start + k_groups * self.dot.kr for start in starts]
            weights += length * self._stored_size(self.dot.loop.unroll)
            parts.append((starts, weights))

        def take_one_from_each(_: Value, both: Any) -> Any:
            accumulators, moved = both[0], []
            for pointers in both[1]:
                accumulators, *pointers, _ = self._iteration(None, (accumulators, *pointers, []))
                moved.append(pointers)
            return accumulators, moved

        accumulators, parts = repeat(length, take_one_from_each, (accumulators, parts))
        state = accumulators, *parts[-1], prefetches
        return repeat_if_any(count - length * self.parts, self._iteration, state)

    def _iterate_with_flushes(self, sums: WideSums, state: Any) -> Any:
        """Emit a segment's iterations, and flush the accumulators into `sums` after each interval.

        Even a segment with no iterations flushes once, since the tails of many would overflow too.
        """
        length = self.dot.loop.flush_interval or self.args.depth.flush_interval
        iterations = self.args.depth.iterations

        def interval(index: Value, state: Any) -> Any:
            accumulators, *rest = repeat_if_any(
                minimum(iterations - index * length, length), self._iteration, state
            )
            return sums.flush(accumulators), *rest

        return repeat(maximum((iterations + length - 1) / length, 1), interval, state)

    def _segment(self, sums: WideSums | None, state: Any) -> Any:
        """Emit one segment: its iterations, and then its tail."""
        args, dot, tail = self.args, self.dot, self.tail
        if sums and self.flushes:
            state = self._iterate_with_flushes(sums, state)
        elif tail is None:
            state = repeat_if_any(args.depth.iterations, self._iteration, state)
        elif self.loops:
            state = self._iterations(args.depth.iterations, state)
        if tail is None:
            return repeat_if_any(
                args.depth.tail_k_groups, lambda _, state: self._advance(1, state), state
            )
        for done in range(0, tail, dot.loop.unroll):
            state = self._advance(min(tail - done, dot.loop.unroll), state)
        if tail and dot.loop.by_lane and not dot.loop.stationary_k_groups:
            # Without this barrier LLVM starts the epilogue early, and spills registers.
            state = [pinned(row) for row in state[0]], *state[1:]
        return state

    def _blocks(self, state: Any) -> Grid:
        """Emit the loop over quantization blocks, and return float sums with the scales applied.

        The integer accumulators are not cleared between blocks: see `panels.pack_block_scales`.
        """
        args, dot, lanes = self.args, self.dot, self.isa.lanes
        assert args.epilogue.dequantization
        width = self.vectors * lanes
        iterations, rest = divmod(self.block, dot.loop.unroll)
        # All the panels of a call have the same width, and so as many scales.
        scales = args.epilogue.dequantization.scales + self.panel * width * args.depth.iterations

        def one_block(index: Value, state: Any) -> Any:
            reals, state = state
            if iterations > _MAX_UNROLLED_ITERATIONS:
                state = repeat(scalar(iterations, INT64), self._iteration, state)
            else:
                for number in range(iterations):
                    state = self._iteration(number, state)
            if rest:
                state = self._iteration(iterations, state, k_groups=rest)
            row = [(scales + index * width + at).load(lanes) for at in range(0, width, lanes)]
            (factors,) = self.multiplier.begin([row] * dot.packing.row_multiple)
            reals = [
                [
                    math("fmuladd", accumulator.astype(FLOAT32), factor, real)
                    for accumulator, factor, real in zip(accumulators, factors, sums)
                ]
                for accumulators, sums in zip(state[0], reals)
            ]
            return reals, state

        # The accumulators start at zero here, which has the same bits as a float.
        zeros = [[accumulator.view(FLOAT32) for accumulator in row] for row in state[0]]
        return list(repeat(args.depth.iterations, one_block, (zeros, state))[0])

    def _with_outliers(self, starts: list[Pointer], accumulators: Grid) -> Grid:
        """Add the products of the panel's outliers. `starts` include no segment's offset."""
        args = self.args
        k_groups = self.dot.packing.k_group_multiple
        if not args.outliers:
            return accumulators

        def add(accumulators: Grid, segment: Value, k: Value, weights: Pointer) -> Grid:
            k += args.left.segment_offsets[segment] if args.left.segment_offsets else 0
            rows = [start + k for start in starts]
            return self.multiplier.multiply(accumulators, rows, weights, k_groups)

        return self.outliers.fold(add, accumulators)
