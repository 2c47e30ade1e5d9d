"""The loops that apply a function to each element.

The outer loop takes rows, and the inner loop takes `lanes` elements, which may be several
registers. An operand that repeats along a row stays in a register. A row's last vector overlaps the
one before it, so the kernels never read or write past a row. They may work in place.
"""

from collections.abc import Callable, Sequence

from ...core.elements import BOOL, FLOAT16, INT64
from ...simd.loops import Stage, either, in_turn, pipelined
from ...simd.portable import Isa
from ...simd.tile import LoopNest, tile, tile_returning
from ...simd.vector import Pointer, Value, minimum, repeat, scalar, when
from .call import OPERANDS, AnyInRangeCall, BroadcastCall, FunctionCall, MapCall
from .functions_kernel import stages_for, working_type


def store_row(target: Pointer, width: Value, lanes: int, compute: Stage, *later: Stage) -> None:
    """Fill a row of at least `lanes` elements. `compute` returns the vector at an index.

    If that goes through `later` stages, a long enough row runs as a software pipeline.
    """
    # The last vector overlaps the others, so it is computed before they overwrite its input.
    last = width - lanes
    tail = in_turn(later, compute(last))
    count, stages = (width - 1) / lanes, [lambda n: compute(n * lanes), *later]

    def store(number: Value, result: Value) -> None:
        (target + number * lanes).store(result)

    def one_by_one() -> None:
        repeat(count, lambda n, _: store(n, in_turn(stages, n)))

    with when(last > 0):
        if later:
            either(count >= len(stages), lambda: pipelined(count, stages, store), one_by_one)
        else:
            one_by_one()
    (target + last).store(tail)


def _row_mapper(
    isa: Isa, function: str, repeated: tuple[bool, ...], lanes: int
) -> Callable[[FunctionCall, Sequence[Value | int], Value], None]:
    """Return a function that emits one row, given the offsets of the operands and of the target."""

    def map_row(args: FunctionCall, offsets: Sequence[Value | int], target_offset: Value) -> None:
        sources = [getattr(args, name) + offset for name, offset in zip(OPERANDS, offsets)]
        splats = {n: source.load().splat(lanes) for n, source in enumerate(sources) if repeated[n]}

        stored = args.target.dtype
        working = working_type(stored, [function])
        first, *later = stages_for(function, working, isa, args, lanes)

        def compute(at: Value) -> Value:
            values = [
                splats[n] if n in splats else (s + at).load(lanes) for n, s in enumerate(sources)
            ]
            if stored == FLOAT16:
                values = [value.astype(working) for value in values]
            result: Value = first(*values)
            return result.astype(stored) if result.dtype == BOOL or stored == FLOAT16 else result

        store_row(args.target + target_offset, args.width, lanes, compute, *later)

    return map_row


def map_block(isa: Isa, function: str, repeated: tuple[bool, ...], lanes: int) -> LoopNest:
    map_row = _row_mapper(isa, function, repeated, lanes)

    @tile
    def map_rows(args: MapCall) -> None:
        def map_next(row: Value, _: None) -> None:
            start = row * args.row_stride
            map_row(args, [0 if is_scalar else start for is_scalar in repeated], start)

        repeat(args.rows, map_next)

    def nest(args: MapCall) -> None:
        map_rows(args)

    return nest


def map_broadcast(isa: Isa, function: str, repeated: tuple[bool, ...], lanes: int) -> LoopNest:
    """Build the kernel that locates the operands once for each plane, and then steps by rows."""
    map_row = _row_mapper(isa, function, repeated, lanes)
    fields = 1 + len(repeated)  # An axis has a size, and a stride for each operand.

    @tile_returning(INT64)
    def map_plane(args: BroadcastCall, first_row: Value) -> Value:
        """Map rows until the innermost outer axis wraps or the call ends. Return their number."""

        def axis(number: Value | int) -> list[Value]:
            return [(args.layout + number * fields + field).load() for field in range(fields)]

        def locate(number: Value, state: list[Value]) -> list[Value]:
            """Split one axis's position off the row's number, and add it to the offsets."""
            rest, *offsets = state
            size, *strides = axis(number)
            return [
                rest / size,
                *(at + rest % size * stride for at, stride in zip(offsets, strides)),
            ]

        def map_next(row: Value, _: None) -> None:
            starts = [offset + row * row_stride for offset, row_stride in zip(offsets, row_strides)]
            map_row(args, starts, (first_row + row) * args.row_stride)

        _, *offsets = repeat(args.axes, locate, [first_row, *[scalar(0, INT64)] * len(repeated)])
        height, *row_strides = axis(0)
        rows = minimum(height - first_row % height, args.stop - first_row)
        repeat(rows, map_next)
        return rows

    def nest(args: BroadcastCall) -> None:
        row = args.start
        while row < args.stop:
            row += map_plane(args, row)

    return nest


def any_in_range(isa: Isa) -> LoopNest:
    @tile_returning(INT64)
    def scan(args: AnyInRangeCall) -> Value:
        low, high = (limit.astype(args.source.dtype) for limit in (args.low, args.high))

        # The scalar loop is simple enough for LLVM to vectorize.
        def test(index: Value, found: Value) -> Value:
            value = (args.source + index).load()
            return found | ((value >= low) & (value <= high))

        return repeat(args.count, test, scalar(0, BOOL))

    def nest(args: AnyInRangeCall) -> int:
        return scan(args)

    return nest
