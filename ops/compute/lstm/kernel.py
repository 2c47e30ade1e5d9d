"""An LSTM's cell, from the sums of its gates to its hidden values, in any arithmetic."""

from __future__ import annotations

from collections.abc import Callable

from ...core.elements import INT32
from ...simd.loops import quotient
from ...simd.portable import Isa
from ...simd.tile import LoopNest, tile
from ...simd.vector import Pointer, Value, concatenate, minimum, repeat, vector
from .call import CellCall, RowTile

CANDIDATE, OUTPUT = -2, -1  # from the end, since the input gate may be absent


class Chunk:
    """Some vectors of a row, joined into one, so that their long chains of instructions are
    interleaved. Those that would pass the row's end step back."""

    def __init__(self, shape: RowTile, number: Value, length: Value) -> None:
        self.lanes, first = shape.lanes, number * shape.vectors
        self.starts = [
            minimum((first + at) * self.lanes, length - self.lanes) for at in range(shape.vectors)
        ]

    def load(self, row: Pointer) -> Value:
        return concatenate([(row + start).load(self.lanes) for start in self.starts])

    def store(self, row: Pointer, value: Value) -> None:
        for start, piece in zip(self.starts, value.pieces(self.lanes)):
            (row + start).store(piece)

    def is_below(self, limit: Value) -> Value:
        lanes = vector(range(self.lanes), INT32)
        numbers = concatenate([lanes + start.astype(INT32) for start in self.starts])
        return numbers < limit.astype(INT32)


def for_each_chunk(shape: RowTile, length: Value, body: Callable[[Chunk], object]) -> None:
    """The body must bear running twice on an element."""
    chunk_length = shape.lanes * shape.vectors

    def iteration(number: Value, _: None) -> None:
        body(Chunk(shape, number, length))

    repeat(quotient(length + (chunk_length - 1), chunk_length), iteration)


Normalizer = Callable[[Chunk, Value], Value]


class Cell:
    """One row's arithmetic. Gates are numbered as they lie in the sums."""

    def __init__(self, isa: Isa, shape: RowTile, args: CellCall, gates: int, row: Value) -> None:
        self.isa, self.shape, self.args, self.gates, self.row = isa, shape, args, gates, row

    def of_gate(self, table: Pointer | None, gate: int) -> Pointer:
        assert table
        return table + self.args.units * gate

    def sums(self, gate: int, chunk: Chunk) -> list[Value]:
        start = (self.row * self.gates + gate) * self.args.units
        return [chunk.load(sums + start) for sums in (self.args.input_sums, self.args.state_sums)]

    def peephole(self, table: Pointer | None, gate: int, chunk: Chunk) -> Value:
        row_stride = self.args.peephole_stride
        return chunk.load(
            self.of_gate(table, gate) + (0 if row_stride is None else self.row * row_stride)
        )

    def total(self, gate: int, chunk: Chunk, cell: Value | None) -> Value:
        """The gate before normalization and activation. It sees the cell, if that is given."""
        raise NotImplementedError

    def normalizer(self, gate: int, gate_row: Pointer) -> Normalizer:
        raise NotImplementedError

    def update(
        self, cell: Value, input_gate: Value | None, forget: Value, candidate: Value
    ) -> Value:
        """From the gates before their activations, to the cell before its clip."""
        raise NotImplementedError

    def hidden(self, cell: Value, output: Value) -> Value:
        raise NotImplementedError


def cell_nest(isa: Isa, shape: RowTile, coupled: bool, arithmetic: Callable[..., Cell]) -> LoopNest:
    gates = range(4 - coupled)

    @tile
    def advance(args: CellCall, row: Value) -> None:
        ops, start = arithmetic(isa, shape, args, len(gates), row), row * args.units
        old_cell, new_cell, hidden = args.cell + start, args.new_cell + start, args.hidden + start

        def total(gate: int, chunk: Chunk, cell: Value) -> Value:
            has_peephole = args.peepholes is not None and gate != gates[CANDIDATE]
            return ops.total(gate, chunk, cell if has_peephole else None)

        def update(chunk: Chunk, totals: list[Value]) -> Value:
            cell = ops.update(chunk.load(old_cell), None if coupled else totals[0], *totals[-2:])
            cell = isa.clamp(cell, *(v.astype(cell.dtype) for v in (args.cell_low, args.cell_high)))
            chunk.store(new_cell, cell)
            return cell

        def whole_cell(chunk: Chunk) -> None:
            cell = update(
                chunk, [total(gate, chunk, chunk.load(old_cell)) for gate in gates[:OUTPUT]]
            )
            chunk.store(hidden, ops.hidden(cell, total(gates[OUTPUT], chunk, cell)))

        def normalized(gate: int, cell: Pointer) -> Callable[[Chunk], Value]:
            gate_row = ops.of_gate(args.scratch, gate)
            for_each_chunk(
                shape, args.units, lambda p: p.store(gate_row, total(gate, p, p.load(cell)))
            )
            normalize = ops.normalizer(gate, gate_row)
            return lambda chunk: normalize(chunk, chunk.load(gate_row))

        if args.gains is None:
            for_each_chunk(shape, args.units, whole_cell)
            return
        cell_gates = [normalized(gate, old_cell) for gate in gates[:OUTPUT]]
        for_each_chunk(
            shape, args.units, lambda chunk: update(chunk, [gate(chunk) for gate in cell_gates])
        )
        output = normalized(gates[OUTPUT], new_cell)
        for_each_chunk(
            shape, args.units, lambda p: p.store(hidden, ops.hidden(p.load(new_cell), output(p)))
        )

    def nest(args: CellCall) -> None:
        for row in range(args.rows):
            advance(args, row)

    return nest
