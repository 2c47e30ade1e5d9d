"""Strided copies, transposes and gathers. They read and write exactly the bytes asked for."""

from collections.abc import Callable, Sequence
from typing import Any

from ..model import INT64
from ..simd.loops import cover
from ..simd.portable import Isa
from ..simd.tile import Arguments, LoopNest, tile, tile_returning
from ..simd.vector import Pointer, Value, concatenate, interleave, repeat, scalar, select, when


def copy_run(
    source: Pointer, target: Pointer, nbytes: Value, piece: int, pieces: int, spread: int = 0
) -> None:
    """Copy bytes as `strided.run_settings` chose, or repeat the source's first `spread`."""
    repeated = None
    if spread:
        repeated = source.load(spread).shuffle([lane % spread for lane in range(piece)])

    def move(at: Value | int) -> None:
        (target + at).store((source + at).load(piece) if repeated is None else repeated)

    if not pieces:
        cover(nbytes, piece, move)
    for at in [0, nbytes - piece][:pieces]:
        move(at)


def zipped(vectors: Sequence[Value]) -> Value:
    """The first lane of every vector, then the second lane of every vector, and so on."""
    if len(vectors) % 2 == 0:
        return interleave(zipped(vectors[::2]), zipped(vectors[1::2]))
    joined, lanes = concatenate(vectors), vectors[0].lanes
    return joined.shuffle([at for lane in range(lanes) for at in range(lane, joined.lanes, lanes)])


def _over_planes(down: int, copy_row: Callable[[Arguments, Pointer, Pointer], None]) -> LoopNest:
    """Call `copy_row` at the start of each tile of `down` rows."""

    @tile
    def copy_plane(args: Arguments, offsets: list[Value], first: Value, stop: Value) -> None:
        def row(y: Value) -> None:
            source = args.source + (offsets[0] + (first + y) * args.source_pitch)
            copy_row(args, source, args.target + (offsets[1] + (first + y) * args.target_pitch))

        cover(stop - first, down, row)

    def nest(args: Arguments) -> None:
        tiles = args.height // down
        for plane in range(args.first_row // tiles, (args.stop_row - 1) // tiles + 1):
            rest, source, target = plane, 0, 0
            for at in range(0, 3 * args.outer_count, 3):
                size, source_stride, target_stride = (
                    args.outer[at],
                    args.outer[at + 1],
                    args.outer[at + 2],
                )
                source += rest % size * source_stride
                target += rest % size * target_stride
                rest //= size
            first, stop = args.first_row - plane * tiles, args.stop_row - plane * tiles
            first = first * down if first > 0 else 0
            stop = stop * down if stop < tiles else args.height
            copy_plane(args, (source, target), first, stop)

    return nest


def copy_runs(isa: Isa, piece: int, pieces: int, spread: int) -> LoopNest:
    def copy_row(args: Arguments, source: Pointer, target: Pointer) -> None:
        def step(_: Value, places: list[Pointer]) -> list[Pointer]:
            copy_run(places[0], places[1], args.run, piece, pieces, spread)
            return [places[0] + args.source_step, places[1] + args.target_step]

        repeat(args.width, step, [source, target])

    return _over_planes(1, copy_row)


def transpose(isa: Isa, unit: int, down: int, across: int) -> LoopNest:
    """Units of some bytes are neighbours down the source, and across the target."""

    def copy_row(args: Arguments, source: Pointer, target: Pointer) -> None:
        def copy_tile(x: Value) -> None:
            starts = [source + (x + column) * args.source_step for column in range(across)]
            columns = [start.view(f"u{unit}").load(down) for start in starts]
            for y, row in enumerate(zipped(columns).pieces(across)):
                (target + (y * args.target_pitch + x * unit)).view(row.dtype).store(row)

        cover(args.width, across, copy_tile)

    return _over_planes(down, copy_row)


def interleave_sources(isa: Isa, count: int) -> LoopNest:
    @tile
    def interleave_all(args: Arguments) -> None:
        sources = [getattr(args, f"source{number}") for number in range(count)]
        lanes = 16 // args.target.dtype.itemsize

        def step(row: Value) -> None:
            (args.target + row * count).store(zipped([(s + row).load(lanes) for s in sources]))

        cover(args.rows, lanes, step)

    def nest(args: Arguments) -> None:
        interleave_all(args)

    return nest


def gather(isa: Isa, depth: int, piece: int, pieces: int) -> LoopNest:
    """Each run is picked from its slab by `depth` indices. Returns 1 if one is out of range."""

    @tile_returning(INT64)
    def gather_slab(args: Arguments, slab: Value, first: Value, stop: Value) -> Any:
        sizes = [(args.sizes + axis).load() for axis in range(depth)]
        source = args.source + slab * args.slab_bytes
        target = args.target + (slab * args.count + first) * args.run
        indices = args.indices + (slab / args.slabs_in_batch * args.count + first) * depth

        def pick(at: Value, failed: Value) -> Value:
            position, inside = scalar(0, INT64), scalar(1, bool)
            for axis, size in enumerate(sizes):
                index = (indices + (at * depth + axis)).load().astype(INT64)
                inside &= index.view("uint64") < size.view("uint64")
                position = position * size + index
            with when(inside):
                run = args.run
                copy_run(source + position * run, target + at * run, run, piece, pieces)
            return select(inside, failed, 1)

        return repeat(stop - first, pick, scalar(0, INT64))

    def nest(args: Arguments) -> int:
        for slab in range(args.first_row // args.count, (args.stop_row - 1) // args.count + 1):
            first, stop = args.first_row - slab * args.count, args.stop_row - slab * args.count
            first, stop = first if first > 0 else 0, stop if stop < args.count else args.count
            if gather_slab(args, slab, first, stop):
                return 1
        return 0

    return nest
