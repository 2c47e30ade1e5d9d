"""The kernel that reduces the columns of a tall matrix, as a global pool does an image's channels.

It reads the matrix in order, a band of rows at a time, and keeps a row of accumulators in scratch
memory. Rows too short for whole vectors are read `joined` at a time, as one long row. Its parts
are combined at the end.
"""

from functools import partial

from ...core.elements import FLOAT32, INT32
from ...simd.loops import cover, quotient, repeat_if_any
from ...simd.portable import Isa
from ...simd.tile import LoopNest, tile
from ...simd.vector import Pointer, Value, minimum, repeat, select, vector
from ..elementwise.kernel import store_row
from .call import ReduceColumnsCall
from .reducer_kernel import Reducer


class _Columns:
    """Emits the code for one matrix."""

    def __init__(self, args: ReduceColumnsCall, reducer: Reducer, lanes: int, image: Value) -> None:
        self.args = args
        self.reducer = reducer
        self.lanes = lanes
        self.source = args.source + image * args.count * args.source_stride
        self.accumulators = args.accumulators.view(reducer.dtype)
        # These three describe the joined rows. The last is not counted, and may overlap the others.
        self.width = args.joined * args.channels
        self.stride = args.joined * args.source_stride
        self.leading = (args.count - 1) / args.joined

    def start(self) -> None:
        """Start the accumulators from the last joined row. A sum leaves out what that overlaps."""
        args, reducer, lanes = self.args, self.reducer, self.lanes
        last = self.source + (args.count - args.joined) * args.source_stride
        repeated = ((self.leading + 1) * args.joined - args.count) * args.channels

        def start_vector(at: Value) -> None:
            values = (last + at).load(lanes)
            if reducer.is_sum:
                is_new = vector(range(lanes), INT32) >= (repeated - at).astype(INT32)
                values = select(is_new, values, 0)
            (self.accumulators + at).store(reducer.add(reducer.initial.splat(lanes), [values]))

        cover(self.width, lanes, start_vector)

    def add_band(self, prefetches: bool, band: Value, _: None) -> None:
        reducer, lanes, band_rows = self.reducer, self.lanes, self.args.band_rows
        rows = minimum(self.leading - band * band_rows, band_rows)
        corner = self.source + band * band_rows * self.stride

        def updated(at: Value) -> Value:
            def add_row(row: Value, subtotal: Value) -> Value:
                source = corner + (row * self.stride + at)
                if prefetches:
                    (source + band_rows * self.stride).prefetch_all(lanes)
                return reducer.combine(subtotal, source.load(lanes).astype(subtotal.dtype))

            start = reducer.initial.astype(reducer.subtotal_type).splat(lanes)
            subtotal = reducer.skipping_nans(lambda: repeat(rows, add_row, start))
            return reducer.merge(
                (self.accumulators + at).load(lanes), subtotal.astype(reducer.dtype)
            )

        store_row(self.accumulators, self.width, lanes, updated)

    def halve(self, step: Value, _: None) -> None:
        """Combine the second half of the remaining accumulators into the first."""
        half, lanes = self.width >> step + 1, self.reducer.isa.lanes

        def merge(number: Value, _: None) -> None:
            first = self.accumulators + number * lanes
            kept = first.load(lanes)
            if kept.dtype == FLOAT32:  # Otherwise LLVM uses a masked store, which is slow on AMD.
                kept = self.reducer.isa.in_own_register(kept)
            first.store(self.reducer.merge(kept, (first + half).load(lanes)))

        repeat(quotient(half + (lanes - 1), lanes), merge)

    def finish(self, target: Pointer, block: int) -> None:
        def store(at: Value) -> None:
            self.reducer.store(target + at, (self.accumulators + at).load(block), self.args.count)

        cover(self.args.channels, block, store)


def reduce_columns(
    isa: Isa, combine: str, finish: str, lanes: int, block: int, prefetches: bool
) -> LoopNest:
    @tile
    def reduce_image(args: ReduceColumnsCall, image: Value) -> None:
        columns = _Columns(args, Reducer(isa, args, combine, finish), lanes, image)
        columns.start()
        bands = (columns.leading + args.band_rows - 1) / args.band_rows
        repeat_if_any(bands, partial(columns.add_band, prefetches), ())
        repeat_if_any(args.halvings, columns.halve, ())
        columns.finish(args.target + image * args.target_stride, block)

    def nest(args: ReduceColumnsCall) -> None:
        for image in range(args.images):
            reduce_image(args, image)

    return nest
