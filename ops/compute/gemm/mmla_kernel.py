"""The start and the 8-bit epilogue of a tile whose Dot is smmla.

Each of smmla's accumulators holds a 2x2 block: two rows of two channels. The bias and the
requantization parameters are shuffled to match, once for each panel. The accumulators are then
requantized as they lie, and only the bytes are sorted into rows, which is a quarter of the work of
sorting int32s.
"""

from collections.abc import Callable, Sequence

from ...core.elements import INT16, UINT8
from ...numerics.scaling import Rounding
from ...simd.portable import Grid, Isa
from ...simd.vector import Pointer, Value, concatenate, on_stack
from ..weighted.call import EpilogueArgs
from ..weighted.epilogue_kernel import load_requantization, store_rows, to_registers

# These shuffles turn a vector of four channels into the lanes of two accumulators.
_PAIRS = [0, 1, 0, 1], [2, 3, 2, 3]
_TWO_REGISTERS = 32  # This counts bytes.


def _spilled(vectors: Sequence[Value]) -> Callable[[], list[Value]]:
    """Store the vectors on the stack, and return a function that loads them again.

    A tile leaves no registers free to keep them in.
    """
    lanes = vectors[0].lanes
    memory = on_stack(vectors[0].dtype, len(vectors) * lanes)
    for number, vector in enumerate(vectors):
        (memory + number * lanes).store(vector)

    def load() -> list[Value]:
        nonlocal memory
        # Otherwise LLVM would merge the loads, and copy registers instead.
        memory = memory.opaque()
        return [(memory + number * lanes).load(lanes) for number in range(len(vectors))]

    return load


class PairedPanel:
    """A panel's bias and requantization parameters in 2x2 blocks, for all its tiles."""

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
        """Return the first accumulators: the bias, less each row's term if there are `terms`."""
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
