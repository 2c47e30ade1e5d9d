"""The arithmetic of an int8 LSTM's cell, whose gates and cell are int16, and of its projection.

The cell's loops are in `kernel.py`. The runtime has vector code for peepholes, and on aarch64 also
for normalization and projection. That code rounds differently from the scalar code that finishes
each row, and these kernels reproduce both. `TIE_GROUP` names the runtime's functions.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from ...core.elements import INT8, INT16, INT32, INT64, DType, limits
from ...numerics.fixed_point import Factor
from ...numerics.lstm import GATE_INTEGER_BITS, Rescaling
from ...simd.loops import across_lanes, pairwise, quotient, repeat_if_any
from ...simd.math.fixed_point import inverse_square_root
from ...simd.math.fixed_point_int16 import ONE, logistic, tanh
from ...simd.portable import Isa
from ...simd.tile import LoopNest, tile
from ...simd.vector import Pointer, Value, math, scalar, select, unify
from .call import TIE_GROUP, IntegerCellCall, ProjectionCall, RowTile
from .kernel import Cell, Chunk, Normalizer, cell_nest, for_each_chunk

_FRACTION_BITS = 10  # A mean and a normalized value have this many fractional bits.
_SUMMED_LANES = 8  # The runtime's vector code sums this many elements at a time.


def _rescale(isa: Isa, value: Value, factor: list[Value], ties_up: Value | None = None) -> Value:
    """Rescale by a `Factor`. Ties round away from zero, but upwards in the lanes of `ties_up`."""
    value, multiplier, shift_left, shift_right = unify(
        value, *(field.astype(INT32) for field in factor)
    )
    if ties_up is None:
        return isa.rescale(value, multiplier, shift_left, shift_right)
    product = isa.high_multiply(value << shift_left, multiplier)
    mask = (1 << shift_right) - 1
    threshold = (mask >> 1) - select(ties_up, 0, product >> 31)
    return (product >> shift_right) + ((product & mask) > threshold).astype(INT32)


def _saturate(isa: Isa, value: Value, dtype: DType) -> Value:
    return isa.clamp(value, *limits(dtype)).astype(dtype)


def _product(first: Value, second: Value) -> Value:
    return first.astype(INT32) * second.astype(INT32)


def _shift_down(value: Value, shift: int) -> Value:
    """Shift right with ties away from zero. The int32 must have room for the added half."""
    return (value + (value >> 31) + (1 << shift - 1)) >> shift


def _moments(values: Pointer, count: Value, in_fours: bool) -> list[Value]:
    """Return the sum and the sum of squares. `in_fours` first adds each four squares in 32 bits."""

    def add(sums: list[Value], elements: Value) -> list[Value]:
        squares = _product(elements, elements)
        if in_fours and elements.lanes:
            squares = pairwise(Value.__add__, [squares[at::4] for at in range(4)])
        terms = elements.astype(INT64), squares.astype(INT64).resized(elements.lanes)
        return [total + term for total, term in zip(sums, terms)]

    def add_vector(index: Value, sums: list[Value]) -> list[Value]:
        return add(sums, (values + index * _SUMMED_LANES).load(_SUMMED_LANES))

    vectors = quotient(count, _SUMMED_LANES)
    zero = scalar(0, INT64)
    sums = repeat_if_any(vectors, add_vector, [zero.splat(_SUMMED_LANES)] * 2)
    sums = [across_lanes(Value.__add__, total)[0] for total in sums]
    done = vectors * _SUMMED_LANES
    return list(repeat_if_any(count - done, lambda at, t: add(t, values[done + at]), sums))


def _scale_and_bias(value: Value, gain: Value, bias: Value, ties_up: Value | None) -> Value:
    """Compute `value * gain + bias` in 64 bits, and round off the fractional bits."""
    exact = value.astype(INT64) * gain.astype(INT64) + bias.astype(INT64)
    sign = exact >> 63 if ties_up is None else select(ties_up, 0, exact >> 63)
    exact += sign + (1 << _FRACTION_BITS - 1)
    return (exact >> _FRACTION_BITS).astype(INT32)


class IntegerCell(Cell):
    args: IntegerCellCall

    def __init__(self, *common: Any, integer_bits: int) -> None:
        super().__init__(*common)
        self.integer_bits = integer_bits

    def _factor(self, gate: int, which: Rescaling) -> list[Value]:
        fields = len(Factor._fields)
        first = (gate * len(Rescaling) + which) * fields
        return [self.args.factors[first + at] for at in range(fields)]

    def total(self, gate: int, chunk: Chunk, cell: Value | None) -> Value:
        isa, args = self.isa, self.args
        total, from_state = self.sums(gate, chunk)
        terms = [_rescale(isa, from_state, self._factor(gate, Rescaling.STATE))]
        if cell is not None:
            peeped = _product(self.peephole(args.peepholes, gate, chunk), cell)
            ties = self.peephole(args.peephole_ties, gate, chunk).differs(0)
            terms.append(_rescale(isa, peeped, self._factor(gate, Rescaling.PEEPHOLE), ties))
        for term in terms:
            total = _saturate(isa, total.astype(INT32) + term, INT16)
        return total

    def normalizer(self, gate: int, gate_row: Pointer) -> Normalizer:
        isa = self.isa
        args = self.args
        on_arm = self.isa.tier.architecture == "aarch64"
        assert args.least_variances
        total, squares = _moments(gate_row, args.units, in_fours=on_arm)
        mean = (total << _FRACTION_BITS) / args.units
        squared_one = 1 << 2 * _FRACTION_BITS
        variance = squares * (squared_one / args.units) - mean * mean
        variance = (variance / squared_one).astype(INT32)
        variance = select(variance < 1, args.least_variances[gate], variance)
        multiplier, shift_right = inverse_square_root(isa, variance)

        def normalize(chunk: Chunk, total: Value) -> Value:
            # The mask rounds the row's length down to whole groups.
            ties_up = chunk.is_below(args.units & -TIE_GROUP) if on_arm else None
            gain, bias = (chunk.load(self.of_gate(t, gate)) for t in (args.gains, args.biases))
            centred = (total.astype(INT32) << _FRACTION_BITS) - mean.astype(INT32)
            standard = _rescale(isa, centred, [multiplier, scalar(0, INT32), shift_right], ties_up)
            quantized = _scale_and_bias(standard, gain, bias, ties_up)
            factor = self._factor(gate, Rescaling.NORMALIZED)
            return _saturate(isa, _rescale(isa, quantized, factor, ties_up), INT16)

        return normalize

    def update(
        self, cell: Value, input_gate: Value | None, forget: Value, candidate: Value
    ) -> Value:
        forget_share = logistic(self.isa, forget)
        input_share = ONE - forget_share if input_gate is None else logistic(self.isa, input_gate)
        new = _product(input_share, tanh(self.isa, candidate, GATE_INTEGER_BITS))
        # The shares and the tanh are in Q0.15, and the cell has 15 - integer_bits fractional bits.
        terms = (
            _shift_down(_product(forget_share, cell), 15),
            _shift_down(new, 15 + self.integer_bits),
        )
        return math("sadd.sat", *(term.astype(INT16) for term in terms))

    def hidden(self, cell: Value, output: Value) -> Value:
        isa = self.isa
        product = _product(logistic(isa, output), tanh(isa, cell, self.integer_bits))
        return _saturate(isa, _requantize(isa, self.args, product), INT8)


def _requantize(
    isa: Isa, args: IntegerCellCall | ProjectionCall, value: Value, ties_up: Value | None = None
) -> Value:
    factor = [args.multiplier, args.shift_left, args.shift_right]
    return _rescale(isa, value, factor, ties_up) + args.zero_point.astype(INT32)


def integer_cell(isa: Isa, row_tile: RowTile, coupled: bool, integer_bits: int) -> LoopNest:
    return cell_nest(isa, row_tile, coupled, partial(IntegerCell, integer_bits=integer_bits))


def rescale_projection(isa: Isa, row_tile: RowTile) -> LoopNest:
    @tile
    def rescale(args: ProjectionCall) -> None:
        def finish(chunk: Chunk) -> None:
            ties_up = None if args.ties_up is None else chunk.is_below(args.ties_up)
            quantized = _requantize(isa, args, chunk.load(args.sums), ties_up)
            quantized = isa.clamp(quantized, args.low.astype(INT32), args.high.astype(INT32))
            chunk.store(args.target, quantized.astype(INT8))

        for_each_chunk(row_tile, args.count, finish)

    def nest(args: ProjectionCall) -> None:
        rescale(args)

    return nest
