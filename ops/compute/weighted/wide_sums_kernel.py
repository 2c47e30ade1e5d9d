"""Sums that one total cannot hold: those of int16 products, and long ones of float16s."""

from ...core.elements import INT32, DType
from ...simd.portable import Grid, Multiplier
from ...simd.vector import Pointer, on_stack, scalar
from ...target.dots import Dot


def with_high_halves(dot: Dot, accumulators: Grid) -> Grid:
    """For a Dot in halves, each row goes on with as many totals again, which start at zero."""
    if not dot.packing.in_halves:
        return accumulators
    return [[*row, *[scalar(0, INT32).splat(row[0].lanes)] * len(row)] for row in accumulators]


def joined(dot: Dot, accumulators: Grid, dtype: DType = INT32) -> Grid:
    """Whole sums again. In 32 bits they wrap."""
    if not dot.packing.in_halves:
        return accumulators
    count = len(accumulators[0]) // 2
    return [
        [low.astype(dtype) + (high.astype(dtype) << 8) for low, high in zip(row, row[count:])]
        for row in accumulators
    ]


class WideSums:
    """A tile's sums, which start as the bias and have its type. Its totals are emptied into them.

    If that happens in a loop they lie `in_memory`, where they take no registers from it.
    """

    def __init__(
        self,
        multiplier: Multiplier,
        bias: Pointer,
        rows: int,
        vectors: int,
        in_memory: bool = False,
    ) -> None:
        self.multiplier, lanes = multiplier, multiplier.lanes
        self.dtype = bias.dtype
        self.addresses = [[bias + at * lanes for at in range(vectors)]] * rows
        if in_memory:
            memory = on_stack(bias.dtype, rows * vectors * lanes).disguised()
            biases = [address.load(lanes) for address in self.addresses[0]]
            self.addresses = [
                [memory + (row * vectors + at) * lanes for at in range(vectors)]
                for row in range(rows)
            ]
            self._store([biases] * rows)

    def _store(self, sums: Grid) -> None:
        for addresses, row in zip(self.addresses, sums):
            for address, vector in zip(addresses, row):
                address.store(vector)

    def plus(self, accumulators: Grid) -> Grid:
        """`accumulators` are in the multiplier's arrangement."""
        rows = joined(self.multiplier.dot, self.multiplier.end(accumulators), self.dtype)
        return [
            [
                address.load(accumulator.lanes) + accumulator.astype(self.dtype)
                for address, accumulator in zip(*pair)
            ]
            for pair in zip(self.addresses, rows)
        ]

    def take(self, accumulators: Grid) -> Grid:
        """Returns the emptied totals."""
        self._store(self.plus(accumulators))
        return [
            [scalar(0, accumulator.dtype).splat(accumulator.lanes) for accumulator in row]
            for row in accumulators
        ]
