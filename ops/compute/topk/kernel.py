"""The greatest elements of each row, in order. Of equal ones the earlier comes first.

One pass finds a bar that enough elements reach, and a second collects those. They are seldom many
more than wanted, and counting ranks them. Merges keep the worst case at n log k.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...core.elements import FLOAT32, INT32, INT64, DType, limits
from ...simd.loops import across_lanes, quotient, repeat_if_any
from ...simd.portable import Isa
from ...simd.tile import LoopNest, tile, tile_returning
from ...simd.vector import (
    Value,
    call,
    emit,
    llvm_type,
    maximum,
    minimum,
    repeat,
    scalar,
    select,
    vector,
)
from .call import BLOCK, TopCall

_SIGN, _INFINITY_BITS = -(2**31), 0x7F800000
_BLOCK_BITS = np.dtype(f"u{BLOCK // 8}")


def _keys(values: Value, dtype: DType) -> Value:
    """Integers in the same order. A NaN is less than everything, and the zeros are equal."""
    if values.dtype != FLOAT32:
        return values.astype(dtype)
    bits = values.view(INT32)
    magnitude, sign = bits & ~_SIGN, bits >> 31
    return select(magnitude > _INFINITY_BITS, _SIGN, (magnitude ^ sign) - sign)  # type: ignore[no-any-return]


def _value_of(args: TopCall, key: Value) -> Value:
    key, dtype = key.astype(args.keys.dtype), args.source.dtype
    return (abs(key) | key & _SIGN).view(FLOAT32) if dtype == FLOAT32 else key.astype(dtype)


@tile
def _find_peaks(args: TopCall, offset: Value, groups: Value) -> None:
    """The greatest key in each group of evenly spaced elements."""
    row = args.source + offset
    least = scalar(-float("inf") if row.dtype == FLOAT32 else limits(row.dtype)[0], row.dtype)
    iterations = args.length / groups

    def do_block(block: Value, _: None) -> None:
        def step(iteration: Value, peaks: Value) -> Value:
            return maximum(peaks, (row + (iteration * groups + block * BLOCK)).load(BLOCK))

        peaks = repeat(iterations, step, least.splat(BLOCK))
        (args.keys + block * BLOCK).store(_keys(peaks, args.keys.dtype))

    repeat(quotient(groups, BLOCK), do_block)


def _over_peaks(args: TopCall, groups: Value, take: Callable[..., Value], first: Value) -> Any:
    def step(block: Value, state: Value) -> Value:
        return take(state, (args.keys + block * BLOCK).load(BLOCK))

    return repeat(quotient(groups, BLOCK), step, first)


def _extreme_peak(choose: Callable[[Value, Value], Value]) -> Any:
    @tile_returning(INT64)
    def extreme(args: TopCall, groups: Value) -> Value:
        return across_lanes(choose, _over_peaks(args, groups, choose, args.keys.load(BLOCK)))[0]

    return extreme


_least_peak, _greatest_peak = _extreme_peak(minimum), _extreme_peak(maximum)


@tile_returning(INT64)
def _peaks_reaching(args: TopCall, groups: Value, bar: Value) -> Value:
    def take(counts: Value, peaks: Value) -> Value:
        return counts + (peaks >= bar.astype(peaks.dtype)).astype(INT32)  # type: ignore[no-any-return]

    counts = _over_peaks(args, groups, take, scalar(0, INT32).splat(BLOCK))
    return across_lanes(Value.__add__, counts)[0]


@tile_returning(INT64)
def _reaching(args: TopCall, start: Value, bar: Value) -> Value:
    """A bit for each element of a block that is not below the bar."""
    below = (args.source + start).load(BLOCK) < _value_of(args, bar)
    return ~Value(emit().bitcast(below.ir, llvm_type(_BLOCK_BITS)), _BLOCK_BITS)


@tile_returning(INT64)
def _lowest_bit(bits: Value) -> Any:
    return call("llvm.cttz.i64", INT64, 0, bits, scalar(1, bool))


@tile_returning(INT64)
def _note(args: TopCall, offset: Value, place: Value, slot: Value) -> Value:
    """Make an element a candidate, and give its key."""
    key = _keys(args.source[offset + place], args.keys.dtype)
    (args.keys + slot).store(key)
    (args.places + slot).store(place.astype(INT32))
    return key


@tile
def _rank(args: TopCall, start: Value, count: Value) -> None:
    """Sort a run of candidates into the second halves, by counting those that beat each."""
    keys = args.keys + start

    def do_block(block: Value, _: None) -> None:
        first = block * BLOCK
        own, inside = (keys + first).load(BLOCK), minimum(count - first, BLOCK)
        lanes = vector(range(BLOCK), own.dtype)

        def earlier(at: Value, ranks: Value) -> Any:
            return ranks - (own > keys[at]).astype(INT32)

        def among(at: Value, ranks: Value) -> Any:
            other = keys[first + at]
            beaten = (own < other) | (own.equals(other) & (lanes > at.astype(own.dtype)))
            return ranks + beaten.astype(INT32)

        def later(at: Value, ranks: Value) -> Any:
            return ranks + (own < keys[first + BLOCK + at]).astype(INT32)

        ranks = repeat_if_any(first, earlier, first.astype(INT32).splat(BLOCK))
        ranks = repeat_if_any(count - first - BLOCK, later, repeat(inside, among, ranks))
        spare = args.places + (2 * args.room - BLOCK)
        spare.store(ranks)

        def move(lane: Value, _: None) -> None:
            slot = args.room + start + spare[lane].astype(INT64)
            for column in args.keys, args.places:
                (column + slot).store(column[start + first + lane])

        repeat(inside, move)

    repeat(quotient(count + (BLOCK - 1), BLOCK), do_block)


@tile
def _merge(args: TopCall, half: Value, start: Value, run: Value, count: Value) -> None:
    """Two runs into the other halves. Of any run, only as many as are wanted are kept in order."""
    lefts = minimum(count - start, run)
    rights = minimum(count - start - lefts, run)
    left, right, to = half + start, half + start + lefts, args.room - half + start

    def step(at: Value, heads: list[Value]) -> list[Value]:
        first, second = heads
        wins = (args.keys[second] > args.keys[first]) | (first >= left + lefts)
        wins &= second < right + rights
        for column in args.keys, args.places:
            (column + (to + at)).store(column[select(wins, second, first)])
        return [first + (~wins).astype(INT64), second + wins.astype(INT64)]

    repeat(minimum(lefts + rights, args.wanted), step, [left, right])


@tile
def _write(args: TopCall, row: Value, half: Value) -> None:
    def step(at: Value, _: None) -> None:
        place, slot = args.places[half + at], row * args.wanted + at
        (args.values + slot).store(args.source[row * args.length + place.astype(INT64)])
        (args.indices + slot).store(place.astype(args.indices.dtype))

    repeat(args.wanted, step)


def top(isa: Isa) -> LoopNest:
    longest_run = min(48 * isa.lanes, 256)  # beyond which merging is quicker than counting

    def nest(args: TopCall) -> None:
        length, wanted = args.length, args.wanted
        groups = (2 * wanted + BLOCK - 1) // BLOCK * BLOCK
        for row in range(args.rows):
            offset, count = row * length, 0
            if length < 2 * groups:
                count = length
                for place in range(length):
                    _note(args, offset, place, place)
            else:
                _find_peaks(args, offset, groups)
                bar, ceiling = _least_peak(args, groups), _greatest_peak(args, groups)
                while bar < ceiling:
                    middle = (bar >> 1) + (ceiling >> 1) + ((bar | ceiling) & 1)
                    reaching = _peaks_reaching(args, groups, middle)
                    if reaching < wanted:
                        ceiling = middle - 1
                    else:
                        bar = middle
                        if 16 * (reaching - wanted) <= wanted:
                            break
                ties = 0
                for first in range(0, length, BLOCK):
                    start = first if first < length - BLOCK else length - BLOCK
                    bits = _reaching(args, offset + start, bar) >> (first - start)
                    while bits:
                        is_tie = _note(args, offset, first + _lowest_bit(bits), count) == bar
                        ties += is_tie
                        count += 1 - (is_tie & (ties > wanted))
                        bits &= bits - 1

            for start in range(0, count, longest_run):
                _rank(args, start, count - start if count - start < longest_run else longest_run)
            half, run = args.room, longest_run
            while run < count:
                for start in range(0, count, 2 * run):
                    _merge(args, half, start, run, count)
                half, run = args.room - half, 2 * run
            _write(args, row, half)

    return nest
