"""The hooks in AVX2, and in AVX-512 with VNNI.

`portable` says what each hook computes. The docstrings here name the instructions that it gets.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import ClassVar

from ..core.elements import FLOAT32, INT16, INT32, INT64, UINT8, UINT16, UINT64, DType
from ..core.sizes import round_up
from ..target.dots import Dot
from .loops import Stage, in_turn
from .portable import EXPONENT_ROUNDER, Grid, Isa, Multiplier
from .vector import Pointer, Value, call, concatenate, math, minimum, pinned, scalar, select, unify

# An AVX-512 intrinsic ends with a mask of lanes and a rounding mode. This mode is the thread's own.
_CURRENT_ROUNDING = 4
_BEYOND_DOUBLED_BYTES = 512  # Half of this saturates a byte, from any zero point.


class RowByRow(Multiplier):
    """Keeps one k-group's weights in registers, and broadcasts one row's activations at a time.

    On floats that gives vbroadcastss and vfmadd.
    """

    def multiply(
        self, accumulators: Grid, rows: list[Pointer], weights: Pointer, k_groups: int
    ) -> Grid:
        vectors = self.vectors_in(accumulators)
        kr = self.dot.kr
        # A vfmadd may overwrite a broadcast that has no later use. The accumulators then wander
        # over AVX2's few registers, and one spills. AVX-512 broadcasts within the instruction.
        keeps_broadcast = self.dot.is_float and vectors == 1 and self.lanes == 8
        for k_group in range(k_groups):
            operands = self.load_weights(weights + k_group * vectors * self.lanes * kr, vectors)
            updated = []
            for before, row in zip(accumulators, rows):
                (activations,) = self.broadcasts(row + k_group * kr, 1)
                after = [self.accumulate(sums, activations, w) for sums, w in zip(before, operands)]
                # With every register in use, a broadcast that LLVM hoists spills an accumulator.
                kept = [*after, activations] if keeps_broadcast else after
                updated.append(pinned(kept, "v")[: len(after)])
            accumulators = updated
        return accumulators


class Vpmaddwd(RowByRow):
    """vpmaddwd and vpaddd, which add two products of int16s into each lane.

    vpmaddubsw would take bytes, but it saturates.
    """

    def accumulate(self, accumulator: Value, activations: Value, weights: Value) -> Value:
        pairs = zip(activations.pieces(16), weights.pieces(16))
        return accumulator + concatenate(
            [call("llvm.x86.avx2.pmadd.wd", INT32, 8, *p) for p in pairs]
        )


class Vpdpwssd(RowByRow):
    """vpdpwssd, which is VNNI's vpmaddwd and vpaddd in one instruction."""

    def accumulate(self, accumulator: Value, activations: Value, weights: Value) -> Value:
        operands = accumulator, activations.view(INT32), weights.view(INT32)
        summed = call("llvm.x86.avx512.vpdpwssd.512", INT32, 16, *operands)
        # LLVM splits an unmasked vpdpwssd in two, to shorten a latency that a tile hides anyway.
        everywhere = scalar(-1, INT32).splat(16).opaque("v") < 0
        return select(everywhere, summed, accumulator).opaque("v")


class SingleProducts(Multiplier):
    """vpmovsxbd or vpmovzxbd, and then a multiply of pairs whose second weights are zero."""

    def __init__(self, pairs: Multiplier) -> None:
        super().__init__(pairs.dot, pairs.lanes)
        self.pairs = pairs

    def load(self, source: Pointer, vectors: int) -> list[Value]:
        return [(source + at * self.lanes).load(self.lanes) for at in range(vectors)]

    def accumulate(self, accumulator: Value, activations: Value, weights: Value) -> Value:
        operands = activations.astype(INT32), weights.view(UINT16).astype(INT32)
        return self.pairs.accumulate(accumulator, *(each.view(INT16) for each in operands))


class Vpdpbusd(RowByRow):
    """vpdpbusd, which adds four products of unsigned and signed bytes into each lane."""

    def accumulate(self, accumulator: Value, activations: Value, weights: Value) -> Value:
        # LLVM 22 takes byte vectors here, and upgrades this older form as it parses.
        operands = accumulator, activations.view(INT32), weights.view(INT32)
        return call("llvm.x86.avx512.vpdpbusd.512", INT32, 16, *operands)


