"""The hooks in NEON, with the dot-product, i8mm, float16 and bfloat16 extensions.

`portable` says what each hook computes. The docstrings here name the instructions that it gets.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

from ..core.elements import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    INT16,
    INT32,
    INT64,
    UINT8,
    UINT32,
    DType,
    limits,
)
from ..core.sizes import round_up
from .arm_multipliers import (
    BFLOATS,
    Bfmmla,
    ByLane,
    Sdot,
    SdotHalves,
    SmlalSingle,
    Smmla,
    SmmlaHalves,
    Smull,
    neon,
)
from .arm_pipelined import FmlaInOrder, Sadalp, SadalpInOrder
from .portable import Addends, Isa, Multiplier
from .vector import (
    Operand,
    Pointer,
    Value,
    call,
    concatenate,
    emit,
    llvm_type,
    math,
    minimum,
    opaque_table,
    scalar,
    unify,
)

# Only an in-order core quantizes so many floats at once, and only there is fcvtas as quick as an
# addition. On the other cores it keeps one pipe busy for two cycles.
_LANES_TO_CONVERT = 32


def _by_register(function: Callable[..., Value], *operands: Value) -> Value:
    """Apply a four-lane instruction to 32-bit vectors of any length, or to scalars."""
    values = unify(*operands)
    lanes = values[0].lanes
    if not lanes:
        return function(*(value.splat(4) for value in values))[0]
    columns = zip(*(value.resized(round_up(lanes, 4)).pieces(4) for value in values))
    return concatenate([function(*column) for column in columns])[:lanes]


def _low_bytes(words: Value, dtype: DType) -> Value:
    """Narrow 32-bit lanes with uzp1. LLVM would use a tbl of four registers, which is slower."""
    if words.lanes < 16 or words.lanes % 16:
        return words.astype(dtype)
    shorts = [pair.view(INT16)[0::2].opaque("w") for pair in words.pieces(8)]
    return concatenate(shorts).view(dtype)[0::2]


class Neon(Isa):
    """The hooks of every Arm tier."""

    multipliers: ClassVar[Mapping[str, type[Multiplier]]] = {
        "fmla": ByLane,
        "fmla_in_order": FmlaInOrder,
        "fmla_float16": ByLane,
        "fmla_flushing": ByLane,
        "bfmmla": Bfmmla,
        "smlal": ByLane,
        "smlal_halves": ByLane,
        "smlal_single": SmlalSingle,
        "sadalp": Sadalp,
        "sadalp_in_order": SadalpInOrder,
        "sadalp_subtracting": Sadalp,
        "smull": Smull,
        "sdot": Sdot,
        "sdot_halves": SdotHalves,
        "smmla": Smmla,
        "smmla_halves": SmmlaHalves,
    }
    fuses_multiply_adds = True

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
        rounded = (emit().fptrunc(eight.ir, BFLOATS) for eight in value.pieces(8))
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

    def rounding_prescale(self, lanes: int) -> int:
        return 1 if lanes >= _LANES_TO_CONVERT else 2

    def nearest_bytes(self, scaled: Value, zero_point: Value, dtype: DType) -> Value:
        """Use fmaxnm, orr, fadd, umin and uzp1, or fcvtas in place of the orr and the fadd.

        Setting the lowest bit moves a tie away from zero, and nothing else onto one. The addition
        rounds to a multiple of 2, and leaves half of that in the low bits.
        """
        if scaled.lanes >= _LANES_TO_CONVERT:
            low, high = (limit - zero_point for limit in limits(dtype))
            whole = self.nearest_integers(math("maxnum", scaled, low.astype(FLOAT32)))
            return _low_bytes(minimum(whole, high.astype(INT32)), dtype) + zero_point.astype(dtype)  # type: ignore[no-any-return]
        rounder = (2 * zero_point).astype(FLOAT32) + 1.5 * 2**24
        least, most = ((2 * (limit - zero_point)).astype(FLOAT32) for limit in limits(dtype))
        rounded = (math("maxnum", scaled, least).view(INT32) | 1).view(FLOAT32) + rounder
        return _low_bytes(minimum(rounded.view(UINT32), (most + rounder).view(UINT32)), dtype)

    def add_quads(self, accumulator: Value, values: Value) -> Value:
        """Use saddlp and sadalp, or their unsigned forms."""
        name = f"llvm.aarch64.neon.{'s' if values.dtype.kind == 'i' else 'u'}addlp"
        registers = values.resized(round_up(values.lanes, 16)).pieces(16)
        pairs = [call(f"{name}.v8i16.v16i8", INT16, 8, register) for register in registers]
        quads = [call(f"{name}.v4i32.v8i16", INT32, 4, register) for register in pairs]
        return accumulator + concatenate(quads)[: accumulator.lanes]  # type: ignore[no-any-return]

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

    def saturate_rounded(self, vectors: Sequence[Value], dtype: DType) -> Value:
        """Use uzp1, and sqxtn or sqxtun."""
        joined = concatenate(vectors)
        name = f"llvm.aarch64.neon.{'sqxtun' if dtype == UINT8 else 'sqxtn'}.v8i8"
        pairs = joined.resized(round_up(joined.lanes, 8)).pieces(8)
        narrowed = [call(name, dtype, 8, pair.view(INT16)[0::2]) for pair in pairs]
        return concatenate(narrowed)[: joined.lanes]

    def addends(self, source: Pointer) -> Addends:
        """Load each one, since fmla overwrites it, and a move would take a vector pipe.

        On a Cortex-A53 a load holds up that pipe for longer, so its tier moves.
        """
        if self.tier.runs_on_cortex_a53:
            return super().addends(source)

        def load(count: int) -> list[Value]:
            addresses = [source]
            while len(addresses) < count:
                addresses.append(addresses[-1].opaque())  # Otherwise LLVM would merge the loads.
            return [address.load(self.lanes) for address in addresses]

        return load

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
