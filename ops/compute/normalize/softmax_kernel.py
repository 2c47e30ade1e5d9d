"""SOFTMAX and LOG_SOFTMAX, in floats and in the reference kernels' fixed point.

A row takes three loops: one finds its maximum, one sums the exponentials, and one scales them. Each
loop waits for the reduction before it. So the `grouped_` kernels run one loop over several rows
before they start the next, and the rows' latencies overlap.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ...core.elements import FLOAT32, INT16, INT32, UINT32, limits
from ...simd.byte_tables import look_up_lanes
from ...simd.loops import cover, quotient
from ...simd.math import fixed_point
from ...simd.math.transcendental import decay, exp_of_negative, natural_log
from ...simd.portable import Isa
from ...simd.tile import LoopNest, tile
from ...simd.vector import Pointer, Value, math, maximum, minimum, on_stack, repeat, scalar, select
from ..elementwise.int16_kernel import interpolate
from .call import GROUP_ELEMENTS, NormalizeCall
from .rows_kernel import Function, LongRow, Row, add_lowest, unchanged

# The sums of this many rows fill a whole number of vectors on every tier.
_GROUP_ROWS = 16


def _softmax_phases(isa: Isa, args: NormalizeCall, row: Row) -> list[Callable[..., Any]]:
    """Return the three loops. Each takes a source, a target and the previous loop's result."""

    def exponentiate(source: Pointer, target: Pointer, row_max: Value) -> Any:
        return 1 / row.sum(source, lambda x: decay(isa, x - row_max, args.beta), target)

    return [
        lambda source, target, _: row.maximum(source),
        exponentiate,
        lambda source, target, inverse: row.map(target, lambda power: power * inverse, target),
    ]


def softmax(isa: Isa, args: NormalizeCall, row: Row, source: Pointer, target: Pointer) -> None:
    result = None
    for phase in _softmax_phases(isa, args, row):
        result = phase(source, target, result)


def _sum_of_powers(args: NormalizeCall, row: Row, source: Pointer, row_max: Value) -> Value:
    """Return the sum of an 8-bit row's exponentials. They are also stored in any `scratch`."""
    exp_table = args.exp_table
    assert exp_table
    # The index wraps to 255 minus the distance below the maximum.
    return _saturating_sum(
        row,
        source,
        lambda x: look_up_lanes(exp_table, (x - row_max - 1).view("uint8")),
        args.scratch,
    )


def _saturating_sum(
    row: Row, source: Pointer, power: Function, keep: Pointer | None = None
) -> Value:
    """Sum exponentials that are in Q0.31. The result is in Q12.19, and saturates."""

    def term(power: Value) -> Value:
        return power.view(UINT32) + (1 << 11) >> 12  # type: ignore[no-any-return]

    total = row.sum(source, power, keep, term, partial(math, "uadd.sat"))
    return minimum(total, fixed_point.INT32_MAX).view(INT32)


def _reciprocal(isa: Isa, total: Value, target: Pointer) -> tuple[Value, Value]:
    """Return the multiplier and the right shift that turn an exponential into a probability."""
    inverse, shift = fixed_point.reciprocal(isa, total)
    # The shift takes Q0.31 over Q12.19 to the output's bits, and keeps one more for rounding.
    return inverse, minimum(shift + (31 - 19 - 8 * target.dtype.itemsize - 1), 31)


def _probability(isa: Isa, target: Pointer, inverse: Value, shift: Value, power: Value) -> Value:
    doubled = fixed_point.times(isa, power, inverse) >> shift
    return add_lowest(isa, fixed_point.shift_half_up(isa, doubled, scalar(1, INT32)), target)


def quantized_softmax(
    isa: Isa, args: NormalizeCall, row: Row, source: Pointer, target: Pointer
) -> None:
    total = _sum_of_powers(args, row, source, row.maximum(source))
    assert args.scratch
    row.map(
        args.scratch, partial(_probability, isa, target, *_reciprocal(isa, total, target)), target
    )


def int16_softmax(
    isa: Isa, args: NormalizeCall, row: Row, source: Pointer, target: Pointer
) -> None:
    """Compute an int16 softmax. The target holds the Q15 exponentials until they are scaled."""
    exp_table = args.exp_table
    reciprocals = args.reciprocals
    row_max = row.maximum(source).astype(INT32)
    assert exp_table and reciprocals

    def look_up_table(table: Pointer, position: Value) -> Value:
        return interpolate(isa, table, isa.to_shorts([position], None, None))

    def power(x: Value) -> Value:
        factor = (v.astype(INT32).splat(x.lanes) for v in (args.multiplier, args.left, args.right))
        return look_up_table(
            exp_table, isa.rescale(x.astype(INT32) - row_max, *factor) + limits(INT16)[1]
        )

    total = row.sum(source, power, target, lambda x: x.astype(INT32))
    zeros = maximum(fixed_point.leading_zeros(total), 1)
    # The sum is normalized to between 1 and 2 in Q16. Less 1.5, it spans the table's int16 inputs.
    one_to_two = ((total << zeros - 1).view(UINT32) + (1 << 13) >> 14).view(INT32)
    inverse = look_up_table(reciprocals, (one_to_two - (3 << 15)).splat(1)).astype(INT32)
    if not total.lanes:  # A long row's sum is a scalar.
        inverse = inverse[0]
    shift = 31 - zeros

    def probability(x: Value) -> Value:
        return isa.to_shorts([x.astype(INT32) * inverse + (1 << shift - 1) >> shift], None, None)

    row.map(target, probability, target)


