"""The cell of a float or hybrid LSTM."""

from __future__ import annotations

from ...core.elements import FLOAT32
from ...simd.math.transcendental import exp_of_negative, tanh
from ...simd.portable import Isa
from ...simd.tile import LoopNest
from ...simd.vector import Pointer, Value, math, select
from ..normalize.kernel import LongRow
from .call import FloatCellCall, RowTile
from .kernel import Cell, Normalizer, Part, cell_nest

_VARIANCE_EPSILON = 1e-8


class FloatCell(Cell):
    args: FloatCellCall

    def _logistic(self, x: Value) -> Value:
        power = exp_of_negative(self.isa, -abs(x))
        return select(x >= 0, 1, power) / (power + 1)

    def _activate(self, x: Value) -> Value:
        low, high = self.args.low, self.args.high
        return tanh(self.isa, x) if low is None else self.isa.clamp(x, low, high)

    def total(self, gate: int, part: Part, cell: Value | None) -> Value:
        from_input, from_state = self.sums(gate, part)
        if cell is None:
            return from_input + from_state
        weights = self.peephole(self.args.peepholes, gate, part)
        return math("fmuladd", weights, cell, from_input + from_state)

    def normalizer(self, gate: int, accumulators: Pointer) -> Normalizer:
        args = self.args
        row, count = LongRow(self.isa, args.units, self.shape.lanes), args.units.astype(FLOAT32)
        mean = row.sum(accumulators, lambda x: x) / count
        variance = row.sum(accumulators, lambda x: x - mean, term=lambda x: x * x) / count
        inverse = 1 / math("sqrt", variance + _VARIANCE_EPSILON)

        def normalize(part: Part, total: Value) -> Value:
            gain, bias = (part.load(self.of_gate(t, gate)) for t in (args.gains, args.biases))
            return math("fmuladd", (total - mean) * inverse, gain, bias)

        return normalize

    def update(self, cell: Value, admit: Value | None, forget: Value, candidate: Value) -> Value:
        kept = self._logistic(forget)
        admitted = 1 - kept if admit is None else self._logistic(admit)
        return math("fmuladd", admitted, self._activate(candidate), kept * cell)

    def hidden(self, cell: Value, output: Value) -> Value:
        return self._logistic(output) * self._activate(cell)


def float_cell(isa: Isa, shape: RowTile, coupled: bool) -> LoopNest:
    return cell_nest(isa, shape, coupled, FloatCell)
