"""Depthwise convolution over a ring of interleaved rows. `ops.depthwise` explains the layout."""

from typing import Any

from ..model import INT16, INT64, UINT8
from ..scaling import Rounding
from ..simd.portable import Grid, Isa
from ..simd.tile import Arguments, LoopNest, tile
from ..simd.vector import Pointer, Value, interleave, minimum, repeat, scalar, select, when
from ..step import ceil_div
from ..tiers import Dot
from .epilogue import store_tile
from .staging import convert

_HELD_TAPS = 5  # weights that stay in registers while the columns pass by
_MOST_UNROLLED_TAPS = 15


def depthwise(
    isa: Isa,
    dot: Dot,
    pixels: int,
    width: int,
    taps: int,
    stride: int,
    dilation: int,
    advance: int,
    passes: int,
    layers: int,
    rounding: Rounding,
) -> LoopNest:
    """Tiles of `pixels` by `width` channels, from `passes` word rows of `taps` columns."""
    multiplier, vectors = isa.multiplier(dot), ceil_div(width, isa.lanes)
    lanes = vectors * isa.lanes
    column_size = lanes * dot.depth
    pass_size = layers * taps * column_size
    pass_step = dot.depth // advance
    slots = (passes - 1) * pass_step + 1
    together = 2 if isa.tier.is_arm else 1  # vectors that one paired load brings

    def word_row(args: Arguments, number: Value) -> Pointer:
        slot = (number.view("uint64") % slots).view(INT64)
        return args.ring + slot * args.span * column_size

    def store_words(args: Arguments, rows: list[Pointer], target: Pointer) -> None:
        for start in range(0, lanes, 16):
            loaded = [(row + start).load(min(16, lanes - start)) for row in rows]
            if dot.is_bytewise and loaded[0].dtype != dot.activation:
                loaded = [convert(values, args.offset, dot.activation) for values in loaded]
            words = _interleave_rows(loaded)
            if not dot.is_bytewise:
                words = convert(words, args.offset, dot.activation)
            (target + start * dot.depth).store(words)

    @tile
    def pad_column(args: Arguments, slot: Value, column: Value) -> None:
        target = args.ring + (slot * args.span + column) * column_size
        zero = convert(args.blank_row.load(), args.offset, dot.activation)
        target.store(zero.splat(column_size))

    @tile
    def stage_row(args: Arguments, channel: Value, number: Value) -> None:
        rows = []
        for lane in range(dot.depth):
            y = args.top + number * advance + lane
            exists = (y >= 0) & (y < args.bottom)
            rows.append(
                select(exists, args.source + y * args.source_pitch + channel, args.blank_row)
            )
        target = word_row(args, number) + args.left * column_size

        def column(x: Value, _: None) -> None:
            store_words(args, [row + x * args.channels for row in rows], target + x * column_size)

        with when(args.inside > 0):
            repeat(args.inside, column)

    def accumulate_pass(totals: Grid, words: Pointer, weights: Pointer) -> Grid:
        totals, vector_size = [list(row) for row in totals], isa.lanes * dot.depth
        terms = [(tap, layer * taps + tap) for tap in range(taps) for layer in range(layers)]
        held_terms = _HELD_TAPS if layers == 1 else 6
        for first in range(0, vectors, together):
            count, at = min(together, vectors - first), first * vector_size
            for start in range(0, len(terms), held_terms):
                uses: dict[int, list[tuple[int, list[Value]]]] = {}
                for tap, position in terms[start : start + held_terms]:
                    held = multiplier.load(weights + position * column_size + at, count)
                    for x in range(pixels):
                        uses.setdefault(x * stride + tap * dilation, []).append((x, held))
                for column in sorted(uses):
                    loaded = multiplier.load(words + column * column_size + at, count)
                    for x, held in uses[column]:
                        for vector, pair in enumerate(zip(loaded, held), first):
                            totals[x][vector] = multiplier.accumulate(totals[x][vector], *pair)
        return totals

    @tile
    def convolve_row(args: Arguments, block: Value, channel: Value, row: Value) -> None:
        top = row * args.row_step
        first, lane = top >> (advance.bit_length() - 1), block * lanes
        weights = args.weights + (block * advance + (top & (advance - 1))) * (passes * pass_size)
        corner = row * args.target_pitch + channel
        unrolled = passes * taps <= _MOST_UNROLLED_TAPS
        sources = [word_row(args, first + n * pass_step) for n in range(passes * unrolled)]

        def convolve_tile(index: Value, _: None) -> None:
            # The last tile steps back to stay whole.
            x = minimum(index * pixels, args.outputs - pixels)
            skipped = x * (stride * column_size)
            totals = multiplier.copies(args.bias + lane, vectors, pixels)

            def one_pass(number: Value, totals: Grid) -> Any:
                words = word_row(args, first + number * pass_step) + skipped
                return accumulate_pass(totals, words, weights + number * pass_size)

            for number, source in enumerate(sources):
                totals = accumulate_pass(totals, source + skipped, weights + number * pass_size)
            if not unrolled:
                totals = repeat(scalar(passes, INT64), one_pass, totals)
            start = corner + x * args.channels
            places = [start + pixel * args.channels for pixel in range(pixels)]
            store_tile(isa, rounding, args, totals, lane, places, width)

        repeat((args.outputs + (pixels - 1)) / pixels, convolve_tile)

    def nest(args: Arguments) -> None:
        for slot in range(slots):
            for gap in range(args.span - args.inside):
                pad_column(args, slot, gap if gap < args.left else gap + args.inside)
        last = args.channels - width
        for block in range(args.first_block, args.stop_block):
            channel = block * width if block * width < last else last
            staged = 0
            for row in range(args.rows):
                first = row * args.row_step // advance
                if staged < first:
                    staged = first
                while staged < first + slots:
                    stage_row(args, channel, staged)
                    staged += 1
                convolve_row(args, block, channel, row)

    return nest


def _interleave_rows(rows: list[Value]) -> Value:
    """Element i of every row, then element i + 1 of every row."""
    if len(rows) == 1:
        return rows[0]
    if len(rows) == 2:
        return interleave(*rows)
    upper, lower = (interleave(*pair).view(INT16) for pair in (rows[:2], rows[2:]))
    return interleave(upper, lower).view(UINT8).astype(rows[0].dtype)
