"""The kernels that transpose.

In the source, the runs of successive lines are adjacent. In the target, the runs of one line are.

Each kernel takes a tile of `down` lines by `across` runs at a time, within the nest of `kernel.py`.
A last tile steps back to overlap the one before it, so no kernel touches a byte outside the copy.
"""

from functools import partial

from ...core.buffers import ALIGNMENT
from ...core.elements import UINT8
from ...simd.loops import cover
from ...simd.portable import Isa
from ...simd.tile import LoopNest
from ...simd.vector import Operand, Pointer, Value, concatenate, interleave, on_stack
from .call import REGISTER_BYTES, StridedCall, TransposeRunsCall
from .kernel import copy_run, over_planes, zipped

_WIDEST_REGISTER = 32  # Stores of 64 bytes would nearly all straddle two cache lines.


def _load_words(source: Pointer, unit: int, count: int, before: int = 0, after: int = 0) -> Value:
    """Load runs of `unit` bytes, one in each lane. A run of 3 bytes takes a lane of 4.

    So many runs `before` and `after` these may be read too, which lets one load fill a register.
    """
    if unit != 3:
        return source.view(f"uint{8 * unit}").load(count)
    spare = count if 3 * max(before, after) >= count else 0
    first = 0 if after >= before else spare
    padded = [first + 3 * run + min(byte, 2) for run in range(count) for byte in range(4)]
    return (source + -first).load(3 * count + spare).shuffle(padded).view("uint32")


def _store_words(target: Pointer, unit: int, words: Value, after: int = 0) -> None:
    """Store what `_load_words` loaded. So many runs `after` these will be written later."""
    if unit == 3:
        order = [at for at in range(4 * words.lanes) if at % 4 < 3]
        spare = words.lanes if 3 * after >= words.lanes else 0
        words = words.view("uint8").shuffle(order + order[-1:] * spare)
    target.view(words.dtype).store(words)


def _spaced(first: Pointer, step: Operand, count: int) -> list[Pointer]:
    """Return evenly spaced addresses.

    Every fourth is opaque, so that the others share three offsets. LLVM would otherwise keep an
    offset for each, and run out of registers.
    """
    if isinstance(step, int):
        return [first + at * step for at in range(count)]
    bases = [first.opaque()]
    while 4 * len(bases) < count:
        bases.append((bases[-1] + 4 * step).opaque())
    return [bases[at // 4] + at % 4 * step for at in range(count)]


def _addresses(
    base: Pointer, step: Operand, table: Pointer | None, first: Operand, count: int
) -> list[Pointer]:
    """Return the addresses of some lines or runs. A table of offsets takes the place of `step`."""
    if table:
        return [base + (table + first)[at] for at in range(count)]
    return _spaced(base + first * step, step, count)


def _transposed(columns: list[Value], side: int) -> list[Value]:
    """Zip columns within each `side` lanes. Short ones are first zipped into whole vectors."""
    while columns[0].lanes < side and len(columns) > 1:
        half = len(columns) // 2
        columns = [interleave(*pair) for pair in zip(columns[:half], columns[half:])]
    return zipped(columns, min(side, columns[0].lanes))


def _staged(starts: list[Pointer]) -> Pointer:
    """Copy a cache line's worth from each of some addresses to the stack."""
    copy = on_stack(UINT8, len(starts) * ALIGNMENT, ALIGNMENT).opaque()
    for at, start in enumerate(starts):
        (copy + at * ALIGNMENT).store(start.load(ALIGNMENT))
    return copy


def _transpose(isa: Isa, unit: int, down: int, across: int, is_staged: bool) -> LoopNest:
    """Build the transpose that shuffles squares of 128-bit vectors.

    A wider register holds such a vector from each of two squares that lie side by side.
    """
    side = REGISTER_BYTES // (4 if unit == 3 else unit)
    lanes, columns = min(down, side), min(across, side)
    fitting = min(4 * isa.lanes, _WIDEST_REGISTER) // REGISTER_BYTES
    squares = min(fitting, across // columns) if lanes == side and unit != 3 else 1

    def copy_squares(loaded: list[Value], lines: list[Pointer], left: int) -> None:
        parts = _transposed([concatenate(loaded[at::columns]) for at in range(columns)], side)
        if squares == 1:
            parts = [row for part in parts for row in part.pieces(columns)]
        for line, row in zip(lines, parts, strict=True):
            _store_words(line + left * unit, unit, row, after=across - left - row.lanes)

    def copy_lines(height: int, args: StridedCall, source: Pointer, target: Pointer) -> None:
        def copy_tile(x: Value) -> None:
            step: Operand = args.source_step
            start, table = source + x * step, args.run_offsets and args.run_offsets + x
            if is_staged and height == down:
                start = _staged(_addresses(start, step, table, 0, across))
                step, table = ALIGNMENT, None
            for top in range(0, height, lanes):
                corner = target + x * unit
                lines = _addresses(corner, args.target_stride, args.line_offsets, top, lanes)
                for left in range(0, across, squares * columns):
                    starts = _addresses(start + top * unit, step, table, left, squares * columns)
                    below = height - top - lanes
                    loaded = [_load_words(each, unit, lanes, top, below) for each in starts]
                    copy_squares(loaded, lines, left)

        cover(args.width, across, copy_tile)

    row_of_squares = (lanes, partial(copy_lines, lanes)) if lanes < down else None
    return over_planes(down, partial(copy_lines, down), row_of_squares)


def transpose(isa: Isa, unit: int, down: int, across: int) -> LoopNest:
    return _transpose(isa, unit, down, across, is_staged=False)


def staged_transpose(isa: Isa, unit: int, down: int, across: int) -> LoopNest:
    return _transpose(isa, unit, down, across, is_staged=True)


def deinterleave(isa: Isa, unit: int, down: int, across: int) -> LoopNest:
    """Build the transpose of a dense source that has just `down` lines."""

    def copy_lines(args: StridedCall, source: Pointer, target: Pointer) -> None:
        def copy_tile(x: Value) -> None:
            loaded = _load_words(source + x * (down * unit), unit, across * down)
            for y in range(down):
                _store_words(target + (y * args.target_stride + x * unit), unit, loaded[y::down])

        cover(args.width, across, copy_tile)

    return over_planes(down, copy_lines)


def interleave_planes(isa: Isa, unit: int, down: int, across: int) -> LoopNest:
    """Build the transpose to a dense target, whose lines have just `across` runs."""

    def copy_lines(args: StridedCall, source: Pointer, target: Pointer) -> None:
        columns = [_load_words(source + x * args.source_step, unit, down) for x in range(across)]
        order = [x * down + y for y in range(down) for x in range(across)]
        _store_words(target, unit, concatenate(columns).shuffle(order))

    return over_planes(down, copy_lines)


def transpose_runs(isa: Isa, piece: int, pieces: int, down: int) -> LoopNest:
    """Build the transpose of runs that suit no shuffle. It reads `down` neighbours together."""

    def copy_lines(args: TransposeRunsCall, source: Pointer, target: Pointer) -> None:
        def copy_column(x: Value) -> None:
            for y in range(down):
                start = source + (x * args.source_step + y * args.run)
                into = target + (y * args.target_stride + x * args.run)
                copy_run(isa, start, into, args.run, piece, pieces)

        cover(args.width, 1, copy_column)

    return over_planes(down, copy_lines)
