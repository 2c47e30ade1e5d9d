"""The Multipliers of the Arm tiers. The docstrings name the instructions that each one gets."""

from __future__ import annotations

import numpy as np
from llvmlite import ir

from ..core.elements import FLOAT32, INT8, INT16, INT32, INT64
from .portable import Grid, Multiplier
from .vector import Pointer, Value, call, concatenate, emit, pinned


def neon(name: str, like: Value, *arguments: Value) -> Value:
    """Call a NEON intrinsic whose result has the type and the length of `like`."""
    return call(f"llvm.aarch64.neon.{name}", like.dtype, like.lanes, *arguments)


class NeonMultiplier(Multiplier):
    """A Multiplier that makes use of ldp, which loads two registers at once."""

    loaded_together = 2

    def copies(self, source: Pointer, vectors: int, rows: int) -> Grid:
        """Load each row anew, with ldp.

        That takes half as many instructions as moves would, and keeps off the vector pipes.
        """
        copies = []
        for _ in range(rows):
            copies += super().copies(source, vectors, 1)
            source = source.opaque()  # Otherwise LLVM would merge the rows' loads.
        return copies


def _widened(source: Pointer, vectors: int) -> list[Value]:
    """Load bytes as operands of smlal, and widen them with sshll or ushll, eight at a time."""
    loads = [(source + at).load(min(8, 4 * vectors - at)) for at in range(0, 4 * vectors, 8)]
    # Without `opaque`, LLVM widens the bytes to 32 bits and narrows them again for smlal.
    shorts = [loaded.astype(INT16).opaque("w") for loaded in loads]
    return [piece for part in shorts for piece in part.pieces(4)]


class SmlalSingle(NeonMultiplier):
    """smlal of int16 weights by activations that are bytes in memory."""

    def load(self, source: Pointer, vectors: int) -> list[Value]:
        is_wide = source.dtype == INT16
        return super().load(source, vectors) if is_wide else _widened(source, vectors)


class ByLane(NeonMultiplier):
    """fmla or smlal by lane. One load brings a row's activations for a whole iteration.

    The broadcasts are shuffles, which LLVM folds into the multiplies.
    """

    def load_weights(self, source: Pointer, vectors: int) -> list[Value]:
        if self.dot.weight != INT16 or source.dtype == INT16:
            return super().load_weights(source, vectors)
        return _widened(source, vectors)

    def broadcasts(self, row: Pointer, k_groups: int) -> list[Value]:
        word = np.dtype(f"i{self.dot.kr * row.dtype.itemsize}")
        kind = row.dtype if self.dot.is_float else word
        # A row of float32s may be in the runtime's memory, so it must not be read past its end.
        if kind == FLOAT32 and k_groups != self.dot.loop.unroll:
            return super().broadcasts(row, k_groups)
        loaded = row.view(kind).load(self.dot.loop.unroll)
        if k_groups < self.dot.loop.unroll:
            loaded = loaded.opaque("w")  # Otherwise LLVM splits it into narrow loads.
        return [
            loaded.shuffle([k_group] * self.lanes).view(row.dtype) for k_group in range(k_groups)
        ]


class Sdot(ByLane):
    """sdot by lane, which adds four products of signed bytes into each lane."""

    def accumulate(self, accumulator: Value, activations: Value, weights: Value) -> Value:
        return neon("sdot.v4i32.v16i8", accumulator, accumulator, weights, activations)


class Smull(Multiplier):
    """smull and sadalp on each half of the bytes.

    Products go to other lanes than in the default, so only the sum across the lanes is the same.
    """

    def accumulate(self, accumulator: Value, activations: Value, weights: Value) -> Value:
        for halves in zip(activations.pieces(8), weights.pieces(8)):
            products = call("llvm.aarch64.neon.smull.v8i16", INT16, 8, *halves)
            pairs = neon("saddlp.v4i32.v8i16", accumulator, products)
            accumulator = (accumulator + pairs).opaque("w")  # LLVM would reorder the sums.
        return accumulator


class SdotHalves(Sdot):
    """sdot on the low and the high bytes of int16 activations.

    sdot takes only signed bytes, so 128 is subtracted from each low byte, as the Dot's `offset`
    says.
    """

    def multiply(
        self, accumulators: Grid, rows: list[Pointer], weights: Pointer, k_groups: int
    ) -> Grid:
        vectors = self.vectors_in(accumulators)
        accumulators = [list(row) for row in accumulators]
        loaded = [_bytes_of(row.load(16)) for row in rows]
        words = [[half.opaque("w").view(INT32) for half in (lo ^ -128, hi)] for lo, hi in loaded]
        for k_group in range(k_groups):
            for column in range(vectors):
                operand = (weights + 16 * (k_group * vectors + column)).load(16)
                for sums, halves in zip(accumulators, words):
                    for at, half in zip((column, vectors + column), halves):
                        activations = half.shuffle([k_group] * self.lanes).view(INT8)
                        sums[at] = self.accumulate(sums[at], activations, operand)
                if column % 2:  # Without `pinned`, LLVM hoists the loads and then spills.
                    for sums in accumulators:
                        sums[:] = pinned(sums)
        return accumulators


