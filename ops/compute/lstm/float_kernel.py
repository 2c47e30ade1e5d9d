"""The arithmetic of a float or hybrid LSTM's cell. Its loops are in `kernel.py`."""

from __future__ import annotations

from ...core.elements import FLOAT32
from ...simd.math.transcendental import exp_of_negative, tanh
from ...simd.portable import Isa
from ...simd.tile import LoopNest
from ...simd.vector import Pointer, Value, math, select
from ..normalize.rows_kernel import LongRow
from .call import FloatCellCall, RowTile
from .kernel import Cell, Chunk, Normalizer, cell_nest

_VARIANCE_EPSILON = 1e-8  # The runtime adds this to a variance.


class FloatCell(Cell):
    args: FloatCellCall

    def _logistic(self, x: Value) -> Value:
        power = exp_of_negative(self.isa, -abs(x))
        return select(x >= 0, 1, power) / (power + 1)

    def _activate(self, x: Value) -> Value:
        low, high = self.args.low, self.args.high
        return tanh(self.isa, x) if low is None else self.isa.clamp(x, low, high)

    def total(self, gate: int, chunk: Chunk, cell: Value | None) -> Value:
        from_input, from_state = self.sums(gate, chunk)
        if cell is None:
            return from_input + from_state
        weights = self.peephole(self.args.peepholes, gate, chunk)
        return math("fmuladd", weights, cell, from_input + from_state)

    def normalizer(self, gate: int, gate_row: Pointer) -> Normalizer:
        args = self.args
        row = LongRow(self.isa, args.units, self.row_tile.lanes)
        count = args.units.astype(FLOAT32)
        mean = row.sum(gate_row, lambda x: x) / count
        variance = row.sum(gate_row, lambda x: x - mean, term=lambda x: x * x) / count
        inverse = 1 / math("sqrt", variance + _VARIANCE_EPSILON)

        def normalize(chunk: Chunk, total: Value) -> Value:
            gain, bias = (chunk.load(self.of_gate(t, gate)) for t in (args.gains, args.biases))
            return math("fmuladd", (total - mean) * inverse, gain, bias)

        return normalize

    def update(
        self, cell: Value, input_gate: Value | None, forget: Value, candidate: Value
    ) -> Value:
        forget_share = self._logistic(forget)
        input_share = 1 - forget_share if input_gate is None else self._logistic(input_gate)
        return math("fmuladd", input_share, self._activate(candidate), forget_share * cell)

    def hidden(self, cell: Value, output: Value) -> Value:
        return self._logistic(output) * self._activate(cell)


def float_cell(isa: Isa, row_tile: RowTile, coupled: bool) -> LoopNest:
    return cell_nest(isa, row_tile, coupled, FloatCell)
