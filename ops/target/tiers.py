"""The instruction-set tiers, as data: register files and ways to multiply."""

import functools
from typing import NamedTuple

from ..core.elements import INT16, DType, is_quantized
from .cores import UNKNOWN_CORE, Core, MemorySystem, costs_of
from .dots import (
    FMA,
    FMLA,
    FMLA_SKIPPING,
    SADALP,
    SDOT,
    SDOT_HALVES,
    SMLAL,
    SMLAL_BYTES,
    SMLAL_SKIPPING,
    SMMLA,
    SMMLA_HALVES,
    TDPBUSD,
    VPDPBUSD,
    VPMADDWD,
    WIDENING,
    Dot,
    RegisterUse,
    in_halves,
)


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
        return (
            in_halves(self.shorts, RegisterUse(temporaries=3))
            if weight_type == INT16
            else self.shorts
        )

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


_AVX2 = "+avx2,+fma,+bmi,+bmi2"
_AVX512 = f"{_AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512vnni"
_AMX = f"{_AVX512},+avx512vbmi,+amx-tile,+amx-int8"
_DOTPROD = "+neon,+lse,+dotprod"
_I8MM = f"{_DOTPROD},+i8mm"

_arm = functools.partial(Tier, skipping_floats=FMLA_SKIPPING)

# Each architecture's tiers, best first.
TIERS = (
    _arm("i8mm", "aarch64", _I8MM, 4, 32, FMLA, SMLAL, SMMLA, SDOT, SMMLA_HALVES, SDOT),
    _arm("dotprod", "aarch64", _DOTPROD, 4, 32, FMLA, SMLAL, SDOT, SDOT, SDOT_HALVES, SDOT),
    _arm(
        "neon",
        "aarch64",
        "+neon",
        4,
        32,
        FMLA,
        SMLAL,
        SADALP,
        sliding_bytes=SMLAL_BYTES,
        skipping_bytes=SMLAL_SKIPPING,
    ),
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
    core: Core = UNKNOWN_CORE
    memory: MemorySystem = MemorySystem()
    fuse: bool = True
    fast_math: bool | None = None  # None allows float Winograd only where it is safe
    algorithm: str = ""  # Tests and benchmarks name one here, to force it wherever it applies.

    @property
    def costs(self) -> Core:
        """The record that cost models read: the core's own, if it describes this tier."""
        return costs_of(self.core, self.tier.name)
