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


class Part:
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


def sweep(shape: RowTile, length: Value, body: Callable[[Part], object]) -> None:
    """The body must bear running twice on an element."""
    together = shape.lanes * shape.vectors

    def iteration(number: Value, _: None) -> None:
        body(Part(shape, number, length))

    repeat(quotient(length + (together - 1), together), iteration)


Normalizer = Callable[[Part, Value], Value]


class Cell:
    """One row's arithmetic. Gates are numbered as they lie in the sums."""

    def __init__(self, isa: Isa, shape: RowTile, args: CellCall, gates: int, row: Value) -> None:
        self.isa, self.shape, self.args, self.gates, self.row = isa, shape, args, gates, row

    def of_gate(self, table: Pointer | None, gate: int) -> Pointer:
        assert table
        return table + self.args.units * gate

    def sums(self, gate: int, part: Part) -> list[Value]:
        start = (self.row * self.gates + gate) * self.args.units
        return [part.load(sums + start) for sums in (self.args.input_sums, self.args.state_sums)]

    def peephole(self, table: Pointer | None, gate: int, part: Part) -> Value:
        row_stride = self.args.peephole_stride
        return part.load(
            self.of_gate(table, gate) + (0 if row_stride is None else self.row * row_stride)
        )

    def total(self, gate: int, part: Part, cell: Value | None) -> Value:
        """The gate before normalization and activation. It sees the cell, if that is given."""
        raise NotImplementedError

    def normalizer(self, gate: int, accumulators: Pointer) -> Normalizer:
        raise NotImplementedError

    def update(self, cell: Value, admit: Value | None, forget: Value, candidate: Value) -> Value:
        """From the gates before their activations, to the cell before its clip."""
        raise NotImplementedError

    def hidden(self, cell: Value, output: Value) -> Value:
        raise NotImplementedError


def cell_nest(isa: Isa, shape: RowTile, coupled: bool, arithmetic: Callable[..., Cell]) -> LoopNest:
    gates = range(4 - coupled)

    @tile
    def advance(args: CellCall, row: Value) -> None:
        own, start = arithmetic(isa, shape, args, len(gates), row), row * args.units
        before, after, hidden = args.cell + start, args.new_cell + start, args.hidden + start

        def total(gate: int, part: Part, cell: Value) -> Value:
            peeps = args.peepholes is not None and gate != gates[CANDIDATE]
            return own.total(gate, part, cell if peeps else None)

        def update(part: Part, accumulators: list[Value]) -> Value:
            cell = own.update(
                part.load(before), None if coupled else accumulators[0], *accumulators[-2:]
            )
            cell = isa.clamp(cell, *(v.astype(cell.dtype) for v in (args.cell_low, args.cell_high)))
            part.store(after, cell)
            return cell

        def in_one_go(part: Part) -> None:
            cell = update(part, [total(gate, part, part.load(before)) for gate in gates[:OUTPUT]])
            part.store(hidden, own.hidden(cell, total(gates[OUTPUT], part, cell)))

        def normalized(gate: int, cell: Pointer) -> Callable[[Part], Value]:
            kept = own.of_gate(args.scratch, gate)
            sweep(shape, args.units, lambda p: p.store(kept, total(gate, p, p.load(cell))))
            normalize = own.normalizer(gate, kept)
            return lambda part: normalize(part, part.load(kept))

        if args.gains is None:
            sweep(shape, args.units, in_one_go)
            return
        early = [normalized(gate, before) for gate in gates[:OUTPUT]]
        sweep(shape, args.units, lambda part: update(part, [gate(part) for gate in early]))
        output = normalized(gates[OUTPUT], after)
        sweep(shape, args.units, lambda p: p.store(hidden, own.hidden(p.load(after), output(p))))

    def nest(args: CellCall) -> None:
        for row in range(args.rows):
            advance(args, row)

    return nest
