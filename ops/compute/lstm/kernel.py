"""The loops of an LSTM's cell, from the sums of its gates to its hidden values.

The nest loops over the batch, and then over chunks of a row's units. Without layer normalization,
one loop computes all of a chunk's gates in registers. With it, each gate first goes to scratch
memory, since it needs the whole row's mean and variance. `float_kernel.py` and `integer_kernel.py`
supply the arithmetic.
"""

from __future__ import annotations

from collections.abc import Callable

from ...core.elements import INT32
from ...simd.loops import quotient
from ...simd.portable import Isa
from ...simd.tile import LoopNest, tile
from ...simd.vector import Pointer, Value, concatenate, minimum, repeat, vector
from .call import CellCall, RowTile

CANDIDATE, OUTPUT = -2, -1  # These count from the end, since the input gate may be absent.


class Chunk:
    """Some vectors of a row, joined into one so that their long chains of instructions interleave.

    A vector that would pass the row's end steps back, and overlaps the one before it.
    """

    def __init__(self, row_tile: RowTile, number: Value, length: Value) -> None:
        self.lanes = row_tile.lanes
        first = number * row_tile.vectors
        self.starts = [
            minimum((first + at) * self.lanes, length - self.lanes)
            for at in range(row_tile.vectors)
        ]

    def load(self, row: Pointer) -> Value:
        return concatenate([(row + start).load(self.lanes) for start in self.starts])

    def store(self, row: Pointer, value: Value) -> None:
        for start, piece in zip(self.starts, value.pieces(self.lanes)):
            (row + start).store(piece)

    def is_below(self, limit: Value) -> Value:
        """Return whether each lane's position in the row is below `limit`."""
        lanes = vector(range(self.lanes), INT32)
        numbers = concatenate([lanes + start.astype(INT32) for start in self.starts])
        return numbers < limit.astype(INT32)


def for_each_chunk(row_tile: RowTile, length: Value, body: Callable[[Chunk], object]) -> None:
    """Run `body` on chunks that cover a row. Chunks may overlap, which `body` must allow."""
    chunk_length = row_tile.lanes * row_tile.vectors

    def iteration(number: Value, _: None) -> None:
        body(Chunk(row_tile, number, length))

    repeat(quotient(length + (chunk_length - 1), chunk_length), iteration)


Normalizer = Callable[[Chunk, Value], Value]


class Cell:
    """The arithmetic of one row of the batch. Gates are numbered in their order in the sums."""

    def __init__(self, isa: Isa, row_tile: RowTile, args: CellCall, gates: int, row: Value) -> None:
        self.isa = isa
        self.row_tile = row_tile
        self.args = args
        self.gates = gates
        self.row = row

    def of_gate(self, table: Pointer | None, gate: int) -> Pointer:
        """Return the address of a gate's `units` elements in an array that has all the gates."""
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
        """Return a gate before normalization and activation, with a peephole if `cell` is given."""
        raise NotImplementedError

    def normalizer(self, gate: int, gate_row: Pointer) -> Normalizer:
        """Return the function that normalizes a gate, given the address of its whole row."""
        raise NotImplementedError

    def update(
        self, cell: Value, input_gate: Value | None, forget: Value, candidate: Value
    ) -> Value:
        """Return the new cell before its clip, from gates that have not yet been activated."""
        raise NotImplementedError

    def hidden(self, cell: Value, output: Value) -> Value:
        raise NotImplementedError


def cell_nest(
    isa: Isa, row_tile: RowTile, coupled: bool, arithmetic: Callable[..., Cell]
) -> LoopNest:
    """Return the nest that takes each row one time step on. `arithmetic` makes a row's `Cell`."""
    gates = range(3 if coupled else 4)

    @tile
    def advance(args: CellCall, row: Value) -> None:
        ops = arithmetic(isa, row_tile, args, len(gates), row)
        start = row * args.units
        old_cell, new_cell, hidden = args.cell + start, args.new_cell + start, args.hidden + start

        def total(gate: int, chunk: Chunk, cell: Value) -> Value:
            has_peephole = args.peepholes is not None and gate != gates[CANDIDATE]
            return ops.total(gate, chunk, cell if has_peephole else None)

        def update(chunk: Chunk, gate_sums: list[Value]) -> Value:
            input_gate = None if coupled else gate_sums[0]
            forget, candidate = gate_sums[-2:]
            cell = ops.update(chunk.load(old_cell), input_gate, forget, candidate)
            cell = isa.clamp(cell, *(v.astype(cell.dtype) for v in (args.cell_low, args.cell_high)))
            chunk.store(new_cell, cell)
            return cell

        def whole_cell(chunk: Chunk) -> None:
            cell = update(
                chunk, [total(gate, chunk, chunk.load(old_cell)) for gate in gates[:OUTPUT]]
            )
            chunk.store(hidden, ops.hidden(cell, total(gates[OUTPUT], chunk, cell)))

        def normalized(gate: int, cell: Pointer) -> Callable[[Chunk], Value]:
            """Store a whole gate, and return the function that reads a chunk of it normalized."""
            gate_row = ops.of_gate(args.scratch, gate)
            for_each_chunk(
                row_tile,
                args.units,
                lambda chunk: chunk.store(gate_row, total(gate, chunk, chunk.load(cell))),
            )
            normalize = ops.normalizer(gate, gate_row)
            return lambda chunk: normalize(chunk, chunk.load(gate_row))

        if args.gains is None:
            for_each_chunk(row_tile, args.units, whole_cell)
            return
        cell_gates = [normalized(gate, old_cell) for gate in gates[:OUTPUT]]
        for_each_chunk(
            row_tile, args.units, lambda chunk: update(chunk, [gate(chunk) for gate in cell_gates])
        )
        # The output gate comes last, since its peephole reads the new cell.
        output = normalized(gates[OUTPUT], new_cell)
        for_each_chunk(
            row_tile,
            args.units,
            lambda chunk: chunk.store(hidden, ops.hidden(chunk.load(new_cell), output(chunk))),
        )

    def nest(args: CellCall) -> None:
        for row in range(args.rows):
            advance(args, row)

    return nest