class VpdpbusdLongKGroups(Vpdpbusd):
    """vbroadcasti32x4 and vpdpbusd, for a tile whose rows each have one vector of channels.

    A register holds four channels, and each of those has four lanes for the 16 bytes of a k-group.
    So a row takes only as many registers as its channels need, and `end` sums each channel's lanes.
    """

    def vectors_in(self, accumulators: Grid) -> int:
        return 1

    def load_weights(self, source: Pointer, vectors: int) -> list[Value]:
        return [(source + 64 * at).load(64) for at in range(self.dot.registers.accumulators)]

    def broadcasts(self, row: Pointer, k_groups: int) -> list[Value]:
        words = ((row + 16 * k_group).view(INT32).load(4) for k_group in range(k_groups))
        repeated = [concatenate([each] * 4).opaque("v").view(UINT8) for each in words]
        return [each ^ 128 for each in repeated] if self.dot.packing.offset else repeated

    def begin(self, accumulators: Grid) -> Grid:
        """Put each channel's start into the first of its lanes, and zeros into the others."""
        zeros = scalar(0, INT32).splat(16)
        orders = [
            [16 if lane % 4 else 4 * register + lane // 4 for lane in range(16)]
            for register in range(self.dot.registers.accumulators)
        ]
        return [[start.shuffle(order, zeros) for order in orders] for (start,) in accumulators]

    def end(self, accumulators: Grid) -> Grid:
        """Sum all the rows together. A row of three registers is padded to four."""
        rows = [[*row, row[-1]] if len(row) == 3 else row for row in accumulators]
        sums = _add_neighbours(_add_neighbours([register for row in rows for register in row]))
        pieces = concatenate(sums).pieces(4 * len(rows[0]))
        return [[piece.resized(16)] for piece in pieces[: len(rows)]]


def _add_neighbours(vectors: list[Value]) -> list[Value]:
    """Add each even lane to the next, which leaves one vector for every two."""
    evens, odds = (range(first, 2 * vectors[0].lanes, 2) for first in (0, 1))
    pairs = zip(vectors[0::2], [*vectors[1::2], vectors[-1]])
    return [one.shuffle(evens, other) + one.shuffle(odds, other) for one, other in pairs]


def _even_products(first: Value, second: Value) -> Value:
    """Return the 64-bit products of the even lanes, with vpmuldq."""
    return ((first.view(INT64) << 32) >> 32) * ((second.view(INT64) << 32) >> 32)


def _odd_lanes(value: Value) -> Value:
    """Copy each odd lane into the even lane before it."""
    return value.shuffle([lane | 1 for lane in range(value.lanes)])


def _high_halves(even: Value, odd: Value) -> Value:
    """Return the upper 32 bits of the even and the odd lanes' products, back in lane order."""
    lanes = 2 * even.lanes
    order = [lane + lanes if lane % 2 else lane + 1 for lane in range(lanes)]
    return even.view(INT32).shuffle(order, odd.view(INT32))


def _on_all_lanes(name: str, dtype: DType, *operands: Value) -> Value:
    """Call a masked AVX-512 intrinsic on one register of each float32 operand, with no lane off."""
    rest = scalar(0, dtype).splat(16), scalar(-1, INT16), scalar(_CURRENT_ROUNDING, INT32)
    return call(f"llvm.x86.avx512.mask.{name}.512", dtype, 16, *operands, *rest)  # type: ignore[no-any-return]


class Avx2(Isa):
    """The hooks of every x86 tier but the portable one. Some use AVX-512 if the tier has it."""

    multipliers: ClassVar[Mapping[str, type[Multiplier]]] = {
        "fma": RowByRow,
        "vpmaddwd": Vpmaddwd,
        "vpmaddwd_halves": Vpmaddwd,
        "vpmaddwd_single": SingleProducts,
        "vpdpbusd": Vpdpbusd,
        "vpdpbusd_kr16": VpdpbusdLongKGroups,
    }
    fuses_multiply_adds = True

    def multiplier(self, dot: Dot) -> Multiplier:
        """Use vpdpwssd in place of vpmaddwd if the tier has VNNI."""
        kind = self.multipliers.get(dot.name)
        if kind not in (Vpmaddwd, SingleProducts):
            return super().multiplier(dot)
        pairs = (Vpdpwssd if "+avx512vnni" in self.tier.features else Vpmaddwd)(dot, self.lanes)
        return SingleProducts(pairs) if kind is SingleProducts else pairs

    def in_own_register(self, value: Value) -> Value:
        """Pass each register through empty inline assembly, which costs no instruction."""
        register = 64 if "+avx512bw" in self.tier.features else 32
        if value.lanes * value.dtype.itemsize <= register:
            return value.opaque("v")
        parts = value.pieces(register // value.dtype.itemsize)
        return concatenate([part.opaque("v") for part in parts])

    def _fills_512_bits(self, value: Value) -> bool:
        """Whether the tier has AVX-512, and the vector is one or more of its whole registers."""
        registers, rest = divmod(value.lanes * value.dtype.itemsize, 64)
        return "+avx512bw" in self.tier.features and registers > 0 and not rest

    def times_power_of_two(self, value: Value, rounded: Value) -> Value:
        """Use vscalefps."""
        if not self._fills_512_bits(value):
            return super().times_power_of_two(value, rounded)
        pairs = zip(value.pieces(16), (rounded - EXPONENT_ROUNDER).pieces(16))
        return concatenate([_on_all_lanes("scalef.ps", FLOAT32, *pair) for pair in pairs])

    def rounding_prescale(self, lanes: int) -> int:
        return 2

    def nearest_bytes(self, scaled: Value, zero_point: Value, dtype: DType) -> Value:
        """Use vminps and vcvttps2dq, which makes a NaN or an overflow the lowest int32.

        Between the two packs, vpmulhrsw by a little over a half rounds the ties away from zero.
        """
        whole = self._truncated(minimum(scaled, _BEYOND_DOUBLED_BYTES))
        return self._packed(whole, partial(self._halved, zero_point), dtype)[: scaled.lanes]

    def nearest_bytes_stages(self, lanes: int, zero_point: Value, dtype: DType) -> list[Stage]:
        """Cut the chain in four on AVX2, where a Zen 3 overlaps too little of two iterations."""
        if lanes != 32 or "+avx512bw" in self.tier.features:
            return super().nearest_bytes_stages(lanes, zero_point, dtype)
        to_shorts, *rest = self._packing(lanes, partial(self._halved, zero_point), dtype)
        return [
            lambda scaled: minimum(scaled, _BEYOND_DOUBLED_BYTES),
            lambda bounded: to_shorts(self._truncated(bounded)),
            *rest,
        ]

    def _truncated(self, floats: Value) -> Value:
        if self._fills_512_bits(floats):
            whole = [_on_all_lanes("cvttps2dq", INT32, part) for part in floats.pieces(16)]
        else:
            parts = floats.resized(round_up(floats.lanes, 8)).pieces(8)
            whole = [call("llvm.x86.avx.cvtt.ps2dq.256", INT32, 8, part) for part in parts]
        return concatenate(whole)

    def _halved(self, zero_point: Value, shorts: Value) -> Value:
        half = scalar((1 << 14) + 1, INT16).splat(shorts.lanes)
        return self.high_multiply_shorts(shorts, half) + zero_point.astype(INT16)  # type: ignore[no-any-return]

    def add_quads(self, accumulator: Value, values: Value) -> Value:
        """Use vpmaddubsw and vpmaddwd, with factors of 1."""
        lanes, pairing, widening = 32, "avx2.pmadd.ub.sw", "avx2.pmadd.wd"
        if self._fills_512_bits(values):
            lanes, pairing, widening = 64, "avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"
        ones, short_ones = scalar(1, UINT8).splat(lanes), scalar(1, INT16).splat(lanes // 2)
        quads = []
        for part in values.resized(round_up(values.lanes, lanes)).pieces(lanes):
            unsigned, signed = (part, ones) if part.dtype == UINT8 else (ones, part)
            pairs = call(f"llvm.x86.{pairing}", INT16, lanes // 2, unsigned, signed)
            quads.append(call(f"llvm.x86.{widening}", INT32, lanes // 4, pairs, short_ones))
        return accumulator + concatenate(quads)[: accumulator.lanes]  # type: ignore[no-any-return]

    def high_multiply(self, value: Value, multiplier: Value) -> Value:
        """Use vpmuldq on the even lanes and again on the odd ones, and blend the upper halves."""
        value, multiplier = unify(value, multiplier)
        if value.lanes < 4 or value.lanes % 2:
            return super().high_multiply(value, multiplier)
        even = _even_products(value, multiplier) + (1 << 30)
        odd = _even_products(_odd_lanes(value), _odd_lanes(multiplier)) + (1 << 30)
        return _high_halves(even << 1, odd << 1)  # Doubled, bits 31 to 62 are the upper half.

    def high_multiply_shorts(self, value: Value, multiplier: Value) -> Value:
        """Use vpmulhrsw."""
        name, lanes = "llvm.x86.avx2.pmul.hr.sw", 16
        if "+avx512bw" in self.tier.features and value.lanes % 32 == 0:
            name, lanes = "llvm.x86.avx512.pmul.hr.sw.512", 32
        padded = round_up(value.lanes, lanes)
        pairs = zip(value.resized(padded).pieces(lanes), multiplier.resized(padded).pieces(lanes))
        return concatenate([call(name, INT16, lanes, *pair) for pair in pairs])[: value.lanes]

    def rescale_down(
        self, value: Value, requantization: Mapping[str, Value], signed: bool
    ) -> Value:
        """Use vpmuldq and vpaddq on the even and the odd lanes, a blend, and vpsravd.

        The 64-bit addend, or nudge, holds the halves of both roundings: 2**30 + 2**(30 + right).
        The result is complete, so any hook may read it.
        """
        even = _even_products(value, requantization["multiplier"])
        even += requantization["even_nudge"].view(INT64)
        odd = _even_products(_odd_lanes(value), requantization["odd_multiplier"])
        odd += requantization["odd_nudge"].view(INT64)
        if not signed:
            return _high_halves(even, odd) >> requantization["right_less_one"]
        # Keep one more bit, and take 1 off a negative value so that its ties round down.
        order = [lane + value.lanes * (lane % 2) for lane in range(value.lanes)]
        lowered = (even.view(UINT64) >> 31).view(INT32)
        nudged = lowered.shuffle(order, (odd << 1).view(INT32))
        return (nudged + (value >> 31)) >> requantization["right"]

    def rescale_once(self, value: Value, requantization: Mapping[str, Value]) -> Value:
        """Use the code of `rescale_down`, with a packed nudge of just 2**(30 + right)."""
        return self.rescale_down(value, requantization, signed=False)

    def saturate_to_bytes(self, vectors: Sequence[Value], offset: Value | None) -> Value:
        """Use vpackssdw, vpaddsw, vpackuswb and vpermd."""

        def add_offset(shorts: Value) -> Value:
            return shorts if offset is None else math("sadd.sat", shorts, offset.astype(INT16))

        return self._packed(concatenate(vectors), add_offset, UINT8)

    def _packed(self, values: Value, on_shorts: Callable[[Value], Value], dtype: DType) -> Value:
        """Saturate int32s to int16, apply `on_shorts` to each register, and saturate to bytes."""
        is_wide = "+avx512bw" in self.tier.features and values.lanes % 64 == 0
        lanes = 64 if is_wide else 32
        stages, groups = self._packing(lanes, on_shorts, dtype), values.pieces(lanes)
        return concatenate([in_turn(stages, each.resized(lanes))[: each.lanes] for each in groups])

    def _packing(
        self, lanes: int, on_shorts: Callable[[Value], Value], dtype: DType
    ) -> list[Stage]:
        """Return the stages of `_packed` for four registers, which hold `lanes` in all."""
        name = "llvm.x86.avx512.{}.512" if lanes == 64 else "llvm.x86.avx2.{}"

        def to_shorts(group: Value) -> list[Value]:
            first, second, third, fourth = group.pieces(lanes // 4)
            pairs = (first, second), (third, fourth)
            return [call(name.format("packssdw"), INT16, lanes // 2, *pair) for pair in pairs]

        def to_bytes(shorts: list[Value]) -> Value:
            pack = name.format("packuswb" if dtype == UINT8 else "packsswb")
            return call(pack, dtype, lanes, *map(on_shorts, shorts))  # type: ignore[no-any-return]

        def in_order(packed: Value) -> Value:
            # The packs work within each 128 bits, which leaves the groups of four bytes transposed.
            order = [at for start in range(4) for at in range(start, lanes // 4, 4)]
            # Otherwise LLVM merges this shuffle with a store's, and moves single bytes.
            return self.in_own_register(packed.view(INT32).shuffle(order)).view(dtype)

        return [to_shorts, to_bytes, in_order]

    def saturate_to_shorts(self, vectors: Sequence[Value]) -> Value:
        """Use vpackssdw and vpermq."""
        joined = concatenate(vectors)
        lanes = 32 if "+avx512bw" in self.tier.features else 16
        name = "llvm.x86.avx512.packssdw.512" if lanes == 32 else "llvm.x86.avx2.packssdw"
        # The pack alternates 64 bits from each of its two operands, and `order` undoes that.
        order = [*range(0, lanes // 4, 2), *range(1, lanes // 4, 2)]
        results = []
        for group in joined.pieces(lanes):
            packed = call(name, INT16, lanes, *group.resized(lanes).pieces(lanes // 2))
            # If LLVM sees that only some lanes are stored, it narrows their code, and may abort.
            ordered = self.in_own_register(packed.view(INT64).shuffle(order))
            results.append(ordered.view(INT16)[: group.lanes])
        return concatenate(results)

    def pause(self) -> None:
        """Use pause."""
        call("llvm.x86.sse2.pause", None, 0)
