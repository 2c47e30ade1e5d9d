"""What the cost models know of each CPU core and of a memory system.

A `Core` holds a core's pipeline, its prefetch distances, and the cycles that each family of kernels
and the executor spend beside the multiplies. Planners read it as `Target.costs`. x86, the
Cortex-A53, A72 and A76 and the Neoverse V1 have figures of their own, and the other Arm cores
borrow the A76's. A core decides which kernels a plan calls and with what arguments, but a kernel's
code never reads these records.

A `MemorySystem` holds the caches' sizes and the bandwidths, and is `Target.memory`. Threads share
those, so planners ask `Target` for a thread's part of the caches (`level2_bytes`, `cached_bytes`),
for what misses them (`evicted_share`, `miss_rate`, `cold_bytes`), and for the time that DRAM then
takes (`dram_cycles`, `beside_fetch`).

No Arm hardware was measured. The Arm figures were set against llvm-mca's models and the simulated
boards of docs/simulator.md, and the x86 ones against AMD's Zen 3 and Zen 5. bench/fit_costs.py fits
a core's figures to timed layers.
"""

import functools
import math
from typing import NamedTuple

from .dots import Dot

CLUSTER_CORES = 4


class Pipeline(NamedTuple):
    """How a core runs the instructions of an inner loop."""

    fma_latency: float = 4
    # A Dot's cycles are for a core that multiplies two vectors a cycle. They are scaled by these.
    float_scale: float = 1
    integer_scale: float = 1
    loads_per_cycle: float = 2
    vectors_per_load: int = 1  # Arm's `ldp` loads two.
    # Loads and loop counters mostly overlap the multiplies, but this many add one cycle.
    overlapped_per_cycle: float = 6
    # The core sustains this many micro-operations a cycle. Infinity means that it is not modelled.
    dispatch_width: float = math.inf
    row_load_slots: float = 2  # A load of activations takes this many of those dispatch slots.
    weight_load_slots: float = 1.5  # Each vector of weights takes this many.
    branch_miss_cycles: float = 15

    def scale(self, dot: Dot) -> float:
        return self.float_scale if dot.is_float else self.integer_scale


class Lookahead(NamedTuple):
    """How many bytes ahead of its loads a kernel prefetches into the level 1 cache.

    With 0 it leaves that to the core's own prefetcher.
    """

    rows: int = 0  # This is for activations.
    weights: int = 0


class GemmCycles(NamedTuple):
    """What a GEMM tile costs beside its inner loop."""

    tile: float = 12  # This sets up a tile's addresses and its loop.
    stationary_tile: float = 0.5  # A weight-stationary tile has no loop, and overlaps the next.
    # These three are for each vector of accumulators. AMX's are stored and loaded again.
    float_epilogue: float = 1.5
    integer_epilogue: float = 3
    amx_epilogue: float = 12
    store: float = 2
    stationary_store: float = 1
    scale_shuffle: float = 0.25  # This arranges a vector of block scales for pairs of rows.
    # In an inner product, these convert one vector of an operand, and reduce one output's lanes.
    conversion: float = 0.3
    sum_across_lanes: float = 1.2
    inner_product_scale: float = 1  # Its loop is this much slower than its instructions' rates.
    # A right operand that is packed at run time takes these, for each k-group or each element.
    transposing: float = 0.5
    gathering: float = 1.5
    matrix_vector_parts: int = 1  # A single row reads this many parts of a panel side by side.
    # An inner product reads at most this many long columns side by side, and twice as many rows.
    # More would outnumber the prefetcher's streams, or the ways of the level 1 cache.
    inner_product_streams: int = 8


class WinogradCycles(NamedTuple):
    """What Winograd's transforms cost, for each transform point and each register of channels."""

    input: float = 4
    filter: float = 2.5
    output: float = 4
    # This share of the time to fetch a transformed panel from the level 2 cache is not hidden.
    level2_share: float = 0.25
    byte_input: float = 0.8  # Byte Winograd transforms one channel of two pixels in this time.


class ZeroSkippingCycles(NamedTuple):
    """What it costs to find the non-zero inputs, for each tile and each input channel."""

    scan: float = 0.8


class DepthwiseCycles(NamedTuple):
    """What a depthwise convolution costs beside its multiplies."""

    tile: float = 8  # This sets up a tile's addresses.
    load_stall: float = 0.25  # This share of the loads' time does not overlap the multiplies.
    # These two are for each vector of accumulators.
    float_epilogue: float = 1
    integer_epilogue: float = 2.5
    store: float = 1.5  # This is for each 16 bytes.
    interleave: float = 2.5  # This interleaves the input rows under one vector.
    # The sliding kernel loads its filter once for each row, reads each input column, and
    # requantizes each output. These three are for one block of channels.
    sliding_filter: float = 12
    sliding_column: float = 3
    sliding_epilogue: float = 5


class SchedulingCycles(NamedTuple):
    """What the executor's own work costs."""

    handover: float = 4000  # Handing a stage to the threads and waiting for them takes this long.
    task: float = 300  # Starting one more task takes this long.
    call: float = 150  # Starting a step on one more band of rows takes this long.


