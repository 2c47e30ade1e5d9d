"""The choice of a GEMM's register tile: the panel's width (nr) and the tile's height (mr).

`registers_for` says which shapes fit, `tile_cycles` estimates each one's time from the core's
record, and the cheapest wins. The constants here are estimates from reasoning, not measurements.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from ...core.algebra import Size
from ...core.sizes import ceil_div, round_up
from ...target.dots import Dot
from ...target.tiers import Target, Tier
from .call import columns_at_once

_MAX_TILE_ROWS = 8  # This is the default of `RegisterUse.max_rows`.
# A panel that is chosen for fewer rows than this must still fit a tile of this many.
_FEW_ROWS = 3
_FEW_ROWS_PER_THREAD = 64
# A shorter last tile is more code to compile, so it must save this share of the time. It wins on a
# 7x7 image, where the last of nine 6-row tiles would repeat five rows.
_REST_TILE_PENALTY = 0.015
_AMX_PANEL_VECTORS = 2  # Two by two accumulators and their operands fill AMX's 8 registers.
# With at most this many rows the time goes into fetching the weights. The number is an estimate.
MATRIX_VECTOR_ROWS = 4
LONG_STREAM_BYTES = 512  # A core's prefetcher needs some lines to find a stream.
# These stand in for sizes that are variable. Every tile height up to 8 divides 840.
TYPICAL_ROWS, TYPICAL_K_GROUPS = 840, 64


class PanelRun(NamedTuple):
    """Consecutive panels that have the same width. A matrix has one run or two."""

    width: int
    panels: Size
    first_channel: int = 0


class TileChoice(NamedTuple):
    """The tiles that cover one panel's rows, and their cycles in all."""

    cycles: float
    height: int
    rest: int = 0  # This is the height of a shorter last tile, or 0 if there is none.


