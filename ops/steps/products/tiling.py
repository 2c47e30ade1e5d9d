"""The choice of register tiles for a matrix product."""

from __future__ import annotations

import functools
from typing import NamedTuple

from ...core.model import FLOAT32
from ...core.step import ceil_div, round_up
from ...core.tiers import Dot, Target, Tier

_MOST_ROWS = 8  # each row takes an address register
_FMA_LATENCY = 4


class Run(NamedTuple):
    """Neighbouring panels of output channels that share a tile shape."""

    rows: int
    width: int
    panels: int
    first_channel: int
    cycles: float


@functools.lru_cache(maxsize=4096)
def plan_runs(target: Target, dot: Dot, rows: int, channels: int, plies: int) -> tuple[Run, ...]:
    """Cover the channels with one tile shape, and perhaps another for the last panel."""
    tier = target.tier
    widest = 8 if rows == 1 else 6 if tier.is_arm else 4
    if target.threads > 1 and rows < 4 * _MOST_ROWS * target.threads:
        # With few rows the threads share out panels, so each needs a couple.
        widest = min(widest, max(channels // (2 * target.threads * tier.lanes), 2))
    candidates = []
    for vectors in range(1, widest + 1):
        width = vectors * tier.lanes
        for panels in {channels // width, max(channels // width - 1, 0)}:
            rest = channels - panels * width
            if rest <= widest * tier.lanes:
                parts = [(width, panels, 0), (rest, 1, panels * width)]
                runs = [_best_run(tier, dot, rows, plies, *part) for part in parts if all(part[:2])]
                candidates.append(tuple(runs))
    # A second shape is one more kernel to compile, so it has to earn its place.
    return min(candidates, key=lambda runs: sum(run.cycles for run in runs) * (1 + len(runs) / 100))


def _best_run(
    tier: Tier, dot: Dot, rows: int, plies: int, width: int, panels: int, first: int
) -> Run:
    vectors = ceil_div(width, tier.lanes)
    fitting = [
        height
        for height in range(dot.row_multiple, _MOST_ROWS + 1, dot.row_multiple)
        if _registers(tier, dot, height, vectors) <= tier.registers
    ]
    heights = {min(height, rows) for height in fitting[-2:] or [dot.row_multiple]}
    cycles, height = min(
        (ceil_div(rows, height) * panels * _tile_cycles(tier, dot, height, vectors, plies), height)
        for height in heights
    )
    return Run(height, width, panels, first, cycles)


def _registers(tier: Tier, dot: Dot, rows: int, vectors: int) -> int:
    # Each row's activations and a few weights in flight, or a ply's weights and one broadcast.
    operands = rows + min(vectors, 4) if dot.by_lane else vectors + 1
    return rows * vectors + operands + dot.temporaries


def _tile_cycles(tier: Tier, dot: Dot, rows: int, vectors: int, plies: int) -> float:
    rows = round_up(rows, dot.row_multiple)
    multiplies = rows * (vectors * dot.cost * dot.row_multiple + dot.row_cost)
    row_loads = rows / (dot.unroll if dot.by_lane else 1)
    weight_loads = vectors * dot.row_multiple
    latency = _FMA_LATENCY if dot.weight == FLOAT32 else 1
    others = row_loads + weight_loads / (2 if tier.is_arm else 1) + 2 / dot.unroll  # ldp pairs them
    ply = max(multiplies, (row_loads + weight_loads) / 2, latency) + others / 6
    epilogue = rows * vectors * (1.5 if dot.weight == FLOAT32 else 3)
    stores = rows * (1 if dot.weight == FLOAT32 else vectors.bit_count())  # pieces of each row
    return plies * ply + epilogue + 2 * stores + 12
