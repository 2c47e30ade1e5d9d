"""Functions of whole rows. Each is written once, for long rows and for groups of short ones."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from ..core.elements import FLOAT32, INT8, INT16, INT32, INT64, UINT32, is_quantized, limits
from ..signatures.reducing import STAGGERED_ELEMENTS, NormalizeCall
from ..simd.loops import cover, quotient, repeat_if_any
from ..simd.portable import Isa
from ..simd.tile import LoopNest, tile
from ..simd.vector import (
    Pointer,
    Value,
    concatenate,
    math,
    maximum,
    minimum,
    on_stack,
    repeat,
    scalar,
    select,
    vector,
)
from . import fixed_point
from .curves import along
from .mapping import store_row
from .transcendental import decay, exp, exp_of_negative, natural_log

Function = Callable[[Value], Value]
_STAGGERED_ROWS = 16


def _same(value: Value) -> Value:
    return value


class LongRow:
    """One row, of a vector or more. Its last vector overlaps, and its reductions are scalars."""

    def __init__(self, isa: Isa, width: Value, lanes: int) -> None:
        self.isa, self.width, self.lanes = isa, width, lanes
        self.leading = (width - 1) / lanes  # vectors before the last

    def _across_lanes(self, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        while value.lanes > 1:
            value = combine(*value.pieces(value.lanes // 2))
        return value[0]

    def maximum(self, source: Pointer) -> Value:
        # Whichever is one instruction. They differ on a NaN, which spoils the whole row anyway.
        has_fmax = self.isa.tier.is_arm and not is_quantized(source.dtype)
        larger: Callable[..., Value] = partial(math, "maximum") if has_fmax else maximum

        def step(index: Value, best: Value) -> Value:
            return larger(best, (source + index * self.lanes).load(self.lanes))

        ending = (source + (self.width - self.lanes)).load(self.lanes)
        return self._across_lanes(repeat_if_any(self.leading, step, ending), larger)

    def sum(
        self,
        source: Pointer,
        function: Function,
        keep: Pointer | None = None,
        term: Function = _same,
    ) -> Value:
        """The sum of `term(function(x))`. The function's results also go to `keep`."""

        def step(index: Value, totals: Value) -> Any:
            value = function((source + index * self.lanes).load(self.lanes))
            if keep:
                (keep + index * self.lanes).store(value)
            return totals + term(value)

        unseen = (self.width - self.leading * self.lanes).astype(INT32)
        is_unseen = vector(range(self.lanes)[::-1], INT32) < unseen
        ending = function((source + (self.width - self.lanes)).load(self.lanes))
        totals = repeat_if_any(self.leading, step, select(is_unseen, term(ending), 0))
        if keep:  # only now, since it overlaps the others and `keep` may be the source
            (keep + (self.width - self.lanes)).store(ending)
        return self._across_lanes(totals, Value.__add__)

    def map(self, source: Pointer, function: Function, target: Pointer) -> None:
        store_row(
            target, self.width, self.lanes, lambda at: function((source + at).load(self.lanes))
        )