class Core(NamedTuple):
    name: str
    # This is the best tier that the core runs, and the figures describe its kernels. It is empty
    # for an unknown core, for which `costs_of` takes a typical core's figures.
    tier: str = ""
    part: int = 0  # Arm's number for the core is as in /proc/cpuinfo. Other cores have 0.
    in_order: bool = False  # If set, the core stalls on each result that is not ready.
    pipeline: Pipeline = Pipeline()
    lookahead: Lookahead = Lookahead()
    gemm: GemmCycles = GemmCycles()
    winograd: WinogradCycles = WinogradCycles()
    zero_skipping: ZeroSkippingCycles = ZeroSkippingCycles()
    depthwise: DepthwiseCycles = DepthwiseCycles()
    scheduling: SchedulingCycles = SchedulingCycles()

    def __hash__(self) -> int:
        return hash(self.name)  # Planning hashes it often, and the name is quickest.


class MemorySystem(NamedTuple):
    """A machine's caches and bandwidth. The defaults are estimates for a machine that is unknown.

    The level 3 cache and the DRAM's rate are what a group of up to `CLUSTER_CORES` cores can count
    on. A machine with more cores is taken to have more of both.
    """

    level1_bytes: int = 32 << 10
    level2_bytes: int = 256 << 10  # This is one core's share.
    level2_sharers: int = 1  # This many cores share one level 2 cache.
    level3_bytes: int = 8 << 20
    dram_bytes_per_cycle: float = 12
    # Operands arrive at this rate from beyond the level 1 cache.
    fetched_bytes_per_cycle: float = 16
    # It costs this much to write a tensor's byte out to the level 3 cache, and read it back.
    spill_cycles_per_byte: float = 0.2
    # A float panel is slower by this share if each tile fetches it from the level 2 cache again.
    refetch_penalty: float = 0.07


X86 = Core("x86")  # No x86 core is told apart from another.
# Its prefetcher mostly fills the level 2 cache. This lookahead covers the latency of DRAM.
CORTEX_A72 = Core(
    "Cortex-A72",
    "neon",
    0xD08,
    pipeline=Pipeline(fma_latency=3, float_scale=2, loads_per_cycle=1, overlapped_per_cycle=12),
    lookahead=Lookahead(rows=512, weights=512),
    gemm=GemmCycles(
        float_epilogue=2.5, integer_epilogue=4, transposing=1.2, inner_product_streams=2
    ),
    winograd=WinogradCycles(input=9, filter=4.5, output=8),
    depthwise=DepthwiseCycles(float_epilogue=2),
)
# Its vector loads take cycles from the multiplies.
CORTEX_A53 = CORTEX_A72._replace(
    name="Cortex-A53",
    part=0xD03,
    in_order=True,
    pipeline=Pipeline(
        float_scale=2, integer_scale=1.4, loads_per_cycle=1, overlapped_per_cycle=0.8
    ),
    gemm=GemmCycles(
        tile=30,
        float_epilogue=5,
        integer_epilogue=7,
        sum_across_lanes=4,
        inner_product_scale=2,
        transposing=7,
        gathering=5,
        matrix_vector_parts=2,
        inner_product_streams=2,
    ),
    winograd=WinogradCycles(input=12, filter=6, output=11),
)
# With this dispatch width, which llvm-mca's model sustains, a tile of 6 by 16 just fits.
CORTEX_A76 = Core(
    "Cortex-A76",
    "dotprod",
    0xD0B,
    pipeline=Pipeline(vectors_per_load=2, dispatch_width=2.68),
    winograd=WinogradCycles(input=3, filter=1.6, output=3, level2_share=0.1),
)
CORTEX_A55 = CORTEX_A76._replace(name="Cortex-A55", part=0xD05, in_order=True)
NEOVERSE_N1 = CORTEX_A76._replace(name="Neoverse N1", part=0xD0C)
# It is twice as wide as the A76.
NEOVERSE_V1 = Core(
    "Neoverse V1",
    "i8mm",
    0xD40,
    pipeline=Pipeline(
        float_scale=0.5,
        integer_scale=0.5,
        loads_per_cycle=3,
        vectors_per_load=2,
        overlapped_per_cycle=12,
        dispatch_width=5.4,
    ),
    gemm=GemmCycles(tile=8, float_epilogue=0.8, integer_epilogue=1.5, store=1),
    winograd=WinogradCycles(input=1.6, filter=1, output=1.6, level2_share=0.1),
    zero_skipping=ZeroSkippingCycles(scan=0.4),
    depthwise=DepthwiseCycles(
        tile=4,
        float_epilogue=0.5,
        integer_epilogue=1.3,
        store=0.8,
        interleave=1.3,
        sliding_filter=6,
        sliding_column=1.5,
        sliding_epilogue=2.5,
    ),
)
NEOVERSE_V2 = NEOVERSE_V1._replace(name="Neoverse V2", part=0xD4F)
NEOVERSE_V3 = NEOVERSE_V2._replace(name="Neoverse V3", part=0xD84)

ARM_CORES = (
    CORTEX_A53,
    CORTEX_A55,
    CORTEX_A72,
    CORTEX_A76,
    NEOVERSE_N1,
    NEOVERSE_V1,
    NEOVERSE_V2,
    NEOVERSE_V3,
)
UNKNOWN_CORE = Core("unknown")
# Any other tier takes x86's figures, and that includes the portable tier on Arm.
_TYPICAL_CORES = {"neon": CORTEX_A72, "dotprod": CORTEX_A76, "i8mm": NEOVERSE_V1}


@functools.cache
def costs_of(core: Core, tier: str) -> Core:
    """Return the record whose figures hold when `core` runs the kernels of the named tier.

    A core that is unknown, or that runs another tier than its own, takes the figures of a core
    that is typical of the tier.
    """
    if core.tier == tier:
        return core
    return _TYPICAL_CORES.get(tier, X86)._replace(in_order=core.in_order)
