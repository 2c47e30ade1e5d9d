"""The instruction-set tiers, as data: register files and ways to multiply."""

import functools
from typing import Any, NamedTuple

from ..core.elements import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    INT8,
    INT16,
    INT32,
    UINT8,
    DType,
    is_quantized,
)


class Dot(NamedTuple):
    """A way to multiply and accumulate. It fixes the layout of packed operands."""

    name: str
    activation: DType
    weight: DType
    depth: int  # neighbouring products that go into one accumulator lane: a ply
    cost: float  # cycles to update one accumulator vector, roughly
    unroll: int = 1  # plies of `depth` in one turn of the inner loop
    by_lane: bool = False  # whether one load covers a row's activations for a whole turn
    ply_multiple: int = 1
    row_multiple: int = 1
    most_rows: int = 8  # of a tile; each takes an address register
    row_cost: float = 0  # cycles of shuffling for each row and ply
    temporaries: int = 0  # registers that the multiply needs beside its operands
    totals: int = 1  # registers for each vector of a tile
    row_registers: int = 1  # that hold a row's activations, if they go by lane
    in_flight: int = 4  # and then the most that hold weights
    # Whether it takes an int16 operand apart, and keeps a total for each byte: the activations
    # if the weights are bytes, and else the weights.
    in_halves: bool = False
    offset: int = 0  # what it takes off each activation, which the bias must make up for
    burst: int = 0  # turns after which its totals join sums of their own, so as to round less
    held: int = 0  # the plies of a panel that is so shallow that it stays in registers
    in_matrices: bool = False  # whether a register holds `row_multiple` evenly spaced rows

    @property
    def is_float(self) -> bool:
        return self.weight.kind == "f" or self.weight == BFLOAT16

    @property
    def accumulator(self) -> DType:
        if self.weight == FLOAT16:
            return FLOAT16
        return FLOAT32 if self.is_float else INT32

    @property
    def is_bytewise(self) -> bool:
        """Bytes have no room to subtract a zero point, so the bias must make up for it."""
        return self.activation.itemsize == 1

    def __hash__(self) -> int:
        return hash(self.name)  # planning asks for it often

    def __repr__(self) -> str:
        return f"{self.name}_holding_{self.held}" if self.held else self.name


@functools.cache
def in_blocks(dot: Dot) -> Dot:
    """For weights whose scale changes along the depth, so that a float total lies beside each."""
    return dot._replace(totals=2)


@functools.cache
def holding(dot: Dot, plies: int) -> Dot:
    return dot._replace(held=plies, most_rows=4)


@functools.cache
def in_halves(dot: Dot, **changes: Any) -> Dot:
    name, cost = f"{dot.name}_halves", 2 * dot.cost
    return dot._replace(name=name, activation=INT16, cost=cost, totals=2, in_halves=True, **changes)


class Tier(NamedTuple):
    name: str
    architecture: str  # as `platform.machine` names it
    features: str
    lanes: int  # accumulators in a register: of 32 bits, unless `floats` sums in 16
    registers: int
    floats: Dot
    shorts: Dot  # exact for any 8-bit operands and zero points
    bytes: Dot | None = None  # faster, for matrix products
    depthwise_bytes: Dot | None = None
    halves: Dot | None = None  # faster than `shorts`, for int16 activations and known weights
    sliding_bytes: Dot | None = None  # for a depthwise filter that fits the registers
    skipping_floats: Dot | None = None  # for products that skip zeros, a ply at a time
    skipping_bytes: Dot | None = None
    matrix_bytes: Dot | None = None  # faster than `bytes`, given enough rows and depth
    reduced: tuple[Dot, ...] = ()  # faster and coarser than `floats`; only options put them here

    def fastest_dot(self, source_type: DType) -> Dot:
        """For a matrix product, if its weights allow."""
        if not is_quantized(source_type):
            return self.floats
        return (self.halves if source_type == INT16 else self.bytes) or self.shorts

    def shorts_for(self, weight_type: DType) -> Dot:
        """Two products of int16s could overflow a total, so such weights are taken apart."""
        return in_halves(self.shorts, temporaries=3) if weight_type == INT16 else self.shorts

    @property
    def is_arm(self) -> bool:
        return self.architecture == "aarch64" and self.name != "portable"

    @property
    def suits_cortex_a53(self) -> bool:
        """Whether that core can run it, so that its errata matter."""
        return self.architecture == "aarch64" and "+lse" not in self.features

    def __hash__(self) -> int:
        return hash(self.name)  # planning asks for it often

    def __repr__(self) -> str:
        return f"{self.architecture}/{self.name}"


