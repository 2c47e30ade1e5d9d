"""Whether a 1x1 convolution skips its input's zeros, and with which tiles and slabs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ....core.elements import BYTES, FLOAT32, INT8, limits
from ....core.sizes import ceil_div, fixed_or, memoized, round_up
from ....core.tensor import Tensor
from ....target.dots import Dot
from ....target.tiers import Target
from ...gemm.im2col import Geometry
from ...gemm.tiling import TYPICAL_ROWS, best_height, plan_runs, registers_for, tile_cycles
from ...weighted.weights import Weights, byte_excess
from .call import DEEPEST_SLAB, LISTED_TOGETHER

# By a tile's height, the share of places that it lists, in trained networks after a ReLU.
_LISTED_SHARES = {1: 0.55, 2: 0.6, 3: 0.63, 4: 0.67, 5: 0.7, 6: 0.73}
_BYTE_WIDTHS = (48, 64, 80, 96)
_FEWEST_ROWS = 8  # among which each slab's fetch is shared
_SHALLOWEST, _NARROWEST = 128, 32  # a network's first layers have few zeros to repay a list
_WORTHWHILE = 0.9  # of the direct product's cycles


class SkippingPlan(NamedTuple):
    dot: Dot
    height: int
    width: int  # of a panel
    slab: int  # the depth of a panel that stays in the level 1 cache while the rows pass
    listing_cycles: float  # for a row
    panel_cycles: float  # for a row and a panel
    excess: int = 0  # what is added to the weights to fit them into bytes


def plan_skipping(
    source: Tensor, geometry: Geometry, weights: Weights, target: Target
) -> SkippingPlan | None:
    """The quickest, if the input is rich in zeros and that beats the direct product."""
    tier, filters = target.tier, weights.tensor
    plain = geometry.is_dense and geometry.groups == 1 and weights.known and not filters.is_int4
    dot = None
    if source.dtype == filters.dtype == tier.floats.weight == FLOAT32:
        dot = tier.skipping_floats
    elif source.dtype in BYTES and source.zero_point == limits(source.dtype)[0]:
        dot = tier.skipping_bytes
    # A core that runs in order would wait for each entry's loads.
    if not (dot and plain and source.facts.is_rectified) or target.costs.in_order:
        return None

    def choose() -> SkippingPlan | None:
        shape = fixed_or(geometry.rows, TYPICAL_ROWS), int(filters.shape[3]), int(filters.shape[0])
        plan = _worthwhile_plan(target, dot, shape)
        return _if_exact(plan, weights) if plan else None

    return filters.once(("skipping", dot), choose)  # the first shape chooses for all


def _if_exact(plan: SkippingPlan, weights: Weights) -> SkippingPlan | None:
    elements = weights.elements
    if plan.dot.is_float:  # zero times an infinity is a NaN
        return plan if np.isfinite([elements.min(), elements.max()]).all() else None
    least, zero_point = elements.min(), weights.tensor.zero_point
    excess = byte_excess(int(least) - zero_point, int(elements.max()) - zero_point)
    # Any two entries may share 16 bits, which two products of -128s would overflow.
    reaches_least = int(least) - zero_point + excess == limits(INT8)[0]
    if reaches_least and (elements == least).reshape(len(elements), -1).sum(axis=1).max() > 1:
        return None
    return plan._replace(excess=excess)


@memoized
def _worthwhile_plan(target: Target, dot: Dot, shape: tuple[int, int, int]) -> SkippingPlan | None:
    (rows, depth, channels), tier = shape, target.tier
    is_small = rows < _FEWEST_ROWS or depth < _SHALLOWEST or channels < _NARROWEST
    if is_small or depth % LISTED_TOGETHER[dot.is_float]:
        return None

    def cycles(plan: SkippingPlan) -> float:
        return plan.listing_cycles + ceil_div(channels, plan.width) * plan.panel_cycles

    best = min(_plans(target, dot, shape), key=cycles, default=None)
    direct_dot = tier.floats if dot.is_float else tier.bytes
    assert direct_dot
    k_groups = ceil_div(depth, direct_dot.kr)
    direct = sum(
        best_height(target, direct_dot, rows, k_groups, run.width)[0] * int(run.panels)
        for run in plan_runs(target, direct_dot, rows, channels, k_groups)
    )
    return best if best and rows * cycles(best) < _WORTHWHILE * direct else None


def _tiles(target: Target, dot: Dot, channels: int) -> Iterator[tuple[int, int]]:
    """Heights and widths."""
    tier = target.tier
    if not dot.is_float:
        yield from ((1, width) for width in _BYTE_WIDTHS if width <= channels)
        return
    for height in range(3, max(_LISTED_SHARES) + 1):  # with fewer rows the loads are the limit
        for vectors in range(1, ceil_div(channels, tier.lanes) + 1):
            if registers_for(tier, dot, height, vectors) > tier.registers:
                break
            yield height, min(vectors * tier.lanes, channels)


def _plans(target: Target, dot: Dot, shape: tuple[int, int, int]) -> Iterator[SkippingPlan]:
    (rows, depth, channels), tier, unit = shape, target.tier, LISTED_TOGETHER[dot.is_float]
    scan = target.costs.zero_skipping
    listing = depth * (scan.float_scan if dot.is_float else scan.byte_scan)
    loop_exit = target.costs.pipeline.branch_miss_cycles  # No predictor knows a list's length.
    for height, width in _tiles(target, dot, channels):
        vectors = ceil_div(width, tier.lanes)
        fitting = target.memory.level1_bytes // 2 // (vectors * tier.lanes * dot.weight.itemsize)
        slabs = ceil_div(depth, max(min(fitting, DEEPEST_SLAB) // unit, 1) * unit)
        slab = round_up(ceil_div(depth, slabs), unit)
        k_groups = round(depth / slabs * _LISTED_SHARES[height])
        panel = slabs * (tile_cycles(target, dot, height, vectors, k_groups) + loop_exit)
        tiles = ceil_div(rows, height) / rows
        yield SkippingPlan(dot, height, width, slab, listing * tiles, panel * tiles)
