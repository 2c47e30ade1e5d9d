"""How much a strided copy moves at a time: the pieces of a run, and the tile of a transpose.

The limits here are estimates.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ...core.algebra import Size
from ...core.buffers import ALIGNMENT
from ...core.sizes import ceil_div, fixed_or, floor_power, provably
from ..emitter import Emitter
from .call import (
    DeinterleaveCall,
    InterleavePlanesCall,
    ShuffleCall,
    StagedTransposeCall,
    TransposeCall,
)

WIDEST_PIECE = 64  # A run is copied in pieces of at most this many bytes, which is a cache line.
# A run of variable length takes one of these piece sizes. Each is a kernel to compile.
_VARIABLE_PIECES = (1, 4, 16, WIDEST_PIECE)
# Shuffles can transpose runs of these sizes in bytes. Each maps to its largest tile (down, across).
_LARGEST_TILES = {1: (16, 32), 2: (16, 16), 3: (8, 8), 4: (16, 16), 8: (8, 8)}
# A transpose of any other runs reads this many neighbours together, to use whole cache lines.
_LINES_TOGETHER = 8
# Runs of more than _SHORT_RUN bytes need no tile if a line has at most _CACHED_RUNS of them, since
# the next line then finds their neighbours still in the cache.
_SHORT_RUN, _CACHED_RUNS = 16, 256
# Up to so many channels are interleaved, or taken apart, by shuffles of whole pixels. Those take
# _PLANE_BYTES of each channel at a time.
_MAX_INTERLEAVED, _MAX_DEINTERLEAVED, _PLANE_BYTES = 7, 4, 32
# Lines that are a multiple of so many bytes apart share a few sets of the level 1 cache. A tile
# then touches only as many as a set is likely to hold.
_CONFLICTING_STRIDE, _CACHE_WAYS = 1024, 8


def run_pieces(emitter: Emitter, nbytes: Size) -> Iterator[tuple[int, int]]:
    """Yield the ways in which `kernel.copy_run` may have to copy a run of `nbytes`.

    Each is a piece's size in bytes and a count: 1 piece, 2 that may overlap, or 0 for a loop.
    """
    if not isinstance(nbytes, int):
        yield from ((piece, 0) for piece in emitter.cases(nbytes, _VARIABLE_PIECES))
        return
    piece = min(floor_power(nbytes), WIDEST_PIECE)
    # Only runs of up to 4 bytes gain enough from a single piece to earn another kernel.
    if nbytes == piece and piece <= 4:
        yield piece, 1
    elif nbytes <= 2 * piece:
        yield piece, 2
    else:
        yield piece, 0


class Tile(NamedTuple):
    """A transpose takes `down` lines by `across` runs at a time."""

    shuffle: type[ShuffleCall] | None  # This is its kernel, or None for `TransposeRunsCall`.
    down: int
    across: int


def _side(size: Size, most: int) -> int:
    """Return a tile's side: the most that fits, or half of that if it would overlap much less.

    A variable size takes a short side, since a size under the tile's gets no shuffles at all.
    """
    if not isinstance(size, int):
        return min(most, 8)
    if size <= most:
        return floor_power(size)
    half = most // 2
    return half if ceil_div(size, half) * half <= 0.8 * ceil_div(size, most) * most else most


def needs_tiles(run: Size, across: Size) -> bool:
    """Whether a transpose with `across` runs in a line should copy several lines together."""
    nbytes = fixed_or(run, WIDEST_PIECE)
    is_long_line = not isinstance(across, int) or across > _CACHED_RUNS
    return nbytes <= _SHORT_RUN or (nbytes < WIDEST_PIECE and is_long_line)


def special_tile(
    run: int, down: Size, across: Size, source_step: Size, target_stride: Size
) -> Tile | None:
    """Return a tile for `down` lines of `across` runs, unless shuffles of squares suit them best.

    The strides are a `StridedCall`'s.
    """
    if run not in _LARGEST_TILES:
        lines = fixed_or(down, _LINES_TOGETHER)  # Even tiles leave the last one little to overlap.
        return Tile(None, ceil_div(lines, ceil_div(lines, _LINES_TOGETHER)), 1)
    if run in (1, 2, 4):
        pixels = _PLANE_BYTES // run
        lines, columns = fixed_or(down, pixels), fixed_or(across, pixels)
        if lines <= _MAX_DEINTERLEAVED < columns and provably(source_step == lines * run):
            return Tile(DeinterleaveCall, lines, _side(across, pixels))
        is_narrow = columns <= _MAX_INTERLEAVED and lines > max(columns, _MAX_DEINTERLEAVED)
        if is_narrow and provably(target_stride == columns * run):
            return Tile(InterleavePlanesCall, _side(down, pixels), columns)
    return None


def square_tile(run: int, down: Size, across: Size, source_step: Size, target_stride: Size) -> Tile:
    """Return the tile of the general transpose, for runs that have no `special_tile`."""
    tallest, widest = _LARGEST_TILES[run]
    evicts_reads = provably(source_step % (2 * _CONFLICTING_STRIDE) == 0)
    per_line, rest = divmod(ALIGNMENT, run)
    fills_lines = not rest and provably(down >= per_line)
    overlaps_little = _side(fixed_or(down, per_line), per_line) == per_line
    evicts_writes = run >= 4 and provably(target_stride % _CONFLICTING_STRIDE == 0)
    overfills_a_set = _side(across, widest) + evicts_writes > _CACHE_WAYS
    if evicts_reads and fills_lines and overlaps_little and overfills_a_set:
        return Tile(StagedTransposeCall, per_line, _side(across, widest))
    if evicts_writes:
        tallest = widest = _CACHE_WAYS
    if run == 1 and provably(source_step % (_CONFLICTING_STRIDE // 2) == 0):
        tallest = ALIGNMENT  # A source line is evicted before the next tile, so use all of it now.
    return Tile(TransposeCall, _side(down, tallest), _side(across, widest))
