"""Quantized outputs from accumulators that each hold two rows of two channels, as smmla's do.

They are rescaled as they lie, so that only the bytes are sorted into rows: a quarter of the work.
"""

from collections.abc import Callable, Sequence

from ...core.elements import INT16, UINT8
from ...numerics.scaling import Rounding
from ...simd.portable import Grid, Isa
from ...simd.vector import Pointer, Value, concatenate, on_stack
from ..weighted.call import EpilogueArgs
from ..weighted.epilogue_kernel import load_requantization, store_rows, to_registers

_PAIRS = [0, 1, 0, 1], [2, 3, 2, 3]
_TWO_REGISTERS = 32  # bytes


def _spilled(vectors: Sequence[Value]) -> Callable[[], list[Value]]:
    """Gives them back from memory each time, since a tile leaves no register for them."""
    lanes = vectors[0].lanes
    memory = on_stack(vectors[0].dtype, len(vectors) * lanes)
    for number, vector in enumerate(vectors):
        (memory + number * lanes).store(vector)

    def load() -> list[Value]:
        nonlocal memory
        memory = memory.disguised()  # or LLVM merges the loads, and moves registers instead
        return [(memory + number * lanes).load(lanes) for number in range(len(vectors))]

    return load


class PairedPanel:
    """A panel's bias and planes in that arrangement, for all its tiles."""

    def __init__(
        self, isa: Isa, rounding: Rounding, args: EpilogueArgs, lane: Value, vectors: int
    ) -> None:
        def paired(channels: Sequence[Value]) -> Callable[[], list[Value]]:
            return _spilled([vector.shuffle(pair) for vector in channels for pair in _PAIRS])

        self.isa, self.rounding, self.args, self.lane = isa, rounding, args, lane
        self.bias = paired((args.bias + lane).load(vectors * isa.lanes).pieces(isa.lanes))
        columns = [
            load_requantization(isa, rounding, args, lane, column) for column in range(vectors)
        ]
        self.requantization = {
            name: paired([vector[name] for vector in columns]) for name in columns[0]
        }

    def start(self, rows: int, terms: Sequence[Value]) -> Grid:
        """Any `terms` are taken off, one from each row."""
        accumulators = [self.bias() for _ in range(rows // 2)]
        both = [upper.shuffle([0, 1, 4, 5], lower) for upper, lower in zip(terms[::2], terms[1::2])]
        return [
            [accumulator - term for accumulator in row] for row, term in zip(accumulators, both)
        ] or accumulators

    def store(self, accumulators: Grid, targets: list[Pointer], width: int) -> None:
        loaded = zip(*(load() for load in self.requantization.values()))
        requantization = [dict(zip(self.requantization, column)) for column in loaded]
        for number, pair in enumerate(accumulators):
            both = concatenate(
                to_registers(self.isa, self.rounding, self.args, [pair], self.lane, requantization)
            )
            pieces = both.resized(both.lanes + -both.lanes % _TWO_REGISTERS).pieces(_TWO_REGISTERS)
            for side, target in enumerate(targets[2 * number : 2 * number + 2]):
                row = [piece.view(INT16)[side::2].view(UINT8) for piece in pieces]
                store_rows(row, [target], 0, width)
