"""Sums that one accumulator cannot hold: those of int16 products, and long ones of float16s."""

from ...core.elements import INT32, DType
from ...simd.portable import Grid, Multiplier
from ...simd.vector import Pointer, on_stack, scalar
from ...target.dots import Dot


def with_high_halves(dot: Dot, accumulators: Grid) -> Grid:
    """Append zeroed accumulators for the high bytes to each row, if the Dot splits int16s."""
    if not dot.packing.in_halves:
        return accumulators
    return [[*row, *[scalar(0, INT32).splat(row[0].lanes)] * len(row)] for row in accumulators]


def combine_halves(dot: Dot, accumulators: Grid, dtype: DType = INT32) -> Grid:
    """Combine the sums of the low and the high bytes, if the Dot splits int16s. int32s wrap."""
    if not dot.packing.in_halves:
        return accumulators
    count = len(accumulators[0]) // 2
    return [
        [low.astype(dtype) + (high.astype(dtype) << 8) for low, high in zip(row, row[count:])]
        for row in accumulators
    ]


class WideSums:
    """A tile's wider sums, into which its accumulators are flushed.

    They start as the bias, and have its type. A kernel that flushes inside a loop keeps them
    `in_memory`, where they take no registers from that loop.
    """

    def __init__(
        self,
        multiplier: Multiplier,
        bias: Pointer,
        rows: int,
        vectors: int,
        in_memory: bool = False,
    ) -> None:
        self.multiplier = multiplier
        lanes = multiplier.lanes
        self.dtype = bias.dtype
        self.addresses = [[bias + at * lanes for at in range(vectors)]] * rows
        if in_memory:
            memory = on_stack(bias.dtype, rows * vectors * lanes).opaque()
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
        """Return the sums plus `accumulators`, which are in the multiplier's arrangement."""
        rows = combine_halves(self.multiplier.dot, self.multiplier.end(accumulators), self.dtype)
        return [
            [
                address.load(accumulator.lanes) + accumulator.astype(self.dtype)
                for address, accumulator in zip(addresses, row)
            ]
            for addresses, row in zip(self.addresses, rows)
        ]

    def flush(self, accumulators: Grid) -> Grid:
        """Flush the accumulators into the sums, and return zeroed accumulators."""
        self._store(self.plus(accumulators))
        return [
            [scalar(0, accumulator.dtype).splat(accumulator.lanes) for accumulator in row]
            for row in accumulators
        ]