@functools.lru_cache(maxsize=4096)
def plan_runs(
    target: Target, dot: Dot, rows: int, channels: int, k_groups: int
) -> tuple[PanelRun, ...]:
    """Return the cheapest cover of the channels: panels of one width, and perhaps one other."""
    tier = target.tier
    if dot.packing.is_amx:
        width = _AMX_PANEL_VECTORS * tier.lanes
        return runs_of(channels, width, channels // width)
    if dot.loop.along_depth:
        width = max(tier.lanes, tier.registers // 4)
        return runs_of(channels, width, channels // width)
    max_vectors = 6 if tier.is_arm else 4
    if target.threads > 1 and rows < 4 * _MAX_TILE_ROWS * target.threads:
        # With few rows the threads divide the panels among them, so each thread needs two or so.
        max_vectors = min(max_vectors, max(channels // (2 * target.threads * tier.lanes), 2))
    # Few rows favour wide panels, but the same panels must serve any later shape well.
    while (
        max_vectors > 1
        and rows < _FEW_ROWS
        and registers_for(tier, dot, _FEW_ROWS, max_vectors) > tier.registers
    ):
        max_vectors -= 1
    while (
        max_vectors > 1
        and registers_for(tier, dot, dot.packing.row_multiple, max_vectors) > tier.registers
    ):
        max_vectors -= 1
    candidates = []
    for vectors in range(1, max_vectors + 1):
        width = vectors * tier.lanes
        # The leftover channels become a narrower panel, or join the last whole one in a wider one.
        for panels in {channels // width, max(channels // width - 1, 0)}:
            if channels - panels * width <= max_vectors * tier.lanes:
                candidates.append(runs_of(channels, width, panels))

    def panel_cycles(width: int) -> float:
        nbytes = width * k_groups * dot.kr * dot.weight.itemsize
        # Every tile reads the whole panel, which must share the level 1 cache with the rows.
        spills = (
            dot.is_float and rows > _MAX_TILE_ROWS and nbytes > target.memory.level1_bytes * 3 // 4
        )
        penalty = target.memory.refetch_penalty if spills else 0
        return best_tiles(target, dot, rows, k_groups, width).cycles * (1 + penalty)

    def cycles(runs: tuple[PanelRun, ...]) -> float:
        each = (panel_cycles(run.width) * int(run.panels) for run in runs)
        # A second width is one more kernel to compile, so it must save about 1%. With few rows for
        # each thread it must save 3%, since it also rules out even slices of channels.
        has_few_rows = target.threads > 1 and rows < _FEW_ROWS_PER_THREAD * target.threads
        return sum(each) * (1 + len(runs) * (0.03 if has_few_rows else 0.01))

    return min(candidates, key=cycles)


def matrix_cycles(target: Target, dot: Dot, rows: int, channels: int, k_groups: int) -> float:
    """Return the cycles of a whole GEMM with its best panels, without packing any weights."""
    return sum(
        best_height(target, dot, rows, k_groups, run.width)[0] * int(run.panels)
        for run in plan_runs(target, dot, rows, channels, k_groups)
    )


def runs_of(channels: int, width: int, panels: int) -> tuple[PanelRun, ...]:
    """Return so many panels of this width, and one more for any channels that are left."""
    parts = PanelRun(width, panels), PanelRun(channels - panels * width, 1, panels * width)
    return tuple(run for run in parts if run.width and run.panels)


def variable_width(tier: Tier) -> int:
    """Return the width of every panel, for a variable number of channels."""
    return max(2 * tier.lanes, 16) if tier.registers > 16 else 2 * tier.lanes


@functools.lru_cache(maxsize=4096)
def best_height(
    target: Target, dot: Dot, rows: int, k_groups: int, width: int
) -> tuple[float, int]:
    """Return the cycles of one panel, and the tile height that achieves them."""
    tier = target.tier
    vectors = ceil_div(width, tier.lanes)
    if dot.packing.is_amx:
        each = k_groups * dot.cycles.per_vector + target.costs.gemm.amx_epilogue
        return round_up(rows, dot.packing.row_multiple) * vectors * each, dot.packing.row_multiple
    if dot.loop.along_depth:
        return _best_inner_product_height(target, dot, rows, k_groups, width)
    heights = {min(height, rows) for height in _heights(tier, dot, vectors)}
    return min(
        (ceil_div(rows, height) * tile_cycles(target, dot, height, vectors, k_groups), height)
        for height in heights
    )


@functools.lru_cache(maxsize=4096)
def best_tiles(target: Target, dot: Dot, rows: int, k_groups: int, width: int) -> TileChoice:
    """Return the best tiles for one panel, of which the last may be shorter than the others."""
    plain = TileChoice(*best_height(target, dot, rows, k_groups, width))
    if dot.loop.stationary_k_groups or dot.packing.is_amx or dot.loop.along_depth:
        return plain
    options = [plain]
    vectors = ceil_div(width, target.tier.lanes)
    for height in _heights(target.tier, dot, vectors):
        tiles, rest = divmod(rows, height)
        if tiles and rest:
            each, last = (tile_cycles(target, dot, n, vectors, k_groups) for n in (height, rest))
            options.append(
                TileChoice((tiles * each + last) * (1 + _REST_TILE_PENALTY), height, rest)
            )
    return min(options)


def _best_inner_product_height(
    target: Target, dot: Dot, rows: int, k_groups: int, width: int
) -> tuple[float, int]:
    """Do as `best_height` does, for a Dot that runs along the depth."""
    tier, pipeline, costs = target.tier, target.costs.pipeline, target.costs.gemm
    lanewise, at_once = dot.loop.along_depth, columns_at_once(dot, width)
    assert lanewise
    # Bytes cancel each zero point with one more row or column.
    zero_row, zero_column = (lanewise.is_bytewise and z for z in dot.packing.cancels_zero_points)
    columns = at_once + zero_column

    def fits(height: int) -> bool:
        height += zero_row
        operands = min(height, columns) + 1 + lanewise.registers.temporaries
        return height * columns + operands <= tier.registers

    def tile(height: int) -> float:
        products = (height + zero_row) * columns * dot.cycles.per_vector
        # An operand of another type than the multiply's takes one more instruction.
        converted = height * (dot.activation != lanewise.activation)
        converted += at_once * (dot.weight != lanewise.weight)
        loads = height + at_once
        k_group = max(
            (products + converted * costs.conversion) * pipeline.scale(dot),
            loads / pipeline.loads_per_cycle,
            pipeline.fma_latency / dot.loop.unroll,
        )
        k_group = (k_group + loads / pipeline.overlapped_per_cycle) * costs.inner_product_scale
        epilogue = costs.float_epilogue if dot.is_float else costs.integer_epilogue
        row = width * costs.sum_across_lanes + ceil_div(width, tier.lanes) * epilogue + costs.store
        return ceil_div(width, at_once) * (k_groups * k_group + costs.tile) + height * row

    heights = [*filter(fits, range(1, min(rows, dot.registers.max_rows) + 1))]
    return min((ceil_div(rows, height) * tile(height), height) for height in heights or [1])


def _heights(tier: Tier, dot: Dot, vectors: int) -> list[int]:
    """Return the two largest tile heights that fit the registers."""
    multiple = dot.packing.row_multiple
    fitting = [
        height
        for height in range(multiple, dot.registers.max_rows + 1, multiple)
        if registers_for(tier, dot, height, vectors) <= tier.registers
    ]
    if not fitting:
        return [multiple]  # Even the shortest tile spills, but there must be one.
    return fitting[-2:]


def registers_for(tier: Tier, dot: Dot, rows: int, vectors: int) -> int:
    """Return how many vector registers a tile of `rows` by `vectors` needs."""
    if k_groups := dot.loop.stationary_k_groups:
        # Each column of vectors also keeps its weights and two vectors of requantization
        # parameters, and each row is loaded whole.
        return (rows + k_groups + 2) * vectors + rows * ceil_div(k_groups, dot.loop.unroll)
    # A loop that multiplies by lane holds each row's activations and a few vectors of weights. Any
    # other holds a k-group's weights and one broadcast activation.
    operands = (
        rows * dot.registers.per_row + min(vectors, dot.registers.weights)
        if dot.loop.by_lane
        else vectors + 1
    )
    return rows * vectors * dot.registers.accumulators + operands + dot.registers.temporaries


def tile_cycles(target: Target, dot: Dot, rows: int, vectors: int, k_groups: int) -> float:
    """Return the cycles of one tile, from its start to its stores, if every load hits."""
    pipeline = target.costs.pipeline
    cycles = target.costs.gemm
    row_multiple = dot.packing.row_multiple
    rows = round_up(rows, row_multiple)
    nominal = rows * (vectors * dot.cycles.per_vector + dot.cycles.per_row)
    multiplies = nominal * pipeline.scale(dot)
    if dot.loop.stationary_k_groups:
        # The epilogue fills whole registers of bytes, from four vectors each.
        return (
            k_groups * multiplies
            + cycles.integer_epilogue * round_up(rows * vectors, 4)
            + cycles.stationary_store * rows * vectors.bit_count()
            + cycles.stationary_tile
        )
    row_loads = rows / (dot.loop.unroll if dot.loop.by_lane else 1)
    weight_loads = vectors * row_multiple
    loading = (row_loads + weight_loads) / pipeline.loads_per_cycle
    latency = pipeline.fma_latency if dot.is_float else 1
    # Each iteration also counts and branches.
    overlapped = row_loads + weight_loads / pipeline.vectors_per_load + 2 / dot.loop.unroll
    k_group = max(multiplies, loading, latency) + overlapped / pipeline.overlapped_per_cycle
    if dot.loop.by_lane and row_multiple == 1:
        # Two multiplies a cycle leave little room to dispatch the loads between them.
        slots = (
            2 * nominal
            + pipeline.row_load_slots * row_loads
            + pipeline.weight_load_slots * weight_loads
            + 1
        )
        k_group = max(k_group, slots / pipeline.dispatch_width)
    has_block_scales = dot.registers.accumulators > 1 and not dot.packing.in_halves
    if has_block_scales and row_multiple > 1:
        k_group += weight_loads * cycles.scale_shuffle
    epilogue = rows * vectors * (cycles.float_epilogue if dot.is_float else cycles.integer_epilogue)
    # A row of bytes is stored in pieces whose sizes are powers of two.
    stores = rows * (1 if dot.is_float else vectors.bit_count())
    return k_groups * k_group + epilogue + cycles.store * stores + cycles.tile
