"""The hooks in NEON, with the dot-product, i8mm, float16 and bfloat16 extensions.

`portable` says what each hook computes. The docstrings here name the instructions that it gets.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

import numpy as np
from llvmlite import ir

from ..core.elements import BFLOAT16, FLOAT16, FLOAT32, INT8, INT16, INT32, INT64, UINT8
from ..core.sizes import round_up
from .portable import Grid, Isa, Multiplier
from .vector import (
    Operand,
    Pointer,
    Value,
    call,
    call_returning,
    concatenate,
    emit,
    llvm_type,
    math,
    opaque_table,
    pinned,
    scalar,
    unify,
)


def neon(name: str, like: Value, *arguments: Value) -> Value:
    """Call a NEON intrinsic whose result has the type and the length of `like`."""
    return call(f"llvm.aarch64.neon.{name}", like.dtype, like.lanes, *arguments)


def _by_register(function: Callable[..., Value], *operands: Value) -> Value:
    """Apply a four-lane instruction to 32-bit vectors of any length, or to scalars."""
    values = unify(*operands)
    lanes = values[0].lanes
    if not lanes:
        return function(*(value.splat(4) for value in values))[0]
    columns = zip(*(value.resized(round_up(lanes, 4)).pieces(4) for value in values))
    return concatenate([function(*column) for column in columns])[:lanes]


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


class ByLane(NeonMultiplier):
    """fmla or smlal by lane. One load brings a row's activations for a whole iteration.

    The broadcasts are shuffles, which LLVM folds into the multiplies.
    """

    def load_weights(self, source: Pointer, vectors: int) -> list[Value]:
        """Widen int8 weights to int16 with sshll, eight at a time."""
        if self.dot.weight != INT16 or source.dtype == INT16:
            return super().load_weights(source, vectors)
        # Without `opaque`, LLVM widens the bytes to 32 bits and narrows them again for smlal.
        loads = [(source + at).load(min(8, 4 * vectors - at)) for at in range(0, 4 * vectors, 8)]
        shorts = [loaded.astype(INT16).opaque("w") for loaded in loads]
        return [piece for part in shorts for piece in part.pieces(4)]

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


class Sadalp(NeonMultiplier):
    """smull, smlal and sadalp, which make 16 products in three instructions, on two pipes.

    `multiply` always takes two k-groups. A product from each shares a 16-bit lane, so their two
    weights must not both be -128.
    """

    def multiply(
        self, accumulators: Grid, rows: list[Pointer], weights: Pointer, k_groups: int
    ) -> Grid:
        vectors = len(accumulators[0])
        accumulators = [list(row) for row in accumulators]
        first, second = (self.load(weights + k_group * vectors * 8, vectors) for k_group in (0, 1))
        early, late = broadcast_two(rows[0].view(INT16))
        for number, sums in enumerate(accumulators, 1):
            # The next row loads early. Without `pinned`, LLVM hoists all the loads and then spills.
            following = broadcast_two(rows[number % len(rows)].view(INT16))
            for column in range(vectors):
                half = column % 2  # smull2 and smlal2 take the upper halves.
                products = smull(first[column], early[half]) + smull(second[column], late[half])
                sums[column] += neon("saddlp.v4i32.v8i16", sums[column], products)
            sums[:] = pinned(sums)
            early, late = following
        return accumulators


def broadcast_two(source: Pointer) -> list[list[Value]]:
    """Broadcast two neighbouring elements into a register each, with ld2r.

    Each register is returned as its lower and its upper 8 bytes.
    """
    dtype, lanes = source.dtype, 16 // source.dtype.itemsize
    both = ir.LiteralStructType([llvm_type(dtype, lanes)] * 2)
    loaded = call_returning(f"llvm.aarch64.neon.ld2r.v{lanes}i{128 // lanes}.p0", both, source)
    return [Value(emit().extract_value(loaded, at), dtype).view(INT8).pieces(8) for at in (0, 1)]


def smull(first: Value, second: Value) -> Value:
    """Multiply two vectors of eight int8s into int16s."""
    return call("llvm.aarch64.neon.smull.v8i16", INT16, 8, first, second)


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


_BFLOATS = ir.VectorType(_Bfloat(), 8)


class Bfmmla(Smmla):
    """bfmmla, with the layout of `Smmla`, k-groups of four bfloat16s and float32 accumulators."""

    def accumulate(self, accumulator: Value, activations: Value, weights: Value) -> Value:
        operands = (Value(emit().bitcast(v.ir, _BFLOATS), v.dtype) for v in (activations, weights))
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


class Neon(Isa):
    """The hooks of every Arm tier."""

    multipliers: ClassVar[Mapping[str, type[Multiplier]]] = {
        "fmla": ByLane,
        "fmla_float16": ByLane,
        "fmla_flushing": ByLane,
        "bfmmla": Bfmmla,
        "smlal": ByLane,
        "smlal_halves": ByLane,
        "sadalp": Sadalp,
        "sdot": Sdot,
        "sdot_halves": SdotHalves,
        "smmla": Smmla,
        "smmla_halves": SmmlaHalves,
    }

    def clamp(self, value: Value, low: Operand, high: Operand) -> Value:
        """Use fmax and fmin on floats. Unlike the default, they take -0.0 to be less than 0.0."""
        if value.dtype.kind != "f":
            return super().clamp(value, low, high)
        return math("minimum", math("maximum", value, low), high)

    def extreme(self, which: str, best: Value, value: Value) -> Value:
        """Use fmaxnm or fminnm on floats, after one more instruction that makes a NaN quiet.

        They skip only a quiet NaN, and would replace `best` by a signalling one. A compare and a
        select are two instructions too, but both wait for `best`, and a minimum and a maximum of
        one value would share neither.
        """
        if value.dtype.kind != "f":
            return super().extreme(which, best, value)
        return math(f"{which}num", best, math("canonicalize", value))

    def reciprocal(self, value: Value) -> Value:
        """Use frecpe, and one Newton step with frecps."""

        def refined(eight: Value) -> Value:
            estimate = neon("frecpe.v8f16", eight, eight)
            return estimate * neon("frecps.v8f16", eight, eight, estimate)  # type: ignore[no-any-return]

        assert value.dtype == FLOAT16
        eights = value.resized(round_up(value.lanes, 8)).pieces(8)
        return concatenate([refined(eight) for eight in eights])[: value.lanes]

    def quotient(self, dividend: Value, divisor: Value) -> Value:
        """Use frecpe, one Newton step with frecps, and a correction from the remainder.

        A Cortex-A72, which shares the Cortex-A53's tier, takes far longer over a vector fdiv. Later
        cores do not, and so their tiers divide.
        """
        if not self.tier.runs_on_cortex_a53:
            return super().quotient(dividend, divisor)
        inverse = _by_register(lambda a: neon("frecpe.v4f32", a, a), divisor)
        inverse *= _by_register(lambda a, b: neon("frecps.v4f32", a, a, b), divisor, inverse)
        rough = dividend * inverse
        return math("fmuladd", math("fmuladd", -rough, divisor, dividend), inverse, rough)

    def to_bfloat16(self, value: Value) -> Value:
        """Use bfcvtn and bfcvtn2."""
        rounded = (emit().fptrunc(eight.ir, _BFLOATS) for eight in value.pieces(8))
        bits = llvm_type(BFLOAT16, 8)
        return concatenate([Value(emit().bitcast(eight, bits), BFLOAT16) for eight in rounded])

    def coefficients(self, numbers: Sequence[float], like: Value) -> Sequence[Operand]:
        """Load all but the first from a table, each time that they are used.

        fmla overwrites its addend, so a coefficient that stayed in a register would need a move. A
        load does the same and keeps off the vector pipes.
        """
        lanes = like.lanes
        if not lanes or lanes % 4:  # Scalars and partial registers keep their constants.
            return numbers
        table = opaque_table([number for number in numbers[1:] for _ in range(lanes)], like.dtype)
        return [numbers[0], *((table + at * lanes).load(lanes) for at in range(len(numbers) - 1))]

    def nearest_integers(self, value: Value) -> Value:
        """Use fcvtas."""
        name = "llvm.aarch64.neon.fcvtas.v4i32.v4f32"
        return _by_register(lambda floats: call(name, INT32, 4, floats), value)

    def round_doubles(self, value: Value) -> Value:
        """Use fcvtas to int64, and then sqxtn."""
        name = "llvm.aarch64.neon.fcvtas.v2i64.v2f64"
        wide = [call(name, INT64, 2, pair) for pair in value.pieces(2)]
        return concatenate([call("llvm.aarch64.neon.sqxtn.v2i32", INT32, 2, pair) for pair in wide])

    def high_multiply(self, value: Value, multiplier: Value) -> Value:
        """Use sqrdmulh."""
        return _by_register(lambda a, b: neon("sqrdmulh.v4i32", a, a, b), value, multiplier)

    def high_multiply_shorts(self, value: Value, multiplier: Value) -> Value:
        """Use sqrdmulh."""
        pairs = zip(*(v.resized(round_up(v.lanes, 8)).pieces(8) for v in (value, multiplier)))
        return concatenate([neon("sqrdmulh.v8i16", a, a, b) for a, b in pairs])[: value.lanes]

    def rounding_shift(self, value: Value, shift: Value) -> Value:
        """Use sqadd and srshl.

        srshl rounds ties up, so sqadd first takes 1 off a negative value, unless its shift is 0.
        """
        lowered = math("sadd.sat", value, (value & -shift) >> 31)
        return _by_register(lambda a, b: neon("srshl.v4i32", a, a, b), lowered, -shift)

    def rescale_down(
        self, value: Value, requantization: Mapping[str, Value], signed: bool
    ) -> Value:
        """Use sqrdmulh, ssra if `signed`, and sqshl.

        sqshl leaves the result in the upper 16 bits of each lane, with one bit of fraction.
        `_narrow_rescaled` rounds that bit off, with ties up.
        """
        product = self.high_multiply(value, requantization["multiplier"])
        if signed:
            product += product >> 31  # Taking 1 off a negative value makes its ties round down.
        return neon("sqshl.v4i32", product, product, requantization["left_to_halves"])

    def rescale_once(self, value: Value, requantization: Mapping[str, Value]) -> Value:
        """Use sqdmulh, which rounds down, and then srshl."""
        product = neon("sqdmulh.v4i32", value, value, requantization["multiplier"])
        return neon("srshl.v4i32", product, product, -requantization["right"])

    def saturate_rescaled(self, vectors: Sequence[Value], offset: Value | None) -> Value:
        """Use uzp2, sqadd and sqrshrun."""
        return self._narrow_rescaled("sqrshrun", vectors, offset)

    def to_signed_bytes(self, vectors: Sequence[Value], zero_point: Value) -> Value:
        """Use uzp2, sqadd and sqrshrn."""
        return self._narrow_rescaled("sqrshrn", vectors, zero_point)

    def _narrow_rescaled(self, name: str, vectors: Sequence[Value], offset: Value | None) -> Value:
        """Take the upper half of each lane, add the offset, and round off the bit of fraction.

        uzp2 narrows two registers at once, and runs on either vector pipe.
        """
        joined = concatenate(vectors)
        pairs = joined.resized(round_up(joined.lanes, 8)).pieces(8)
        halves = [pair.view(INT16)[1::2] for pair in pairs]
        if offset is not None:
            halves = [math("sadd.sat", half, (offset * 2).astype(INT16)) for half in halves]
        one = scalar(1, INT32)
        rounded = [call(f"llvm.aarch64.neon.{name}.v8i8", UINT8, 8, half, one) for half in halves]
        return concatenate(rounded)[: joined.lanes]

    def saturate_to_bytes(self, vectors: Sequence[Value], offset: Value | None) -> Value:
        """Use sqxtn, sqadd and sqxtun."""
        joined = concatenate(vectors)
        quarters = joined.resized(round_up(joined.lanes, 8)).pieces(4)
        halves = [call("llvm.aarch64.neon.sqxtn.v4i16", INT16, 4, four) for four in quarters]
        shorts = [concatenate(pair) for pair in zip(halves[::2], halves[1::2])]
        if offset is not None:
            shorts = [math("sadd.sat", short, offset.astype(INT16)) for short in shorts]
        narrowed = [call("llvm.aarch64.neon.sqxtun.v8i8", UINT8, 8, short) for short in shorts]
        return concatenate(narrowed)[: joined.lanes]

    def pause(self) -> None:
        """Use isb, since yield does nothing on most cores."""
        call("llvm.aarch64.isb", None, 0, scalar(15, INT32))  # 15 encodes the option SY.
