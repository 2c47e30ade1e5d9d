"""The argmax kernels, which find the position of the first maximum.

Values become integer keys that compare in the same order. The general kernels keep a vector of the
best keys and a vector of their positions in registers, and loop along the axis.
"""

from collections.abc import Callable

from ...core.elements import INT32, UINT8, dispatch
from ...simd.loops import across_lanes, cover, pairwise, quotient
from ...simd.portable import Isa
from ...simd.tile import LoopNest, tile
from ...simd.vector import Value, interleave, maximum, minimum, repeat, scalar, select, vector
from .call import BYTE_ROWS, ArgmaxCall

_LEAST, _GREATEST = -(2**31), 2**31 - 1
_INFINITY_BITS = 0x7F800000


def float_keys(values: Value, flip: Value | None = None) -> Value:
    """Return int32s that are ordered as the float32s are, or in reverse if `flip` is all ones.

    A NaN gets the least key either way, and the two zeros get equal keys.
    """
    bits = values.view(INT32)
    magnitude, sign = bits & _GREATEST, bits >> 31
    is_nan = magnitude > _INFINITY_BITS
    keys = (magnitude ^ sign) - sign
    return select(is_nan, _LEAST, keys if flip is None else keys ^ flip)


def _keys(args: ArgmaxCall, values: Value) -> Value:
    flip = args.flip.astype(INT32)
    is_integer = dispatch(values.dtype, floats=False, quantized=True, integers=True)
    if is_integer:
        return values.astype(INT32) ^ flip
    return float_keys(values, flip)


def _best_by_lane(
    count: Value, first: Value, candidates: Callable[[Value], tuple[Value, Value]]
) -> list[Value]:
    """Return each lane's best key and its position, among `count` vectors of candidates."""

    def step(at: Value, state: list[Value]) -> list[Value]:
        keys, positions = candidates(at)
        best, best_positions = state
        return [maximum(best, keys), select(keys > best, positions, best_positions)]

    result: list[Value] = repeat(count, step, [scalar(_LEAST, INT32).splat(first.lanes), first])
    return result


def _over_rows(argmax_row: Callable[[ArgmaxCall, Value], None]) -> LoopNest:
    row_tile = tile(argmax_row)

    def nest(args: ArgmaxCall) -> None:
        for row in range(args.rows):
            row_tile(args, row)

    return nest


def argmax_columns(isa: Isa, lanes: int) -> LoopNest:
    """Build the kernel that goes down the columns of rows of at least `lanes` elements."""

    def argmax_row(args: ArgmaxCall, row: Value) -> None:
        def argmax_block(column: Value) -> None:
            top = args.source + (row * args.length * args.row_stride + column)

            def candidates(at: Value) -> tuple[Value, Value]:
                return _keys(args, (top + at * args.row_stride).load(lanes)), at.astype(INT32)

            _, best_positions = _best_by_lane(
                args.length, scalar(0, INT32).splat(lanes), candidates
            )
            (args.target + (row * args.row_stride + column)).store(
                best_positions.astype(args.target.dtype)
            )

        cover(args.width, lanes, argmax_block)

    return _over_rows(argmax_row)


def argmax_rows(isa: Isa, lanes: int) -> LoopNest:
    """Build the kernel that goes along rows of at least `lanes` elements, then across the lanes."""

    def argmax_row(args: ArgmaxCall, row: Value) -> None:
        source = args.source + row * args.length
        first = vector(range(lanes), INT32)

        def candidates(at: Value) -> tuple[Value, Value]:
            start = minimum(at * lanes, args.length - lanes)
            return _keys(args, (source + start).load(lanes)), first + start.astype(INT32)

        best, best_positions = _best_by_lane(
            quotient(args.length + (lanes - 1), lanes), first, candidates
        )
        # Of the lanes that hold the maximum, the one with the earliest position wins.
        winners = select(best.equals(across_lanes(maximum, best)[0]), best_positions, _GREATEST)
        (args.target + row).store(across_lanes(minimum, winners).astype(args.target.dtype))

    return _over_rows(argmax_row)


def argmax_byte_rows(isa: Isa, row_length: int) -> LoopNest:
    """Build the kernel for short rows of bytes, which is fully unrolled along a row.

    A 16-bit key has the value in its upper byte and the inverted position in its lower one, so a
    single maximum finds both.
    """
    length = row_length

    def row_keys(args: ArgmaxCall, row: Value) -> Value:
        """Return eight keys, among which is the row's best."""
        keys = []
        for start in range(0, length, 16):
            lanes = 16 if length - start > 8 else 8
            lanes = lanes if lanes <= length else min(length, 8)
            # A load steps back to end with the row. Only a row of 9 to 15 bytes needs two.
            load_starts = {min(start, length - lanes), min(start + 16, length) - lanes}
            for at in load_starts:
                values = (args.source + (row * length + at)).load(lanes) ^ args.flip.astype(UINT8)
                positions = vector([255 - at - lane for lane in range(lanes)], UINT8)
                keys += (
                    interleave(positions, values).view("uint16").resized(max(lanes, 8)).pieces(8)
                )
        best: Value = pairwise(maximum, keys)
        return best

    def merge(rows: list[Value]) -> Value:
        """Return a vector whose lane i has a key of row `i % len(rows)`. No row's best is lost."""
        if len(rows) == 1:
            return rows[0]
        return maximum(*interleave(merge(rows[::2]), merge(rows[1::2])).pieces(8))

    @tile
    def argmax_all(args: ArgmaxCall) -> None:
        def argmax_group(first: Value) -> None:
            best = merge([row_keys(args, first + row) for row in range(BYTE_ROWS)])
            (args.target + first).store((~best & 255).astype(args.target.dtype))

        cover(args.rows, BYTE_ROWS, argmax_group)

    def nest(args: ArgmaxCall) -> None:
        argmax_all(args)

    return nest
