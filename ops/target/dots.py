"""The ways to multiply and accumulate, each described as data.

A Dot fixes how the operands are packed, how the inner loop is shaped, and what a tile costs. The
code that it emits is a `Multiplier` in `ops/simd`.

A k-group is the `kr` neighbouring products along the depth that one instruction adds into a lane.
"""

import functools
from typing import NamedTuple

from ..core.elements import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    INT8,
    INT16,
    INT32,
    UINT8,
    DType,
    sign_offset,
)


class Packing(NamedTuple):
    """How a Dot wants its operands laid out, beyond its `kr`."""

    k_group_multiple: int = 1  # The depth is padded to a multiple of this many k-groups.
    row_multiple: int = 1  # One instruction takes this many rows.
    # If set, a register holds `row_multiple` evenly spaced rows, as in AMX.
    is_amx: bool = False
    # If set, an int16 operand is split into its low and high bytes, and each gets an accumulator.
    # That operand is the activations if the weights are bytes, and otherwise the weights.
    in_halves: bool = False
    # If set, each odd k-group holds -1 - w for a weight w, and its products are subtracted. That
    # also adds the k-group's activations, which the row sums cancel.
    complements: bool = False
    offset: int = 0  # This is subtracted from each activation, and the bias makes up for it.
    # These say whether an inner product cancels the activations' zero point, and the weights'.
    cancels_zero_points: tuple[bool, bool] = (False, False)


class InnerLoop(NamedTuple):
    """The shape of the loop along the depth."""

    unroll: int = 1  # One iteration takes this many k-groups.
    by_lane: bool = False  # If set, one load covers a row's activations for a whole iteration.
    # Unless this is 0, the accumulators are added into separate sums after this many iterations,
    # so that they round less.
    flush_interval: int = 0
    # Unless this is 0, the loop is weight-stationary: a panel has just this many k-groups, and they
    # stay in registers for all its tiles.
    stationary_k_groups: int = 0
    # If set, vectors run along the depth of both operands, and a k-group is a whole vector. The
    # value is the Dot that multiplies two such vectors, lane by lane.
    along_depth: "Dot | None" = None


class RegisterUse(NamedTuple):
    """The registers that a tile takes, which bound its size."""

    max_rows: int = 8  # Each row of a tile takes an address register.
    accumulators: int = 1  # Each vector of a tile takes this many.
    temporaries: int = 0  # The multiply needs this many beside its operands.
    per_row: int = 1  # These hold a row's activations, if the loop goes by lane.
    # At most this many hold weights at once, if the loop goes by lane or along the depth.
    weights: int = 4


class Cycles(NamedTuple):
    """Rough costs for one k-group. They are estimates from the instructions' throughput."""

    per_vector: float  # This updates one vector of accumulators.
    per_row: float = 0  # This shuffles one row's activations into place.


class Dot(NamedTuple):
    """One way to multiply and accumulate."""

    name: str
    activation: DType
    weight: DType
    kr: int
    cycles: Cycles
    loop: InnerLoop = InnerLoop()
    packing: Packing = Packing()
    registers: RegisterUse = RegisterUse()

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
        """Whether the activations are bytes, which keep their zero point for the bias to cancel."""
        return self.activation.itemsize == 1

    def __hash__(self) -> int:
        return hash(self.name)  # Planning hashes it often, and the name is quickest.

    def __repr__(self) -> str:
        if self.loop.along_depth:
            operands = f"{self.kr}_{self.activation}_by_{self.weight}"
            return f"{self.name}_of_{operands}_in_{self.registers.weights}_columns"
        k_groups = self.loop.stationary_k_groups
        return f"{self.name}_stationary_{k_groups}" if k_groups else self.name


@functools.cache
def in_blocks(dot: Dot) -> Dot:
    """Return the Dot for weights whose scale changes along the depth.

    A float accumulator then lies beside each integer one.
    """
    return dot._replace(registers=dot.registers._replace(accumulators=2))


@functools.cache
def weight_stationary(dot: Dot, k_groups: int) -> Dot:
    """Return the Dot for a panel that is so shallow that it stays in registers."""
    return dot._replace(
        loop=dot.loop._replace(stationary_k_groups=k_groups),
        registers=dot.registers._replace(max_rows=4),
    )


@functools.cache
def along_depth(
    dot: Dot,
    activation: DType,
    weight: DType,
    kr: int,
    zero_points: tuple[bool, bool],
    registers: RegisterUse,
) -> Dot:
    """Return the Dot for inner products, which loads `kr` elements of each operand as it lies.

    `registers` says how many rows, and how many columns of weights, a tile reads side by side.
    """
    offset = sign_offset(activation, dot.activation) if dot.is_bytewise else 0
    packing = Packing(offset=offset, cancels_zero_points=zero_points)
    loop = InnerLoop(unroll=2, along_depth=dot)
    return Dot(f"inner_{dot.name}", activation, weight, kr, dot.cycles, loop, packing, registers)


@functools.cache
def in_halves(dot: Dot, registers: RegisterUse, row_cycles: float = 0, offset: int = 0) -> Dot:
    """Return the Dot that multiplies the low and the high bytes of an int16 operand apart.

    `row_cycles` is its `Cycles.per_row`, and `offset` its `Packing.offset`.
    """
    return dot._replace(
        name=f"{dot.name}_halves",
        activation=INT16,
        cycles=Cycles(2 * dot.cycles.per_vector, row_cycles),
        packing=dot.packing._replace(in_halves=True, offset=offset),
        registers=registers._replace(accumulators=2),
    )


