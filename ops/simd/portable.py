"""The vector hooks in generic IR: the definition that each instruction set must match."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from ..core.elements import INT16, INT32, INT64, UINT8, limits
from ..target.dots import Dot
from ..target.tiers import Tier, multiplying_by
from .vector import Operand, Pointer, Value, concatenate, math, maximum, minimum, scalar

Grid = list[list[Value]]  # accumulators: a list of vectors for each row of a tile


class Multiplier:
    """Emits one Dot. The default broadcasts activations from memory and widens."""

    loaded_together = 1  # vectors that one load instruction can bring

    def __init__(self, dot: Dot, lanes: int) -> None:
        self.dot = dot
        self.lanes = lanes

    def accumulate(self, accumulator: Value, activations: Value, weights: Value) -> Value:
        """Add to each lane the products of its `depth` activations and weights."""
        if self.dot.is_float:
            return math("fmuladd", activations, weights, accumulator)
        products = activations.astype(INT32) * weights.astype(INT32)
        for start in range(self.dot.kr):
            accumulator += products[start :: self.dot.kr]
        return accumulator

    def load(self, source: Pointer, vectors: int) -> list[Value]:
        """Operands for `vectors` accumulators, loaded a whole register at a time."""
        elements = self.lanes * self.dot.kr
        narrowest = source.dtype if self.dot.is_float else self.dot.weight
        per_load = max(self.lanes * self.dot.accumulator.itemsize // narrowest.itemsize, elements)
        count = vectors * elements
        loads = [(source + at).load(min(per_load, count - at)) for at in range(0, count, per_load)]
        return [piece for loaded in loads for piece in loaded.pieces(elements)]

    def load_weights(self, source: Pointer, vectors: int) -> list[Value]:
        """An operand for each total of a row."""
        loaded = [weights.astype(self.dot.weight) for weights in self.load(source, vectors)]
        if not (self.dot.packing.in_halves and self.dot.weight == INT16):
            return loaded
        joined = concatenate(loaded)
        return [
            piece for half in (joined & 255, joined >> 8) for piece in half.pieces(loaded[0].lanes)
        ]

    def vectors_in(self, accumulators: Grid) -> int:
        """The vectors of channels across a tile."""
        return len(accumulators[0]) // (2 if self.dot.packing.in_halves else 1)

    def broadcasts(self, row: Pointer, k_groups: int) -> list[Value]:
        """For each ply, its `depth` activations in every lane."""
        words = row.view(np.dtype(f"i{self.dot.kr * row.dtype.itemsize}"))
        return [
            (words + k_group).load().splat(self.lanes).view(row.dtype)
            for k_group in range(k_groups)
        ]

    def copies(self, source: Pointer, vectors: int, rows: int) -> Grid:
        """The same vectors for each row of accumulators."""
        return [[(source + at * self.lanes).load(self.lanes) for at in range(vectors)]] * rows

    def begin(self, accumulators: Grid) -> Grid:
        """Rearrange rows of accumulators as `multiply` wants them."""
        return accumulators

    def multiply(
        self, accumulators: Grid, rows: list[Pointer], weights: Pointer, k_groups: int
    ) -> Grid:
        """Advance a matrix tile by `k_groups` packed plies."""
        vectors, accumulators = self.vectors_in(accumulators), [list(row) for row in accumulators]
        activations = [self.broadcasts(row, k_groups) for row in rows]
        for k_group in range(k_groups):
            packed = weights + k_group * vectors * self.lanes * self.dot.kr
            for column, operand in enumerate(self.load_weights(packed, vectors)):
                for sums, row in zip(accumulators, activations):
                    sums[column] = self.accumulate(sums[column], row[k_group], operand)
        return accumulators

    def end(self, accumulators: Grid) -> Grid:
        return accumulators


class Isa:
    """The portable tier, and the base of the others. Hooks take vectors of any length."""

    multipliers: ClassVar[Mapping[str, type[Multiplier]]] = {}

    def __init__(self, tier: Tier) -> None:
        self.tier = tier
        self.lanes = tier.lanes

    def for_dot(self, dot: Dot) -> Isa:
        """With as many lanes as a register has of that Dot's accumulators."""
        return type(self)(multiplying_by(self.tier, dot)) if dot.is_float else self

    def multiplier(self, dot: Dot) -> Multiplier:
        return self.multipliers.get(dot.name, Multiplier)(dot, self.lanes)

    def clamp(self, value: Value, low: Operand, high: Operand) -> Value:
        """A NaN stays a NaN, as in the reference kernels."""
        return minimum(maximum(value, low), high)

    def extreme(self, which: str, best: Value, value: Value) -> Value:
        """The "max" or the "min", in one instruction. A `value` that is a NaN is passed over."""
        return (maximum if which == "max" else minimum)(best, value)

    def in_own_register(self, value: Value) -> Value:
        """Keep LLVM from merging the shuffle that made this register with what follows."""
        return value

    def reciprocal(self, value: Value) -> Value:
        """Of float16s, within an ulp or two."""
        return 1 / value  # type: ignore[no-any-return]

    def quotient(self, dividend: Value, divisor: Value) -> Value:
        """Of finite float32s, within an ulp, for a divisor of 1 to 2**100."""
        return dividend / divisor  # type: ignore[no-any-return]

    def to_bfloat16(self, value: Value) -> Value:
        """The bits of the nearest, for a multiple of 8 float32s. Only tiers with such a Dot can."""
        raise NotImplementedError

    def round_half_away(self, value: Value) -> Value:
        return math("round", value)

    def coefficients(self, numbers: Sequence[float], like: Value) -> Sequence[Operand]:
        """Constants, which multiply-adds on vectors `like` this will add."""
        return numbers

    def nearest_integers(self, value: Value) -> Value:
        """Floats as int32s, with ties away from zero. Those out of range give any value."""
        return self.round_half_away(value).astype(INT32)

    def round_doubles(self, value: Value) -> Value:
        """Float64s as int32s, with ties away from zero. Beyond 2**30 they may saturate."""
        return self.round_half_away(self.clamp(value, -(2**30), 2**30)).astype(INT32)

    def high_multiply(self, value: Value, multiplier: Value) -> Value:
        """The Q31 product of int32s, rounded half up. They must not both be -2**31."""
        return ((value.astype(INT64) * multiplier.astype(INT64) + (1 << 30)) >> 31).astype(INT32)

    def high_multiply_shorts(self, value: Value, multiplier: Value) -> Value:
        """The Q15 product of int16 vectors, rounded half up. They must not both be -2**15."""
        return ((value.astype(INT32) * multiplier.astype(INT32) + (1 << 14)) >> 15).astype(INT16)

    def rounding_shift(self, value: Value, shift: Value) -> Value:
        """Divide by 2**shift, for a shift of 0 to 31, with ties away from zero."""
        mask = (1 << shift) - 1
        threshold = (mask >> 1) - (value >> 31)
        return (value >> shift) + ((value & mask) > threshold).astype(INT32)

    def rescale(self, value: Value, multiplier: Value, left: Value, right: Value) -> Value:
        """The reference kernels' MultiplyByQuantizedMultiplier, with both its roundings."""
        return self.rounding_shift(self.high_multiply(value << left, multiplier), right)

    def rescale_down(
        self, value: Value, requantization: Mapping[str, Value], signed: bool
    ) -> Value:
        """`rescale` for right shifts of 1 or more, from the planes that `scaling` packs.

        Unless `signed`, a negative result need only come out as some value of zero or less.
        The result is for `saturate_rescaled` alone, which may finish the work.
        """
        return self.rounding_shift(
            self.high_multiply(value, requantization["multiplier"]), requantization["right"]
        )

    def rescale_once(self, value: Value, requantization: Mapping[str, Value]) -> Value:
        """A Q31 product and a right shift of 1 or more, with one rounding, whose ties go up."""
        product = (value.astype(INT64) * requantization["multiplier"].astype(INT64)) >> 31
        return ((product.astype(INT32) >> (requantization["right"] - 1)) + 1) >> 1

    def saturate_to_bytes(self, vectors: Sequence[Value], offset: Value | None) -> Value:
        """Join int32 vectors, add an int32 offset of -255 to 255, and saturate to uint8."""
        joined = self.clamp(concatenate(vectors), -(1 << 15), (1 << 15) - 1)
        return self.clamp(joined if offset is None else joined + offset, 0, 255).astype(UINT8)

    def saturate_to_shorts(self, vectors: Sequence[Value]) -> Value:
        """Join one or two int32 registers, and saturate to int16."""
        return self.clamp(concatenate(vectors), *limits(INT16)).astype(INT16)

    def saturate_rescaled(self, vectors: Sequence[Value], offset: Value | None) -> Value:
        """`saturate_to_bytes` for the results of `rescale_down`."""
        return self.saturate_to_bytes(vectors, offset)

    def to_bytes(
        self,
        vectors: Sequence[Value],
        zero_point: Value | None,
        low: Value,
        high: Value | None,
        rescaled: bool = False,
    ) -> Value:
        """Add the zero point to int32 vectors, clamp, and join them as int8 or uint8 bits.

        Counting up from `low` serves both signs. No zero point means that it equals `low`, and
        no `high` that saturation is enough.
        """
        offset = None if zero_point is None else (zero_point - low).astype(INT32)
        above_low = (self.saturate_rescaled if rescaled else self.saturate_to_bytes)(
            vectors, offset
        )
        if high is not None:
            above_low = minimum(above_low, (high - low).astype(UINT8))
        return above_low + low.astype(UINT8)

    def to_signed_bytes(self, vectors: Sequence[Value], zero_point: Value) -> Value:
        """`to_bytes` for the results of `rescale_down`, and the whole range of int8."""
        return self.to_bytes(vectors, zero_point, scalar(-128, INT64), None, rescaled=True)

    def to_shorts(self, vectors: Sequence[Value], low: Value | None, high: Value | None) -> Value:
        """Join int32 vectors as int16s, which saturate, and clamp at the ends that are given."""
        shorts = self.saturate_to_shorts(vectors)
        if low is not None:
            shorts = maximum(shorts, low.astype(INT16))
        return shorts if high is None else minimum(shorts, high.astype(INT16))

    def pause(self) -> None:
        """Tell the core that this is a spin loop."""

    def zeros(self, dot: Dot) -> Value:
        return scalar(0, dot.accumulator).splat(self.lanes)
