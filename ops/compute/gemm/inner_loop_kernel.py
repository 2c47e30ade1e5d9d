"""A tile's way along the depth of a matrix product: its segments, turns and plies."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ...core.elements import FLOAT32, INT32, INT64, UINT8
from ...numerics.nibbles import NIBBLES
from ...simd.loops import quotient, repeat_if_any
from ...simd.nibbles import NibbleKGroups
from ...simd.portable import Grid, Isa, Multiplier
from ...simd.vector import Operand, Pointer, Value, math, maximum, minimum, pinned, repeat, scalar
from ...target.dots import Dot
from ..weighted.wide_sums_kernel import WideSums
from .call import OUTLIER_HEADER, GemmCall, OutlierArgs

_MAX_UNROLLED_ITERATIONS = 4


class LoopSettings(NamedTuple):
    """The settings of `DepthArgs`, which have these names."""

    block: int
    loops: bool
    tail: int | None


class _StationaryWeights(Pointer):
    """Weights that were loaded once, for all the tiles. It reads registers, at fixed offsets."""

    def __init__(self, origin: Pointer, loaded: list[Value], start: int = 0) -> None:
        super().__init__(origin.ir, origin.dtype)
        self.loaded, self.start = loaded, start

    def __add__(self, offset: Operand) -> Pointer:
        assert isinstance(offset, int)
        return _StationaryWeights(self, self.loaded, self.start + offset)

    def load(self, lanes: int = 0) -> Value:
        return self.loaded[self.start // lanes]


class Outliers:
    """One panel's records, from `outliers.pack_outliers`."""

    def __init__(self, args: OutlierArgs, panel: Value, dot: Dot, width: int) -> None:
        starts = args.starts + panel
        first, stop = (starts[n].astype(INT64) for n in (0, 1))
        self.size = OUTLIER_HEADER + dot.packing.k_group_multiple * width * dot.kr
        self.first, self.count = args.records + first, quotient(stop - first, self.size)

    def fold(self, add: Callable[[Grid, Value, Value, Pointer], Grid], accumulators: Grid) -> Grid:
        """`accumulators = add(accumulators, segment, k, weights)` for each."""

        def add_record(_: Value, state: tuple[Grid, Pointer]) -> tuple[Grid, Pointer]:
            accumulators, record = state
            segment, k = (record.view(INT32)[n] for n in (0, 1))
            return add(accumulators, segment, k, record + OUTLIER_HEADER), record + self.size

        return list(repeat_if_any(self.count, add_record, (accumulators, self.first))[0])


