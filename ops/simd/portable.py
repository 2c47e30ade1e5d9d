"""The hooks: vector operations that a tier may implement with its own instructions.

`Multiplier` has the hooks that multiply and accumulate for one Dot, and `Isa` has all the others.
Each but `to_bfloat16` is defined here in generic IR, with the inputs that it allows. On those an
override in `arm` or `x86` must give the same results, except for the sign of a float zero and where
a docstring allows an error. tests/ops/simd checks that for each hook on each tier.

Requantization is a rescale of int32s, and then a narrowing that can read its result:

    rescale         to_shorts or to_bytes
    rescale_once    to_shorts or to_bytes
    rescale_down    to_signed_bytes, or to_bytes with `rescaled` set
    a float32 fma   saturate_rounded

`to_shorts` adds a clamp to `saturate_to_shorts`. `to_bytes` adds one to `saturate_to_bytes`, or to
`saturate_rescaled` if `rescaled` is set. In the rescales, `left` and `right` are shift counts.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

import numpy as np

from ..core.elements import FLOAT32, INT16, INT32, INT64, UINT8, DType, limits
from ..numerics.fma_requantization import ROUNDER_BITS
from ..target.dots import Dot
from ..target.tiers import Tier, multiplying_by
from .loops import Stage
from .vector import Operand, Pointer, Value, concatenate, math, maximum, minimum, scalar, select

# These are a tile's accumulators: a list of vectors for each of its rows.
Grid = list[list[Value]]
Addends = Callable[[int], list[Value]]
Prefetch = Callable[[], None]  # Calling it emits one prefetch.
# Adding it to a float32 rounds that to an integer, and leaves the integer plus 254 in the low bits.
EXPONENT_ROUNDER = 1.5 * 2**23 + 254


class Multiplier:
    """Emits the multiply-accumulate code of one Dot.

    A GEMM tile calls `begin` once, `multiply` for each iteration along the depth, and then `end`.
    A k-group is the `kr` elements of the depth that one instruction adds into a lane, and weights
    are packed as [k-group, channel, kr]: see compute/gemm/__init__.py. This default broadcasts each
    row's activations from memory, and widens integers to 32 bits. Integer accumulators wrap.

    A Dot that is `in_halves` multiplies the low and the high bytes of one int16 operand apart, into
    twice as many accumulators. That operand is the weights if they are int16s, and otherwise the
    activations.
    """

    loaded_together = 1  # One load instruction can fill this many vector registers.

    def __init__(self, dot: Dot, lanes: int) -> None:
        self.dot = dot
        self.lanes = lanes

    def accumulate(self, accumulator: Value, activations: Value, weights: Value) -> Value:
        """Add to each lane of the accumulator the products of its `kr` activations and weights.

        A float product is fused with its addition if the tier has such an instruction.
        """
        if self.dot.is_float:
            return math("fmuladd", activations, weights, accumulator)
        products = activations.astype(INT32) * weights.astype(INT32)
        for start in range(self.dot.kr):
            accumulator += products[start :: self.dot.kr]
        return accumulator

    def load(self, source: Pointer, vectors: int) -> list[Value]:
        """Return the operands for `vectors` accumulators, loaded a whole register at a time."""
        elements = self.lanes * self.dot.kr
        # Weights may be stored as int8 for a wider Dot. A float Dot then loads a whole register of
        # bytes, and an integer Dot only as many as fill a register once they are widened.
        sizing_type = source.dtype if self.dot.is_float else self.dot.weight
        register_bytes = self.lanes * self.dot.accumulator.itemsize
        per_load = max(register_bytes // sizing_type.itemsize, elements)
        count = vectors * elements
        loads = [(source + at).load(min(per_load, count - at)) for at in range(0, count, per_load)]
        return [piece for loaded in loads for piece in loaded.pieces(elements)]

    def load_weights(self, source: Pointer, vectors: int) -> list[Value]:
        """Return one k-group's weights in the Dot's type, as an operand for each accumulator.

        They may be stored compressed, as int8. If they are the operand that is `in_halves`, the
        operands with the low bytes come first, and those with the high bytes follow.
        """
        loaded = [weights.astype(self.dot.weight) for weights in self.load(source, vectors)]
        if not (self.dot.packing.in_halves and self.dot.weight == INT16):
            return loaded
        joined = concatenate(loaded)
        return [
            piece for half in (joined & 255, joined >> 8) for piece in half.pieces(loaded[0].lanes)
        ]

    def vectors_in(self, accumulators: Grid) -> int:
        """Return how many vectors of channels the tile has in a row."""
        return len(accumulators[0]) // (2 if self.dot.packing.in_halves else 1)

    def broadcasts(self, row: Pointer, k_groups: int) -> list[Value]:
        """Return a vector for each of the next k-groups, with its `kr` activations in all lanes.

        `k_groups` is at most the Dot's `unroll`. An override may overread: unless the activations
        are float32, the caller must make `unroll` whole k-groups readable at `row`.
        """
        words = row.view(np.dtype(f"i{self.dot.kr * row.dtype.itemsize}"))
        return [
            (words + k_group).load().splat(self.lanes).view(row.dtype)
            for k_group in range(k_groups)
        ]

    def copies(self, source: Pointer, vectors: int, rows: int) -> Grid:
        """Return `rows` rows of accumulators, each starting as the `vectors` at `source`."""
        loaded = [(source + at * self.lanes).load(self.lanes) for at in range(vectors)]
        return [list(loaded) for _ in range(rows)]

    def begin(self, accumulators: Grid) -> Grid:
        """Rearrange rows of accumulators into the layout that `multiply` works on."""
        return accumulators

    def multiply(
        self, accumulators: Grid, rows: list[Pointer], weights: Pointer, k_groups: int
    ) -> Grid:
        """Add to a tile's accumulators the products of `k_groups` k-groups along the depth.

        `rows` point at each row's activations. `k_groups` is at most the Dot's `unroll`, and a
        multiple of its `k_group_multiple`. If the Dot is `in_halves`, each row has the accumulators
        of the low bytes first, and then those of the high bytes.
        """
        vectors = self.vectors_in(accumulators)
        accumulators = [list(row) for row in accumulators]  # The caller's rows may be one list.
        activations = [self.broadcasts(row, k_groups) for row in rows]
        for k_group in range(k_groups):
            packed = weights + k_group * vectors * self.lanes * self.dot.kr
            for column, operand in enumerate(self.load_weights(packed, vectors)):
                for sums, row in zip(accumulators, activations):
                    sums[column] = self.accumulate(sums[column], row[k_group], operand)
        return accumulators

    def end(self, accumulators: Grid) -> Grid:
        """Undo `begin`, and return the accumulators as rows."""
        return accumulators


class Pipelined(Multiplier):
    """A Multiplier whose iterations hand operands on to each other, in registers."""

    def preload(self, rows: list[Pointer], weights: Pointer, vectors: int) -> Grid:
        """Return the operands that the first iteration finds in registers."""
        raise NotImplementedError

    def iterate(
        self,
        accumulators: Grid,
        rows: list[Pointer],
        weights: Pointer,
        k_groups: int,
        preloaded: Grid,
        prefetches: list[Prefetch],
        is_last: bool,
    ) -> tuple[Grid, Grid]:
        """Do as `multiply` does, and spread the prefetches among the multiplies.

        Return the accumulators and the next iteration's operands. The last iteration loads none.
        """
        raise NotImplementedError

    def multiply(
        self, accumulators: Grid, rows: list[Pointer], weights: Pointer, k_groups: int
    ) -> Grid:
        preloaded = self.preload(rows, weights, len(accumulators[0]))
        return self.iterate(accumulators, rows, weights, k_groups, preloaded, [], is_last=True)[0]


class Isa:
    """The portable tier, and the base class of the others.

    A hook takes vectors of any length, unless it says otherwise. A "register" is a vector of
    `lanes` accumulators. They have 32 bits, unless the Isa is `for_dot` of a float16 Dot.
    """

    # These are keyed by the Dot's name. Any other Dot gets the default Multiplier.
    multipliers: ClassVar[Mapping[str, type[Multiplier]]] = {}
    fuses_multiply_adds = False  # If it is set, "fmuladd" never rounds its product.

    def __init__(self, tier: Tier) -> None:
        self.tier = tier
        self.lanes = tier.lanes

    def for_dot(self, dot: Dot) -> Isa:
        """Return this Isa with as many lanes as a register has of that Dot's accumulators."""
        return type(self)(multiplying_by(self.tier, dot)) if dot.is_float else self

    def multiplier(self, dot: Dot) -> Multiplier:
        """Return the tier's Multiplier for one of its Dots."""
        return self.multipliers.get(dot.name, Multiplier)(dot, self.lanes)

    def clamp(self, value: Value, low: Operand, high: Operand) -> Value:
        """Return min(max(value, low), high), for integers or floats.

        A `value` that is a NaN stays a NaN, as in the reference kernels. The bounds must not be
        NaNs.
        """
        return minimum(maximum(value, low), high)

    def extreme(self, which: str, best: Value, value: Value) -> Value:
        """Return the "max" or the "min" of two values.

        If `value` is any NaN, the result is `best`. If `best` is one, tiers differ.
        """
        return (maximum if which == "max" else minimum)(best, value)

    def in_own_register(self, value: Value) -> Value:
        """Return the vector unchanged, but keep LLVM from merging what made it with what follows.

        The vector must fill whole 128-bit registers.
        """
        return value

    def reciprocal(self, value: Value) -> Value:
        """Return 1 / value within 2 ulp, for a vector of float16s from 1 to infinity."""
        return 1 / value  # type: ignore[no-any-return]

    def quotient(self, dividend: Value, divisor: Value) -> Value:
        """Divide float32s within 1 ulp, for a finite dividend and a divisor of 1 to 2**100.

        An override may multiply by a reciprocal. The bound is a round number well below 2**126,
        beyond which that would be subnormal.
        """
        return dividend / divisor  # type: ignore[no-any-return]

    def times_power_of_two(self, value: Value, rounded: Value) -> Value:
        """Return value * 2**n, for float32s from 0.5 to 2 or NaNs, and a whole n of -250 to 250.

        `rounded` is n + EXPONENT_ROUNDER. The power is applied in two factors, so that the result
        can overflow or be subnormal.
        """
        bits = rounded.view(INT32)
        first = bits >> 1 << 23
        return value * first.view(FLOAT32) * ((bits << 23) - first).view(FLOAT32)  # type: ignore[no-any-return]

    def to_bfloat16(self, value: Value) -> Value:
        """Round a multiple of 8 float32s to bfloat16, with ties to even, and return the bits.

        Only a tier with a bfloat16 Dot has this hook. Its definition is in `numerics.bfloat16`.
        """
        raise NotImplementedError

    def round_half_away(self, value: Value) -> Value:
        """Round floats to whole floats, with ties away from zero."""
        return math("round", value)

    def coefficients(self, numbers: Sequence[float], like: Value) -> Sequence[Operand]:
        """Return a polynomial's coefficients as operands for multiply-adds on vectors `like` this.

        They keep their values. An override only changes how they get into registers.
        """
        return numbers

    def nearest_integers(self, value: Value) -> Value:
        """Round float32s to int32s, with ties away from zero.

        A NaN or a value out of range gives an unspecified result.
        """
        return self.round_half_away(value).astype(INT32)

    def rounding_prescale(self, lanes: int) -> int:
        """Return the factor by which `nearest_bytes` wants so many floats multiplied."""
        return 1

    def nearest_bytes(self, scaled: Value, zero_point: Value, dtype: DType) -> Value:
        """Round float32s with ties away from zero, add the zero point, and saturate to bytes.

        The floats come multiplied by `rounding_prescale`, which a caller can fold into a factor.
        The zero point is a scalar int64 within the type's range. A NaN gives the lowest byte.
        """
        least, most = ((limit - zero_point).astype(FLOAT32) for limit in limits(dtype))
        bounded = minimum(select(scaled > least, scaled, least), most)
        return self.nearest_integers(bounded).astype(dtype) + zero_point.astype(dtype)  # type: ignore[no-any-return]

    def nearest_bytes_stages(self, lanes: int, zero_point: Value, dtype: DType) -> list[Stage]:
        """Return `nearest_bytes` of so many lanes as the stages of a software pipeline."""
        return [lambda scaled: self.nearest_bytes(scaled, zero_point, dtype)]

    def add_quads(self, accumulator: Value, values: Value) -> Value:
        """Add to each int32 lane the four int8s or uint8s in its place."""
        for start in range(4):
            accumulator += values[start::4].astype(INT32)
        return accumulator

    def round_doubles(self, value: Value) -> Value:
        """Round an even number of float64s to int32s, with ties away from zero.

        A value beyond +-2**30 gives some result that is at least that far out. None may be a NaN.
        """
        return self.round_half_away(self.clamp(value, -(2**30), 2**30)).astype(INT32)

    def high_multiply(self, value: Value, multiplier: Value) -> Value:
        """Return (value * multiplier + 2**30) >> 31, for int32s that are not both -2**31.

        This is gemmlowp's SaturatingRoundingDoublingHighMul, without the case that saturates.
        """
        return ((value.astype(INT64) * multiplier.astype(INT64) + (1 << 30)) >> 31).astype(INT32)

    def high_multiply_shorts(self, value: Value, multiplier: Value) -> Value:
        """Return (value * multiplier + 2**14) >> 15, for int16 vectors that are not both -2**15."""
        return ((value.astype(INT32) * multiplier.astype(INT32) + (1 << 14)) >> 15).astype(INT16)

    def rounding_shift(self, value: Value, shift: Value) -> Value:
        """Divide int32s by 2**shift, for a shift of 0 to 31, with ties away from zero.

        This is gemmlowp's RoundingDivideByPOT.
        """
        mask = (1 << shift) - 1
        threshold = (mask >> 1) - (value >> 31)
        return (value >> shift) + ((value & mask) > threshold).astype(INT32)

    def rescale(self, value: Value, multiplier: Value, left: Value, right: Value) -> Value:
        """Return the reference kernels' MultiplyByQuantizedMultiplier, with both its roundings."""
        return self.rounding_shift(self.high_multiply(value << left, multiplier), right)

    def rescale_down(
        self, value: Value, requantization: Mapping[str, Value], signed: bool
    ) -> Value:
        """Start `rescale` on one register, with no left shift and a right shift of 1 to 31.

        The result may be unfinished: NEON leaves the last rounding to the narrowing. So only
        `saturate_rescaled` and `to_signed_bytes` may read it. `requantization` has the vectors that
        `numerics.scaling` packs for this tier.

        `signed` asks for exact negative results. Without it they are only some value of zero or
        less, which the caller must clamp away. With it, the Q31 product's magnitude plus
        2**(right - 1) must be below 2**31 - 2: x86 holds that sum in an int32, and the 2 leaves
        room for the two roundings. `pack_requantization` checks that bound.
        """
        return self.rounding_shift(
            self.high_multiply(value, requantization["multiplier"]), requantization["right"]
        )

    def rescale_once(self, value: Value, requantization: Mapping[str, Value]) -> Value:
        """Return value * multiplier / 2**(31 + right), rounded once, with ties up.

        It takes one register, a right shift of 1 to 31, and the vectors that `numerics.scaling`
        packs for `Rounding.SINGLE`.
        """
        product = (value.astype(INT64) * requantization["multiplier"].astype(INT64)) >> 31
        return ((product.astype(INT32) >> (requantization["right"] - 1)) + 1) >> 1

    def saturate_to_bytes(self, vectors: Sequence[Value], offset: Value | None) -> Value:
        """Join int32 vectors, add a scalar int32 offset of -255 to 255, and saturate to uint8."""
        joined = self.clamp(concatenate(vectors), -(1 << 15), (1 << 15) - 1)
        return self.clamp(joined if offset is None else joined + offset, 0, 255).astype(UINT8)

    def saturate_to_shorts(self, vectors: Sequence[Value]) -> Value:
        """Join int32 vectors, and saturate to int16."""
        return self.clamp(concatenate(vectors), *limits(INT16)).astype(INT16)

    def saturate_rescaled(self, vectors: Sequence[Value], offset: Value | None) -> Value:
        """Apply `saturate_to_bytes` to the results of `rescale_down`."""
        return self.saturate_to_bytes(vectors, offset)

    def saturate_rounded(self, vectors: Sequence[Value], dtype: DType) -> Value:
        """Join int32 vectors of ROUNDER_BITS plus an int16, and saturate those int16s to bytes."""
        low = limits(dtype)[0]
        above_low = [vector - (ROUNDER_BITS + low) for vector in vectors]
        return self.to_bytes(above_low, None, scalar(low, INT64), None).view(dtype)

    def addends(self, source: Pointer) -> Addends:
        """Return a function that gives the register at `source` to each of some multiply-adds."""
        loaded = source.load(self.lanes)
        return lambda count: [loaded] * count

    def to_bytes(
        self,
        vectors: Sequence[Value],
        zero_point: Value | None,
        low: Value,
        high: Value | None,
        rescaled: bool = False,
    ) -> Value:
        """Add the zero point to int32 vectors, clamp, and join them as int8 or uint8 bits.

        It counts up from `low`, so that one unsigned saturation serves both types. `zero_point` may
        be None if it equals `low`, and `high` if it is `low` + 255. `rescaled` says that the
        vectors come from `rescale_down`.
        """
        offset = None if zero_point is None else (zero_point - low).astype(INT32)
        saturate = self.saturate_rescaled if rescaled else self.saturate_to_bytes
        above_low = saturate(vectors, offset)
        # LLVM 20 aborts if a few bytes are cut from a sum of 48, so such a sum is done in parts.
        parts = above_low.pieces(32) if above_low.lanes % 32 else [above_low]
        if high is not None:
            parts = [minimum(part, (high - low).astype(UINT8)) for part in parts]
        return concatenate([part + low.astype(UINT8) for part in parts])

    def to_signed_bytes(self, vectors: Sequence[Value], zero_point: Value) -> Value:
        """Join `rescale_down`'s results, add a scalar int64 zero point, and saturate to int8."""
        return self.to_bytes(vectors, zero_point, scalar(-128, INT64), None, rescaled=True)

    def to_shorts(self, vectors: Sequence[Value], low: Value | None, high: Value | None) -> Value:
        """Join int32 vectors, saturate to int16, and clamp to each bound that is not None."""
        shorts = self.saturate_to_shorts(vectors)
        if low is not None:
            shorts = maximum(shorts, low.astype(INT16))
        return shorts if high is None else minimum(shorts, high.astype(INT16))

    def pause(self) -> None:
        """Tell the core that it is in a spin loop. This changes no value."""

    def zeros(self, dot: Dot) -> Value:
        """Return a register of that Dot's accumulators, all zero."""
        return scalar(0, dot.accumulator).splat(self.lanes)
