"""Kernels for strided copies, reversals and interleaving.

The strided kernels share one nest: planes, then lines (or tiles of lines), then runs along a line.
The transposes in `transpose_kernel.py` use it too. A last vector steps back to overlap the one
before it, so no kernel touches a byte outside the copy.
"""

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from ...core.buffers import ALIGNMENT
from ...core.elements import INT64, UINT8
from ...simd.loops import cover, quotient, repeat_if_any
from ...simd.portable import Isa
from ...simd.tile import LoopNest, tile, tile_returning
from ...simd.vector import (
    Operand,
    Pointer,
    Value,
    call,
    concatenate,
    maximum,
    minimum,
    repeat,
    scalar,
    select,
    when,
)
from .call import (
    MAX_INTERLEAVED,
    REGISTER_BYTES,
    CopyRunsCall,
    InterleaveCall,
    MoveCall,
    StridedCall,
)

CopyLines = Callable[[Any, Pointer, Pointer], None]


def copy_run(
    isa: Isa,
    source: Pointer,
    target: Pointer,
    nbytes: Value,
    piece: int,
    pieces: int,
    source_mask: Operand = -1,
) -> None:
    """Copy one run, in the pieces that `run_pieces` chose.

    With a `source_mask` of 0, every piece comes from the start of the source.
    """

    def move(at: Value, count: int = piece) -> None:
        (target + at).store((source + (at & source_mask)).load(count))

    if not pieces and piece == ALIGNMENT:
        # The ends take shorter moves. On x86 a store that straddles two cache lines is slow, so a
        # first move there aligns the pieces.
        end, head = REGISTER_BYTES, scalar(0, INT64)
        if not isa.tier.is_arm:
            end = piece // 2
            head = -target.address() & (end - 1)
            with when(head > 0):
                move(scalar(0, INT64), end)
        whole, rest = quotient(nbytes - head, piece), (nbytes - head) & (piece - 1)
        repeat_if_any(whole, lambda number, _: move(head + number * piece), ())
        for after in reversed(range(0, piece, end)):
            with when(rest > after):
                move(nbytes - after - end, end)
    elif not pieces:
        cover(nbytes, piece, move)
    first_and_last = [scalar(0, INT64), nbytes - piece]
    for at in first_and_last[:pieces]:
        move(at)


def zipped(vectors: Sequence[Value], span: int = 0) -> list[Value]:
    """Interleave the vectors: the first lane of each, then the second lane of each, and so on.

    The result is cut into vectors of the same length, so that each shuffle is one instruction. If
    their number is a power of two, each `span` of so many lanes may be interleaved by itself.
    """
    lanes = vectors[0].lanes
    span = span or lanes
    if len(vectors) % 2:
        order = [at for lane in range(lanes) for at in range(lane, len(vectors) * lanes, lanes)]
        return concatenate(vectors).shuffle(order).pieces(lanes)
    order = [lane + side for lane in range(span) for side in (0, lanes)]
    halves = [
        [start + at for start in range(0, lanes, span) for at in half]
        for half in (order[:span], order[span:])
    ]
    pairs = zip(zipped(vectors[::2], span), zipped(vectors[1::2], span))
    return [even.shuffle(half, odd) for even, odd in pairs for half in halves]


@tile_returning(INT64)
def _dynamic_offset(args: StridedCall) -> Any:
    """Return the target's offset in bytes for the clamped `starts`, or 0 if there are none."""
    starts, axes = args.starts, args.free_axes
    if starts is None or axes is None:
        return scalar(0, INT64)

    def add_axis(number: Value, offset: Value) -> Any:
        axis, greatest, stride = (axes[3 * number + field] for field in range(3))
        return offset + minimum(maximum(starts[axis].astype(INT64), 0), greatest) * stride

    return repeat(args.free_count, add_axis, scalar(0, INT64))