class DepthLoop:
    """Of one panel. A state is the totals, each row's place, the weights', and any to prefetch."""

    def __init__(
        self,
        isa: Isa,
        multiplier: Multiplier,
        loops: LoopSettings,
        args: GemmCall,
        panel: Value,
        vectors: int,
    ) -> None:
        self.isa, self.multiplier, self.args, self.panel = isa, multiplier, args, panel
        (self.block, self.loops, self.tail), dot = loops, multiplier.dot
        self.dot, self.vectors, self.k_group_size = dot, vectors, vectors * isa.lanes * dot.kr
        self.weights = args.right.weights + panel * args.right.panel_size
        self.in_nibbles = args.right.weights.dtype == NIBBLES
        # Whether totals come out 16 times too large. Products that share 16 bits have no room.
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
        """For `row_numbers`, counted from `row`. The totals are as the multiplier arranges
        them. `edge` is 1 to leave out the first segments, and 2 for the last."""
        args, weights = self.args, self.weights
        # Each tile asks for its share of the next panel, a little at every turn.
        prefetches: list[Pointer] = []
        if args.prefetch and not self.dot.loop.stationary_k_groups:
            prefetches = [
                (weights + args.right.panel_size).view(UINT8) + row * args.prefetch.bytes_per_row
            ]
        if not (args.left.row_offsets and args.left.segment_offsets):
            # Undisguised, LLVM keeps one address and adds the pitch again at every turn.
            starts = [start.disguised() for start in self._starts(row, row_numbers)]
            state = self._with_outliers(starts, accumulators), starts, weights, prefetches
            return self._blocks(state) if self.block else list(self._segment(sums, state)[0])

        offsets = [args.left.row_offsets[row + number] for number in row_numbers]
        accumulators = self._with_outliers([args.left.source + at for at in offsets], accumulators)
        segments, count = args.left.segment_offsets, args.left.segments
        if args.edges and edge is not None:
            skipped = (edge & 1) * args.edges.skipped_segments
            k_groups = args.depth.iterations * self.dot.loop.unroll
            k_groups += args.depth.tail_k_groups if self.tail is None else self.tail
            segments, weights = segments + skipped, weights + skipped * k_groups * self.k_group_size
            count -= (edge > 0).astype(INT64) * args.edges.skipped_segments

        def segment(index: Operand, state: Any) -> Any:
            accumulators, weights, prefetches = state
            source = args.left.source + segments[index]
            accumulators, _, *rest = self._segment(
                sums, (accumulators, [source + at for at in offsets], weights, prefetches)
            )
            return accumulators, *rest

        start = accumulators, weights, prefetches
        return list(
            (
                segment(0, start)
                if self.dot.loop.stationary_k_groups
                else repeat(count, segment, start)
            )[0]
        )

    def _starts(self, row: Value, row_numbers: list[Any]) -> list[Pointer]:
        args = self.args
        if args.left.row_offsets:
            return [
                args.left.source + args.left.row_offsets[row + number] for number in row_numbers
            ]
        first = args.left.source + row * args.left.source_stride
        return [first + number * args.left.source_stride for number in row_numbers]

    def _advance(self, k_groups: int, state: Any) -> Any:
        accumulators, starts, weights, prefetches = state
        panel = weights
        if self.in_nibbles:
            panel = NibbleKGroups(
                self.isa, weights, self.k_group_size, self.dot.weight, self.is_times_16
            )
        return (
            self.multiplier.multiply(accumulators, starts, panel, k_groups),
            [start + k_groups * self.dot.kr for start in starts],
            weights + k_groups * self.k_group_size // (1 + self.in_nibbles),
            prefetches,
        )

    def _iteration(self, _: object, state: Any, k_groups: int = 0) -> Any:
        for pointer in state[-1]:
            pointer.prefetch()
        *state, prefetches = self._advance(k_groups or self.dot.loop.unroll, state)
        if prefetch := self.args.prefetch:
            prefetches = [pointer + prefetch.bytes_per_iteration for pointer in prefetches]
        return *state, prefetches

    def _iterate_with_flushes(self, sums: WideSums, state: Any) -> Any:
        """Each segment has one at least, since the tails of short ones also add up."""
        length, iterations = (
            self.dot.loop.flush_interval or self.args.depth.flush_interval,
            self.args.depth.iterations,
        )

        def interval(index: Value, state: Any) -> Any:
            accumulators, *rest = repeat_if_any(
                minimum(iterations - index * length, length), self._iteration, state
            )
            return sums.take(accumulators), *rest

        return repeat(maximum((iterations + length - 1) / length, 1), interval, state)

    def _segment(self, sums: WideSums | None, state: Any) -> Any:
        args, dot, tail = self.args, self.dot, self.tail
        if sums and self.flushes:
            state = self._iterate_with_flushes(sums, state)
        elif tail is None:
            state = repeat_if_any(args.depth.iterations, self._iteration, state)
        elif self.loops:
            state = repeat(args.depth.iterations, self._iteration, state)
        if tail is None:
            return repeat_if_any(
                args.depth.tail_k_groups, lambda _, state: self._advance(1, state), state
            )
        for done in range(0, tail, dot.loop.unroll):
            state = self._advance(min(tail - done, dot.loop.unroll), state)
        if tail and dot.loop.by_lane and not dot.loop.stationary_k_groups:
            # Unpinned, LLVM starts the epilogue early, and spills.
            state = [pinned(row) for row in state[0]], *state[1:]
        return state

    def _blocks(self, state: Any) -> Grid:
        """The integer totals run on from block to block, which the scales allow for."""
        args, dot, lanes = self.args, self.dot, self.isa.lanes
        assert args.epilogue.dequantization
        width, (iterations, rest) = self.vectors * lanes, divmod(self.block, dot.loop.unroll)
        # A narrower panel is the only one of its call, so all panels before it have this width.
        scales = args.epilogue.dequantization.scales + self.panel * width * args.depth.iterations

        def one_block(index: Value, state: Any) -> Any:
            reals, state = state
            if iterations > _MAX_UNROLLED_ITERATIONS:
                state = repeat(scalar(iterations, INT64), self._iteration, state)
            for number in range(iterations if iterations <= _MAX_UNROLLED_ITERATIONS else 0):
                state = self._iteration(number, state)
            state = self._iteration(iterations, state, rest) if rest else state
            row = [(scales + index * width + at).load(lanes) for at in range(0, width, lanes)]
            (factors,) = self.multiplier.begin([row] * dot.packing.row_multiple)
            reals = [
                [
                    math("fmuladd", t.astype(FLOAT32), f, r)
                    for t, f, r in zip(accumulators, factors, sums)
                ]
                for accumulators, sums in zip(state[0], reals)
            ]
            return reals, state

        zeros = [[accumulator.view(FLOAT32) for accumulator in row] for row in state[0]]
        return list(repeat(args.depth.iterations, one_block, (zeros, state))[0])

    def _with_outliers(self, starts: list[Pointer], accumulators: Grid) -> Grid:
        """`starts` are the rows', before any segment's offset."""
        args, k_groups = self.args, self.dot.packing.k_group_multiple
        if not args.outliers:
            return accumulators

        def add(accumulators: Grid, segment: Value, k: Value, weights: Pointer) -> Grid:
            k += args.left.segment_offsets[segment] if args.left.segment_offsets else 0
            rows = [start + k for start in starts]
            return self.multiplier.multiply(accumulators, rows, weights, k_groups)

        return self.outliers.fold(add, accumulators)