def log_softmax(isa: Isa, args: NormalizeCall, row: Row, source: Pointer, target: Pointer) -> None:
    row_max = row.maximum(source)
    log_sum = natural_log(row.sum(source, lambda x: exp_of_negative(isa, x - row_max)))
    row.map(source, lambda x: x - row_max - log_sum, target)


def quantized_log_softmax(
    isa: Isa, args: NormalizeCall, row: Row, source: Pointer, target: Pointer
) -> None:
    row_max = row.maximum(source)
    log_sum = fixed_point.logarithm(isa, _sum_of_powers(args, row, source, row_max))
    # Differences at or below the cutoff would take the result out of Q5.26.
    inverse = (value.astype(INT32) for value in (args.inverse, args.inverse_exponent))
    cutoff = fixed_point.rescale(isa, log_sum - fixed_point.INT32_MAX - 1, *inverse)
    cutoff = maximum(cutoff, -args.input_radius.astype(INT32))

    def log_probability(x: Value) -> Value:
        difference = x.astype(INT32) - row_max.astype(INT32)
        shifted = difference << args.left.astype(INT32)
        exponent = fixed_point.times(isa, shifted, args.multiplier.astype(INT32))
        # Q5.26 becomes the output's scale of 2**-4, at which a logarithm of 0 is the highest byte.
        quantized = fixed_point.shift_down(isa, exponent - log_sum, 26 - 4) + 255
        return add_lowest(isa, select(difference > cutoff, quantized, 0), target)

    row.map(source, log_probability, target)


def grouped_softmax(isa: Isa, lanes: int) -> LoopNest:
    """Build the float softmax for long rows."""

    @tile
    def normalize(args: NormalizeCall, first_row: Value, count: Value) -> None:
        results = on_stack(FLOAT32, _GROUP_ROWS)

        def apply(phase: Callable[..., Any], number: Value, _: None) -> None:
            start = (first_row + number) * args.width
            result = phase(args.source + start, args.target + start, results[number])
            if result is not None:
                (results + number).store(result)

        for phase in _softmax_phases(isa, args, LongRow(isa, args.width, lanes)):
            repeat(count, partial(apply, phase))

    return _in_groups(normalize)


def grouped_quantized_softmax(isa: Isa, lanes: int) -> LoopNest:
    """Build the 8-bit softmax for long rows.

    The reciprocal is a long chain of instructions, so a group's rows share it, one in each lane.
    """

    @tile
    def normalize(args: NormalizeCall, first_row: Value, count: Value) -> None:
        row = LongRow(isa, args.width, lanes)
        exp_table = args.exp_table
        scratch = args.scratch
        maxima, sums, inverses, shifts = (on_stack(INT32, _GROUP_ROWS) for _ in range(4))
        sources, targets = (rows + first_row * args.width for rows in (args.source, args.target))
        assert exp_table and scratch

        def find_max(number: Value, _: None) -> None:
            (maxima + number).store(row.maximum(sources + number * args.width).astype(INT32))

        def exponentiate(number: Value, _: None) -> None:
            # It is cheaper to load each index from memory than to extract it from a vector.
            source, kept = sources + number * args.width, scratch + number * args.width
            # `at_zero` is the entry for an input of 0, so the inputs themselves index from it.
            at_zero = (exp_table + (255 - maxima[number])).opaque()

            def look_up(start: Value) -> None:
                quantized, into = (source + start).opaque(), (kept + start).opaque()
                for first in range(0, lanes, 4):
                    positions = range(first, min(first + 4, lanes))
                    powers = [at_zero[quantized[at]] for at in positions]
                    for at, power in zip(positions, powers):
                        (into + at).store(power)

            cover(args.width, lanes, look_up)

        def add_up(number: Value, _: None) -> None:
            (sums + number).store(_saturating_sum(row, scratch + number * args.width, unchanged))

        def divide(number: Value, _: None) -> None:
            probability = partial(_probability, isa, targets, inverses[number], shifts[number])
            row.map(scratch + number * args.width, probability, targets + number * args.width)

        def invert(index: Value, _: None) -> None:
            at = index * isa.lanes
            inverse, shift = _reciprocal(isa, (sums + at).load(isa.lanes), targets)
            (inverses + at).store(inverse)
            (shifts + at).store(shift)

        # `invert` takes whole vectors, so the lanes past `count` need a harmless sum.
        sums.store(scalar(1, INT32).splat(_GROUP_ROWS))
        for phase in find_max, exponentiate, add_up:
            repeat(count, phase)
        repeat(quotient(count + (isa.lanes - 1), isa.lanes), invert)
        repeat(count, divide)

    return _in_groups(normalize)


def _in_groups(normalize: Callable[..., None]) -> LoopNest:
    def nest(args: NormalizeCall) -> None:
        group = min(GROUP_ELEMENTS // args.width + 1, _GROUP_ROWS)
        for first_row in range(0, args.rows, group):
            normalize(args, first_row, min(group, args.rows - first_row))

    return nest