def over_planes(
    down: int, copy_lines: CopyLines, shorter: tuple[int, CopyLines] | None = None
) -> LoopNest:
    """Return the nest over planes, which calls `copy_lines` for each tile of `down` lines.

    `shorter` is a tile of fewer lines, which takes the last tile's place if it covers what is left.
    """

    @tile
    def copy_plane(args: StridedCall, offsets: list[Value], first: Value, stop: Value) -> None:
        def copy_tile_row(copy: CopyLines, y: Value) -> None:
            source = args.source + (offsets[0] + (first + y) * args.source_stride)
            target = args.target + (offsets[1] + (first + y) * args.target_stride)
            from_here = SimpleNamespace(**vars(args))
            if args.line_offsets:
                from_here.line_offsets = args.line_offsets + (first + y)
            copy(from_here, source, target)

        height = stop - first
        if not shorter:
            cover(height, down, partial(copy_tile_row, copy_lines))
            return
        lines, copy_fewer = shorter
        rest = select(height % down <= lines, height % down, 0)
        cover(height - rest, down, partial(copy_tile_row, copy_lines))
        with when(rest > 0):
            copy_tile_row(copy_fewer, height - lines)

    def nest(args: StridedCall) -> None:
        # `tiles` counts the grid's rows in one plane. `first` and `stop` count those, then lines.
        tiles, dynamic_offset = args.height // args.tile_height, _dynamic_offset(args)
        source = target = steps_left = 0
        for plane in range(args.first_row // tiles, (args.stop_row - 1) // tiles + 1):
            if steps_left:  # A step of the innermost loop over planes needs no division.
                steps_left -= 1
                source, target = source + args.outer[1], target + args.outer[2]
            else:
                rest, source, target = plane, 0, dynamic_offset
                for at in range(0, 3 * args.outer_count, 3):
                    rest, position = divmod(rest, args.outer[at])
                    source += position * args.outer[at + 1]
                    target += position * args.outer[at + 2]
                    if at == 0:
                        steps_left = args.outer[0] - 1 - position
            first, stop = args.first_row - plane * tiles, args.stop_row - plane * tiles
            first = first * args.tile_height if first > 0 else 0
            stop = stop * args.tile_height if stop < tiles else args.height
            copy_plane(args, (source, target), first, stop)

    return nest


def copy_runs(isa: Isa, piece: int, pieces: int) -> LoopNest:
    """Build the general copy, which steps along each line one run at a time."""

    def copy_line(args: CopyRunsCall, source: Pointer, target: Pointer) -> None:
        def copy_next(_: Value, pointers: list[Pointer]) -> list[Pointer]:
            start, into = pointers
            copy_run(isa, start, into, args.run, piece, pieces, args.source_mask)
            return [start + args.source_step, into + args.target_step]

        repeat(args.width, copy_next, [source, target])

    return over_planes(1, copy_line)


def reverse(isa: Isa, unit: int) -> LoopNest:
    """Build a copy that reads each line backwards. A line must fill at least one register."""
    lanes, word = REGISTER_BYTES // unit, f"uint{8 * unit}"

    def copy_line(args: StridedCall, source: Pointer, target: Pointer) -> None:
        def copy_vector(x: Value) -> None:
            units = (source.view(word) + (1 - lanes - x)).load(lanes)
            (target.view(word) + x).store(units[::-1])

        cover(args.width, lanes, copy_vector)

    return over_planes(1, copy_line)


def interleave_sources(isa: Isa) -> LoopNest:
    """Build a kernel that zips one register from each source at a time. Sources must fill one."""

    @tile
    def interleave_all(args: InterleaveCall) -> None:
        arguments = (getattr(args, f"source{number}") for number in range(MAX_INTERLEAVED))
        sources = [source for source in arguments if source]
        count = len(sources)
        lanes = REGISTER_BYTES // args.target.dtype.itemsize

        def interleave_vector(row: Value) -> None:
            for at, part in enumerate(zipped([(source + row).load(lanes) for source in sources])):
                (args.target + (row * count + at * lanes)).store(part)

        cover(args.rows, lanes, interleave_vector)

    def nest(args: InterleaveCall) -> None:
        interleave_all(args)

    return nest


def move(isa: Isa) -> LoopNest:
    """Build a `memmove`, which touches no memory if the source and the target coincide."""

    @tile
    def copy(target: Pointer, source: Pointer, count: Value) -> None:
        volatile = scalar(0, bool)
        target, source = target.view(UINT8), source.view(UINT8)
        with when(target.differs(source)):
            call("llvm.memmove.p0.p0.i64", None, 0, target, source, count, volatile)

    def nest(args: MoveCall) -> None:
        copy(args.target, args.source, args.count)

    return nest
