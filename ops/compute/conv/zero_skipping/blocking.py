"""The tiles and blocks of a GEMM that skips zeros, their costs, and the weights that it suits."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ....core.elements import INT8, limits
from ....core.sizes import ceil_div, memoized, round_up
from ....target.dots import Dot
from ....target.tiers import Target
from ...gemm.tiling import best_height, plan_runs, registers_for, tile_cycles
from ...weighted.weights import Weights, byte_excess
from .call import LARGEST_KC, SCAN_LANES

# By a tile's height, the share of places that it lists, in trained networks after a ReLU.
_NONZERO_SHARES = {1: 0.55, 2: 0.6, 3: 0.63, 4: 0.67, 5: 0.7, 6: 0.73}
_BYTE_WIDTHS = (48, 64, 80, 96)


class Problem(NamedTuple):
    target: Target
    dot: Dot
    rows: int
    depth: int
    channels: int


class SkippingBlocking(NamedTuple):
    dot: Dot
    height: int
    width: int  # of a panel
    kc: int  # the depth of a panel that stays in the level 1 cache while the rows pass
    scan_cycles: float  # for a row
    panel_cycles: float  # for a row and a panel
    excess: int = 0  # what is added to the weights to fit them into bytes

    def row_cycles(self, channels: int) -> float:
        return self.scan_cycles + ceil_div(channels, self.width) * self.panel_cycles


def has_tiles(dot: Dot, depth: int, channels: int) -> bool:
    """Whether the kernels can take weights of that shape."""
    is_wide_enough = dot.is_float or channels >= _BYTE_WIDTHS[0]
    return is_wide_enough and depth % SCAN_LANES[dot.is_float] == 0


def exact_excess(weights: Weights) -> int | None:
    """Return what to add to the weights to fit their type, or None if results could be wrong."""
    elements = weights.elements
    if weights.in_floats:  # Zero times an infinity is a NaN, which must not be skipped.
        return 0 if np.isfinite([elements.min(), elements.max()]).all() else None
    least, zero_point = elements.min(), weights.tensor.zero_point
    excess = byte_excess(int(least) - zero_point, int(elements.max()) - zero_point)
    # Any two products may share 16 bits, which two products of -128s would overflow.
    reaches_least = int(least) - zero_point + excess == limits(INT8)[0]
    if reaches_least and (elements == least).reshape(len(elements), -1).sum(axis=1).max() > 1:
        return None
    return excess


@memoized
def best_blocking(problem: Problem) -> SkippingBlocking:
    return min(_blockings(problem), key=lambda blocking: blocking.row_cycles(problem.channels))


@memoized
def direct_cycles(problem: Problem) -> float:
    """Estimate the direct GEMM's cycles, without packing its weights."""
    target, skipping_dot, rows, depth, channels = problem
    dot = target.tier.floats if skipping_dot.is_float else target.tier.bytes
    assert dot
    k_groups = ceil_div(depth, dot.kr)
    return sum(
        best_height(target, dot, rows, k_groups, run.width)[0] * int(run.panels)
        for run in plan_runs(target, dot, rows, channels, k_groups)
    )


def _tile_shapes(target: Target, dot: Dot, channels: int) -> Iterator[tuple[int, int]]:
    """Heights and widths."""
    tier = target.tier
    if not dot.is_float:
        yield from ((1, width) for width in _BYTE_WIDTHS if width <= channels)
        return
    for height in range(3, max(_NONZERO_SHARES) + 1):  # with fewer rows the loads are the limit
        for vectors in range(1, ceil_div(channels, tier.lanes) + 1):
            if registers_for(tier, dot, height, vectors) > tier.registers:
                break
            yield height, min(vectors * tier.lanes, channels)


def _blockings(problem: Problem) -> Iterator[SkippingBlocking]:
    target, dot, rows, depth, channels = problem
    tier, scan_lanes = target.tier, SCAN_LANES[dot.is_float]
    scan = target.costs.zero_skipping
    scan_cycles = depth * (scan.float_scan if dot.is_float else scan.byte_scan)
    loop_exit = target.costs.pipeline.branch_miss_cycles  # No predictor knows a list's length.
    for height, width in _tile_shapes(target, dot, channels):
        vectors = ceil_div(width, tier.lanes)
        fitting_depth = (
            target.memory.level1_bytes // 2 // (vectors * tier.lanes * dot.weight.itemsize)
        )
        kc_blocks = ceil_div(
            depth, max(min(fitting_depth, LARGEST_KC) // scan_lanes, 1) * scan_lanes
        )
        kc = round_up(ceil_div(depth, kc_blocks), scan_lanes)
        k_groups = round(depth / kc_blocks * _NONZERO_SHARES[height])
        panel = kc_blocks * (tile_cycles(target, dot, height, vectors, k_groups) + loop_exit)
        tiles_per_row = ceil_div(rows, height) / rows
        yield SkippingBlocking(
            dot, height, width, kc, scan_cycles * tiles_per_row, panel * tiles_per_row
        )
