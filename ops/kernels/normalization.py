"""Functions of whole rows. Each is written once, for long rows and for groups of short ones."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

import numpy as np

from ..model import INT32, INT64
from ..simd.portable import Isa
from ..simd.tile import Arguments, LoopNest, tile
from ..simd.vector import (
    Pointer,
    Value,
    concatenate,
    maximum,
    minimum,
    repeat,
    select,
    vector,
)
from . import fixed_point
from .mapping import store_row
from .transcendental import exp_of_negative

Function = Callable[[Value], Value]


class LongRow:
    """One row, in vectors of which the last overlaps. Its reductions are scalars."""

    def __init__(self, width: Value, lanes: int) -> None:
        self.width, self.lanes = width, lanes

    def _across_lanes(self, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        while value.lanes > 1:
            value = combine(*value.pieces(value.lanes // 2))
        return value[0]

    def maximum(self, source: Pointer) -> Value:
        def step(index: Value, best: Value) -> Value:
            return maximum(best, (source + index * self.lanes).load(self.lanes))

        ending = (source + (self.width - self.lanes)).load(self.lanes)
        return self._across_lanes(repeat(self.width / self.lanes, step, ending), maximum)

    def sum(
        self,
        source: Pointer,
        function: Function,
        keep: Pointer | None = None,
        term: Function = lambda x: x,
    ) -> Value:
        """The sum of `term(function(x))`. The function's results also go to `keep`."""

        def visit(at: Value) -> Value:
            value = function((source + at).load(self.lanes))
            if keep:
                (keep + at).store(value)
            return term(value)

        ending, left_over = visit(self.width - self.lanes), (self.width % self.lanes).astype(INT32)
        ending = select(vector(range(self.lanes)[::-1], INT32) < left_over, ending, 0)
        totals = repeat(
            self.width / self.lanes, lambda n, sums: sums + visit(n * self.lanes), ending
        )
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
        term: Function = lambda x: x,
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


def _softmax(isa: Isa, args: Arguments, row: Row, source: Pointer, target: Pointer) -> None:
    peak = row.maximum(source)
    inverse = 1 / row.sum(source, lambda x: exp_of_negative(isa, (x - peak) * args.beta), target)
    row.map(target, lambda power: power * inverse, target)


def _look_up(table: Pointer, indices: Value) -> Value:
    return concatenate([(table + indices[lane]).load(1) for lane in range(indices.lanes)])


def _sum_of_powers(args: Arguments, row: Row, source: Pointer, peak: Value) -> Value:
    """In Q12.19, saturated. The powers stay in `scratch`."""
    total = row.sum(
        source,
        lambda x: _look_up(args.powers, (peak - x).view("uint8")),
        args.scratch,
        lambda power: ((power.view("uint32") + (1 << 11)) >> 12).astype(INT64),
    )
    return minimum(total, fixed_point.INT32_MAX).astype(INT32)


def _above_lowest(isa: Isa, steps: Value, target: Pointer) -> Value:
    return isa.saturate_to_bytes([steps], None) + -int(np.iinfo(target.dtype).min)


def _quantized_softmax(
    isa: Isa, args: Arguments, row: Row, source: Pointer, target: Pointer
) -> None:
    total = _sum_of_powers(args, row, source, row.maximum(source))
    inverse, shift = fixed_point.reciprocal(isa, total)
    # From Q0.31 over Q12.19 to 8 fractional bits, keeping one more to round with.
    shift = minimum(shift + (31 - 19 - 8 - 1), 31)

    def probability(power: Value) -> Value:
        return _above_lowest(
            isa, ((fixed_point.times(isa, power, inverse) >> shift) + 1) >> 1, target
        )

    row.map(args.scratch, probability, target)


_FUNCTIONS = {"softmax": _softmax, "quantized_softmax": _quantized_softmax}


def rows(isa: Isa, function: str, short: int, lanes: int) -> LoopNest:
    """`short` is the width, if rows go side by side. Then there are at least `lanes` of them."""
    group = lanes if short else 1

    @tile
    def normalize(args: Arguments, first_row: Value) -> None:
        row = ShortRows(short, lanes) if short else LongRow(args.width, lanes)
        start = first_row * args.width
        _FUNCTIONS[function](isa, args, row, args.source + start, args.target + start)

    def nest(args: Arguments) -> None:
        for first_row in range(0, args.rows, group):
            normalize(args, min(first_row, args.rows - group))

    return nest