# These Dots are emitted as generic IR. FMA also serves x86.
FMA = Dot("fma", FLOAT32, FLOAT32, kr=1, cycles=Cycles(0.5), loop=InnerLoop(unroll=2))
WIDENING = Dot(
    "widening",
    INT16,
    INT16,
    kr=1,
    cycles=Cycles(1),
    loop=InnerLoop(unroll=2),
    registers=RegisterUse(temporaries=1),
)

# These Dots are Arm's. The one named "skipping" serves the kernel that skips zero inputs.
FMLA = Dot(
    "fmla",
    FLOAT32,
    FLOAT32,
    kr=1,
    cycles=Cycles(0.5),
    loop=InnerLoop(unroll=4, by_lane=True),
    registers=RegisterUse(weights=2),
)
FMLA_IN_ORDER = FMLA._replace(name="fmla_in_order", registers=RegisterUse(weights=3))
FMLA_SKIPPING = FMLA._replace(
    name="fmla_skipping",
    loop=InnerLoop(by_lane=True),
    registers=RegisterUse(temporaries=1, weights=2),
)
FMLA_FLOAT16 = Dot(
    "fmla_float16",
    FLOAT16,
    FLOAT16,
    kr=1,
    cycles=Cycles(0.5),
    loop=InnerLoop(unroll=8, by_lane=True),
)
# This Dot flushes its float16 sums every 256 products. A by-lane float16 operand must be in the
# lower 16 registers, and in nested loops LLVM spills with more than six rows.
FMLA_FLUSHING = FMLA_FLOAT16._replace(
    name="fmla_flushing",
    loop=FMLA_FLOAT16.loop._replace(flush_interval=32),
    registers=RegisterUse(max_rows=6),
)
SMLAL = Dot("smlal", INT16, INT16, kr=1, cycles=Cycles(1), loop=InnerLoop(unroll=8, by_lane=True))
# This Dot widens bytes as it loads them, for depthwise filters that have only one row.
SMLAL_SINGLE = SMLAL._replace(name="smlal_single", activation=INT8)
SMLAL_BYTES = Dot(
    "smlal_bytes", INT8, INT8, kr=1, cycles=Cycles(0.6), packing=Packing(k_group_multiple=2)
)
SADALP = Dot(
    "sadalp",
    INT8,
    INT8,
    kr=2,
    cycles=Cycles(1, per_row=0.05),
    loop=InnerLoop(unroll=4),
    packing=Packing(k_group_multiple=2),
    registers=RegisterUse(temporaries=8),
)
SADALP_IN_ORDER = SADALP._replace(name="sadalp_in_order")
# This Dot takes any weights. Two products of bytes can overflow 16 bits in a sum, but never in a
# difference.
SADALP_SUBTRACTING = SADALP._replace(
    name="sadalp_subtracting", packing=SADALP.packing._replace(complements=True)
)
# This Dot serves only inner products, where it does not matter which lane gets which product.
SMULL = Dot("smull", INT8, INT8, kr=4, cycles=Cycles(2), registers=RegisterUse(temporaries=4))
SDOT = Dot(
    "sdot",
    INT8,
    INT8,
    kr=4,
    cycles=Cycles(0.5),
    loop=InnerLoop(unroll=4, by_lane=True),
    registers=RegisterUse(weights=2),
)
SDOT_HALVES = in_halves(SDOT, RegisterUse(per_row=2), row_cycles=0.375, offset=128)
SMMLA = Dot(
    "smmla",
    INT8,
    INT8,
    kr=8,
    cycles=Cycles(0.5, per_row=0.25),
    loop=InnerLoop(unroll=2, by_lane=True),
    packing=Packing(row_multiple=2),
    registers=RegisterUse(temporaries=2),
)
SMMLA_HALVES = in_halves(SMMLA, RegisterUse(temporaries=1), row_cycles=0.5)
BFMMLA = SMMLA._replace(name="bfmmla", activation=BFLOAT16, weight=BFLOAT16, kr=4)

# These are x86's.
VPMADDWD = Dot(
    "vpmaddwd",
    INT16,
    INT16,
    kr=2,
    cycles=Cycles(0.6),
    loop=InnerLoop(unroll=4),
    registers=RegisterUse(temporaries=1),
)
# This Dot widens each byte into a lane of its own, for depthwise filters that have only one row.
VPMADDWD_SINGLE = VPMADDWD._replace(
    name="vpmaddwd_single", activation=INT8, kr=1, registers=RegisterUse()
)
VPDPBUSD = Dot("vpdpbusd", UINT8, INT8, kr=4, cycles=Cycles(0.5), loop=InnerLoop(unroll=2))
TDPBUSD = VPDPBUSD._replace(
    name="tdpbusd",
    cycles=Cycles(0.1),
    loop=InnerLoop(unroll=16),
    packing=Packing(k_group_multiple=16, row_multiple=16, is_amx=True),
)


@functools.cache
def long_k_groups(activation: DType, registers: int) -> Dot:
    """Return vpdpbusd with a `kr` of 16, for a panel of at most four channels per register.

    It takes int8 activations too, and makes them unsigned as it loads them.
    """
    offset = sign_offset(activation, UINT8)
    return VPDPBUSD._replace(
        name="vpdpbusd_kr16",
        activation=activation,
        kr=16,
        cycles=Cycles(registers * VPDPBUSD.cycles.per_vector, per_row=0.1 if offset else 0),
        loop=InnerLoop(),
        packing=Packing(offset=offset),
        registers=RegisterUse(accumulators=registers, temporaries=registers),
    )