FMA = Dot("fma", FLOAT32, FLOAT32, depth=1, cost=0.5, unroll=2)
FMLA = Dot("fmla", FLOAT32, FLOAT32, depth=1, cost=0.5, unroll=4, by_lane=True, in_flight=2)
FMLA_FLOAT16 = Dot("fmla_float16", FLOAT16, FLOAT16, depth=1, cost=0.5, unroll=8, by_lane=True)
# Its rows must be in the lower 16 registers. In nested loops LLVM spills to put more there.
FMLA_BURSTS = FMLA_FLOAT16._replace(name="fmla_bursts", burst=32, most_rows=6)
WIDENING = Dot("widening", INT16, INT16, depth=1, cost=1, unroll=2, temporaries=1)
SMLAL = Dot("smlal", INT16, INT16, depth=1, cost=1, unroll=8, by_lane=True)
SADALP = Dot(
    "sadalp", INT8, INT8, depth=2, cost=1, unroll=2, ply_multiple=2, row_cost=0.15, temporaries=11
)
SMLAL_BYTES = Dot("smlal_bytes", INT8, INT8, depth=1, cost=0.6, ply_multiple=2)
SDOT = Dot("sdot", INT8, INT8, depth=4, cost=0.5, unroll=4, by_lane=True, in_flight=2)
SMMLA = Dot(
    "smmla",
    INT8,
    INT8,
    depth=8,
    cost=0.5,
    unroll=2,
    by_lane=True,
    row_multiple=2,
    row_cost=0.25,
    temporaries=2,
)
BFMMLA = SMMLA._replace(name="bfmmla", activation=BFLOAT16, weight=BFLOAT16, depth=4)
SDOT_HALVES = in_halves(SDOT, row_cost=0.375, row_registers=2, in_flight=4, offset=128)
SMMLA_HALVES = in_halves(SMMLA, row_cost=0.5, temporaries=1)
VPMADDWD = Dot("vpmaddwd", INT16, INT16, depth=2, cost=0.6, unroll=4, temporaries=1)
VPDPBUSD = Dot("vpdpbusd", UINT8, INT8, depth=4, cost=0.5, unroll=2)
TDPBUSD = VPDPBUSD._replace(
    name="tdpbusd", cost=0.1, unroll=16, ply_multiple=16, row_multiple=16, in_matrices=True
)

FMLA_SKIPPING = FMLA._replace(name="fmla_skipping", unroll=1, temporaries=1)
SMLAL_SKIPPING = Dot("smlal_skipping", INT8, INT8, depth=1, cost=0.5)

_AVX2 = "+avx2,+fma,+bmi,+bmi2"
_AVX512 = f"{_AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512vnni"
_AMX = f"{_AVX512},+avx512vbmi,+amx-tile,+amx-int8"
_DOTPROD = "+neon,+lse,+dotprod"
_I8MM = f"{_DOTPROD},+i8mm"

_SMLALS: dict[str, Any] = {"sliding_bytes": SMLAL_BYTES, "skipping_bytes": SMLAL_SKIPPING}
_arm = functools.partial(Tier, skipping_floats=FMLA_SKIPPING)

# Each architecture's tiers, best first.
TIERS = (
    _arm("i8mm", "aarch64", _I8MM, 4, 32, FMLA, SMLAL, SMMLA, SDOT, SMMLA_HALVES, SDOT),
    _arm("dotprod", "aarch64", _DOTPROD, 4, 32, FMLA, SMLAL, SDOT, SDOT, SDOT_HALVES, SDOT),
    _arm("neon", "aarch64", "+neon", 4, 32, FMLA, SMLAL, SADALP, **_SMLALS),
    Tier("portable", "aarch64", "", 4, 16, FMA, WIDENING),
    Tier("amx", "x86_64", _AMX, 16, 32, FMA, VPMADDWD, VPDPBUSD, VPDPBUSD, matrix_bytes=TDPBUSD),
    Tier("avx512vnni", "x86_64", _AVX512, 16, 32, FMA, VPMADDWD, VPDPBUSD, VPDPBUSD),
    Tier("avx2", "x86_64", _AVX2, 8, 16, FMA, VPMADDWD, skipping_floats=FMA),
    Tier("portable", "x86_64", "", 4, 16, FMA, WIDENING),
)


@functools.cache
def with_reduced(tier: Tier, dot: Dot, feature: str) -> Tier:
    """The tier under the same name, on a CPU that also has what a reduced Dot needs."""
    return tier._replace(features=f"{tier.features},+{feature}", reduced=(*tier.reduced, dot))


@functools.cache
def multiplying_by(tier: Tier, dot: Dot) -> Tier:
    """The tier as the steps see it whose floats go through that Dot."""
    lanes = tier.lanes * tier.floats.accumulator.itemsize // dot.accumulator.itemsize
    return tier._replace(floats=dot, lanes=lanes)


class Target(NamedTuple):
    """What a plan is made for."""

    tier: Tier
    threads: int = 1
    level1_bytes: int = 32 << 10
    level2_bytes: int = 256 << 10  # one core's share
    in_order: bool = False  # whether its cores stall on each result that is not ready
    fuse: bool = True
    fast_math: bool | None = None  # None allows float Winograd only where it is safe