class ShortRows:
    """A row in each lane, and a vector for each column. Its reductions are vectors."""

    def __init__(self, width: int, lanes: int) -> None:
        self.width, self.lanes = width, lanes
        self._kept: dict[Pointer, list[Value]] = {}

    def _columns(self, source: Pointer) -> list[Value]:
        if source not in self._kept:
            whole = source.load(self.width * self.lanes)
            self._kept[source] = [whole[column :: self.width] for column in range(self.width)]
        return self._kept[source]

    def maximum(self, source: Pointer) -> Value:
        return reduce(maximum, self._columns(source))

    def sum(
        self,
        source: Pointer,
        function: Function,
        keep: Pointer | None = None,
        term: Function = _same,
    ) -> Value:
        values = [function(column) for column in self._columns(source)]
        if keep:
            self._kept[keep] = values
        return reduce(Value.__add__, map(term, values))

    def map(self, source: Pointer, function: Function, target: Pointer) -> None:
        joined = concatenate([function(column) for column in self._columns(source)])
        order = [at % self.width * self.lanes + at // self.width for at in range(joined.lanes)]
        target.store(joined.shuffle(order))


Row = LongRow | ShortRows


def _softmax_phases(isa: Isa, args: NormalizeCall, row: Row) -> list[Callable[..., Any]]:
    """Each takes a row's source and target, and what the one before gave."""

    def exponentiate(source: Pointer, target: Pointer, peak: Value) -> Any:
        return 1 / row.sum(source, lambda x: decay(isa, x - peak, args.beta), target)

    return [
        lambda source, target, _: row.maximum(source),
        exponentiate,
        lambda source, target, inverse: row.map(target, lambda power: power * inverse, target),
    ]


def _softmax(isa: Isa, args: NormalizeCall, row: Row, source: Pointer, target: Pointer) -> None:
    result = None
    for phase in _softmax_phases(isa, args, row):
        result = phase(source, target, result)


def _look_up(table: Pointer, indices: Value) -> Value:
    return concatenate([(table + indices[lane]).load(1) for lane in range(indices.lanes)])


def _sum_of_powers(args: NormalizeCall, row: Row, source: Pointer, peak: Value) -> Value:
    """In Q12.19, saturated. The powers stay in `scratch`, if there is one."""
    powers = args.powers
    assert powers
    return _total(
        row, source, lambda x: _look_up(powers, (x - peak - 1).view("uint8")), args.scratch
    )


def _total(row: Row, source: Pointer, power: Function, keep: Pointer | None = None) -> Value:
    total = row.sum(source, power, keep, lambda x: (x.view(UINT32) + (1 << 11) >> 12).astype(INT64))
    return minimum(total, fixed_point.INT32_MAX).astype(INT32)


def _above_lowest(isa: Isa, levels: Value, target: Pointer) -> Value:
    if target.dtype == INT16:
        return isa.to_shorts([levels + limits(INT16)[0]], None, None)
    return isa.saturate_to_bytes([levels], None) + (128 if target.dtype == INT8 else 0)


def _dividing_by(isa: Isa, total: Value, target: Pointer) -> tuple[Value, Value]:
    """The multiplier and the shift from a power to its probability."""
    inverse, shift = fixed_point.reciprocal(isa, total)
    # From Q0.31 over Q12.19 to the output's bits, keeping one more to round with.
    return inverse, minimum(shift + (31 - 19 - 8 * target.dtype.itemsize - 1), 31)


def _probability(isa: Isa, target: Pointer, inverse: Value, shift: Value, power: Value) -> Value:
    return _above_lowest(isa, ((fixed_point.times(isa, power, inverse) >> shift) + 1) >> 1, target)


def _quantized_softmax(
    isa: Isa, args: NormalizeCall, row: Row, source: Pointer, target: Pointer
) -> None:
    total = _sum_of_powers(args, row, source, row.maximum(source))
    assert args.scratch
    row.map(
        args.scratch, partial(_probability, isa, target, *_dividing_by(isa, total, target)), target
    )


def _short_softmax(
    isa: Isa, args: NormalizeCall, row: Row, source: Pointer, target: Pointer
) -> None:
    """The exponentials wait in the target, in Q15."""
    powers, reciprocals, peak = args.powers, args.reciprocals, row.maximum(source).astype(INT32)
    assert powers and reciprocals

    def on_curve(curve: Pointer, position: Value) -> Value:
        return along(isa, curve, isa.to_shorts([position], None, None))

    def power(x: Value) -> Value:
        factor = (v.astype(INT32).splat(x.lanes) for v in (args.multiplier, args.left, args.right))
        return on_curve(powers, isa.rescale(x.astype(INT32) - peak, *factor) + limits(INT16)[1])

    total = row.sum(source, power, target, lambda x: x.astype(INT32))
    zeros = maximum(fixed_point.leading_zeros(total), 1)
    one_to_two = ((total << zeros - 1).view(UINT32) + (1 << 13) >> 14).view(INT32)  # in Q16
    inverse = on_curve(reciprocals, (one_to_two - (3 << 15)).splat(1)).astype(INT32)
    inverse, shift = inverse if total.lanes else inverse[0], 31 - zeros

    def probability(x: Value) -> Value:
        return isa.to_shorts([x.astype(INT32) * inverse + (1 << shift - 1) >> shift], None, None)

    row.map(target, probability, target)


def _log_softmax(isa: Isa, args: NormalizeCall, row: Row, source: Pointer, target: Pointer) -> None:
    peak = row.maximum(source)
    log_sum = natural_log(row.sum(source, lambda x: exp_of_negative(isa, x - peak)))
    row.map(source, lambda x: x - peak - log_sum, target)


def _quantized_log_softmax(
    isa: Isa, args: NormalizeCall, row: Row, source: Pointer, target: Pointer
) -> None:
    peak = row.maximum(source)
    log_sum = fixed_point.logarithm(isa, _sum_of_powers(args, row, source, peak))
    # Differences at or below the cutoff would take the result out of Q5.26.
    inverse = (value.astype(INT32) for value in (args.inverse, args.inverse_exponent))
    cutoff = fixed_point.rescale(isa, log_sum - fixed_point.INT32_MAX - 1, *inverse)
    cutoff = maximum(cutoff, -args.reach.astype(INT32))

    def log_probability(x: Value) -> Value:
        difference = x.astype(INT32) - peak.astype(INT32)
        shifted = difference << args.left.astype(INT32)
        exponent = fixed_point.times(isa, shifted, args.multiplier.astype(INT32))
        levels = fixed_point.shift_down(isa, exponent - log_sum, 26 - 4) + 255
        return _above_lowest(isa, select(difference > cutoff, levels, 0), target)

    row.map(source, log_probability, target)


def _l2_norm(isa: Isa, args: NormalizeCall, row: Row, source: Pointer, target: Pointer) -> None:
    norm = maximum(math("sqrt", row.sum(source, lambda x: x * x)), 1e-6)
    row.map(source, lambda x: x / norm, target)


def _quantized_l2_norm(
    isa: Isa, args: NormalizeCall, row: Row, source: Pointer, target: Pointer
) -> None:
    def centred(x: Value) -> Value:
        return x.astype(INT32) - args.zero_point.astype(INT32)

    squares = row.sum(source, centred, term=lambda x: x * x)
    multiplier, right = fixed_point.inverse_square_root(isa, squares)
    # The reference scales by 128 at different points for the two types, so they round differently.
    early = 0 if source.dtype == INT8 else 7

    def normalized(x: Value) -> Value:
        levels = fixed_point.rescale(isa, centred(x) << early, multiplier, 7 - early - right)
        return _above_lowest(isa, levels + 128, target)

    row.map(source, normalized, target)


def _local_response(
    isa: Isa, args: NormalizeCall, row: LongRow, source: Pointer, target: Pointer
) -> None:
    scratch = args.scratch
    assert scratch
    squares, zero = scratch + args.radius, scalar(0, FLOAT32)

    def clear_margins(index: Value, _: None) -> None:
        (scratch + index).store(zero)
        (squares + row.width + index).store(zero)

    def normalized(at: Value) -> Value:
        def add(tap: Value, total: Value) -> Value:
            return total + (scratch + at + tap).load(row.lanes)

        base = repeat(2 * args.radius + 1, add, zero.splat(row.lanes)) + args.bias
        return (source + at).load(row.lanes) * exp(isa, natural_log(base) * -args.beta)

    repeat(args.radius + 1, clear_margins)
    row.map(source, lambda x: x * x * args.alpha, squares)
    store_row(target, row.width, row.lanes, normalized)


_FUNCTIONS: dict[str, Callable[..., None]] = {
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "l2_norm": _l2_norm,
    "local_response": _local_response,
    "quantized_softmax": _quantized_softmax,
    "short_softmax": _short_softmax,
    "quantized_log_softmax": _quantized_log_softmax,
    "quantized_l2_norm": _quantized_l2_norm,
}


def _staggered_softmax(isa: Isa, lanes: int) -> LoopNest:
    """Each phase waits for a reduction. So several rows go through one phase before the next."""

    @tile
    def normalize(args: NormalizeCall, first_row: Value, count: Value) -> None:
        results = on_stack(FLOAT32, _STAGGERED_ROWS)

        def apply(phase: Callable[..., Any], number: Value, _: None) -> None:
            start = (first_row + number) * args.width
            result = phase(args.source + start, args.target + start, results[number])
            if result is not None:
                (results + number).store(result)

        for phase in _softmax_phases(isa, args, LongRow(isa, args.width, lanes)):
            repeat(count, partial(apply, phase))

    return _in_groups(normalize)


def _staggered_quantized_softmax(isa: Isa, lanes: int) -> LoopNest:
    """Likewise, and the rows of a group share one vector's long chain of a reciprocal."""

    @tile
    def normalize(args: NormalizeCall, first_row: Value, count: Value) -> None:
        row, powers, scratch = LongRow(isa, args.width, lanes), args.powers, args.scratch
        peaks, totals, inverses, shifts = (on_stack(INT32, _STAGGERED_ROWS) for _ in range(4))
        sources, targets = (rows + first_row * args.width for rows in (args.source, args.target))
        assert powers and scratch

        def find_peak(number: Value, _: None) -> None:
            (peaks + number).store(row.maximum(sources + number * args.width).astype(INT32))

        def exponentiate(number: Value, _: None) -> None:
            # Indices that come straight from memory are cheaper than lanes of a vector.
            source, kept = sources + number * args.width, scratch + number * args.width
            at_zero = (powers + (255 - peaks[number])).disguised()

            def look_up(start: Value) -> None:
                levels, into = (source + start).disguised(), (kept + start).disguised()
                for first in range(0, lanes, 4):
                    places = range(first, min(first + 4, lanes))
                    for at, power in [(at, at_zero[levels[at]]) for at in places]:
                        (into + at).store(power)

            cover(args.width, lanes, look_up)

        def add_up(number: Value, _: None) -> None:
            (totals + number).store(_total(row, scratch + number * args.width, _same))

        def divide(number: Value, _: None) -> None:
            probability = partial(_probability, isa, targets, inverses[number], shifts[number])
            row.map(scratch + number * args.width, probability, targets + number * args.width)

        def invert(vector: Value, _: None) -> None:
            at = vector * isa.lanes
            inverse, shift = _dividing_by(isa, (totals + at).load(isa.lanes), targets)
            (inverses + at).store(inverse)
            (shifts + at).store(shift)

        totals.store(scalar(1, INT32).splat(_STAGGERED_ROWS))
        for phase in find_peak, exponentiate, add_up:
            repeat(count, phase)
        repeat(quotient(count + (isa.lanes - 1), isa.lanes), invert)
        repeat(count, divide)

    return _in_groups(normalize)


def _in_groups(normalize: Callable[..., None]) -> LoopNest:
    def nest(args: NormalizeCall) -> None:
        group = min(STAGGERED_ELEMENTS // args.width + 1, _STAGGERED_ROWS)
        for first_row in range(0, args.rows, group):
            normalize(args, first_row, min(group, args.rows - first_row))

    return nest


def rows(isa: Isa, function: str, short: int, lanes: int) -> LoopNest:
    """`short` is the width, if rows go side by side. Then there are at least `lanes` of them."""
    if function == "softmax" and not short:
        return _staggered_softmax(isa, lanes)
    if function == "quantized_softmax" and not short:
        return _staggered_quantized_softmax(isa, lanes)
    group = lanes if short else 1

    @tile
    def normalize(args: NormalizeCall, first_row: Value) -> None:
        row = ShortRows(short, lanes) if short else LongRow(isa, args.width, lanes)
        start = first_row * args.width
        _FUNCTIONS[function](isa, args, row, args.source + start, args.target + start)

    def nest(args: NormalizeCall) -> None:
        for first_row in range(0, args.rows, group):
            normalize(args, min(first_row, args.rows - group))

    return nest