def _bytes_of(shorts: Value) -> tuple[Value, Value]:
    """Return the low bytes and the high bytes of int16s, with uzp1 and uzp2."""
    both = shorts.view(INT8)
    return both[0::2], both[1::2]


class Smmla(Multiplier):
    """smmla, which multiplies a 2x8 matrix of signed bytes by an 8x2 one.

    Each accumulator holds two rows by two channels, and each operand one k-group of two rows or of
    two channels. So the tile needs an even number of rows.
    """

    def begin(self, accumulators: Grid) -> Grid:
        """Interleave each pair of rows, with zip1 and zip2."""
        return [
            [half for pair in zip(upper, lower) for half in _transpose_halves(*pair)]
            for upper, lower in zip(accumulators[::2], accumulators[1::2])
        ]

    def multiply(
        self, accumulators: Grid, rows: list[Pointer], weights: Pointer, k_groups: int
    ) -> Grid:
        columns = len(accumulators[0])
        accumulators = [list(row) for row in accumulators]
        size = 2 * self.dot.kr
        loaded = [row.load(size) for row in rows]
        pairs = [_transpose_halves(*pair) for pair in zip(loaded[::2], loaded[1::2])]
        for k_group in range(k_groups):
            for column in range(columns):
                operand = (weights + size * (k_group * columns + column)).load(size)
                for sums, pair in zip(accumulators, pairs):
                    sums[column] = self.accumulate(sums[column], pair[k_group], operand)
        return accumulators

    def accumulate(self, accumulator: Value, activations: Value, weights: Value) -> Value:
        """Add a 2x2 matrix product. Unlike the default, this does not work lane by lane."""
        return neon("smmla.v4i32.v16i8", accumulator, accumulator, activations, weights)

    def end(self, accumulators: Grid) -> Grid:
        """Separate each pair of rows, with zip1 and zip2."""

        def rows_of(first: Value, second: Value) -> tuple[Value, Value]:
            # The upper row overwrites half of `first`, so it must come last, or it costs a move.
            lower, first = pinned([_transpose_halves(first, second)[1], first])
            return _transpose_halves(first, second)[0], lower

        halves = [list(map(rows_of, row[::2], row[1::2])) for row in accumulators]
        return [[pair[side] for pair in row] for row in halves for side in (0, 1)]


class _Bfloat(ir.Type):
    """LLVM's bfloat type, for which llvmlite has no class."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Bfloat)

    def __hash__(self) -> int:
        return hash(_Bfloat)


BFLOATS = ir.VectorType(_Bfloat(), 8)


class Bfmmla(Smmla):
    """bfmmla, with the layout of `Smmla`, k-groups of four bfloat16s and float32 accumulators."""

    def accumulate(self, accumulator: Value, activations: Value, weights: Value) -> Value:
        operands = (Value(emit().bitcast(v.ir, BFLOATS), v.dtype) for v in (activations, weights))
        return neon("bfmmla", accumulator, accumulator, *operands)


class SmmlaHalves(Smmla):
    """usmmla on the unsigned low bytes of int16 activations, and smmla on the high bytes."""

    def multiply(
        self, accumulators: Grid, rows: list[Pointer], weights: Pointer, k_groups: int
    ) -> Grid:
        columns = self.vectors_in(accumulators)
        accumulators = [list(row) for row in accumulators]
        for k_group in range(k_groups):
            loaded = [(row + 8 * k_group).load(8) for row in rows]
            pairs = [_bytes_of(concatenate(pair)) for pair in zip(loaded[::2], loaded[1::2])]
            for column in range(columns):
                operand = (weights + 16 * (k_group * columns + column)).load(16)
                for sums, halves in zip(accumulators, pairs):
                    for name, at, half in zip(("us", "s"), (column, columns + column), halves):
                        before = sums[at]
                        sums[at] = neon(f"{name}mmla.v4i32.v16i8", before, before, half, operand)
        return accumulators


def _transpose_halves(first: Value, second: Value) -> tuple[Value, Value]:
    """Return both lower halves and both upper halves, with zip1 and zip2 on 64-bit lanes."""
    one, other = first.view(INT64), second.view(INT64)
    lower, upper = one.shuffle([0, 2], other), one.shuffle([1, 3], other)
    return lower.view(first.dtype), upper.view(first.dtype)
