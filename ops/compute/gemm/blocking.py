"""How a matrix product goes through its rows: the height of its tiles, and its blocks."""

from __future__ import annotations

import math
from typing import NamedTuple

from ...core.algebra import Size, estimate, highest, lowest
from ...core.elements import INT32, DType
from ...core.sizes import fixed_or, is_one, memoized, provably
from ...target.tiers import Target
from ..step import RowWindow
from .im2col import Geometry, Patches, patches_type
from .panels import PanelLayout
from .tiling import TYPICAL_K_GROUPS, Tiles, best_tiles

# With more rows a panel's first fetch is negligible. With fewer there is no work to hide it behind.
_FEWEST_PREFETCHING_ROWS, _MOST_PREFETCHING_ROWS = 8, 256


class Blocking(NamedTuple):
    """It follows from sizes and types alone, so like layers share it."""

    patches: Patches
    tiles: list[Tiles]  # for each run
    prefetches: bool
    cycles: float
    macs: Size
    scratch: Size
    overreads: bool
    window: RowWindow | None


@memoized
def plan_blocks(
    target: Target,
    geometry: Geometry,
    source_type: DType,
    output_size: int,
    layout: PanelLayout,
    tile_rows: int,
) -> Blocking:
    """`output_size` is the bytes of an element."""
    tier, dot, groups = target.tier, layout.dot, geometry.groups
    patches = patches_type(geometry, source_type, layout.channels, tier)(source_type, geometry, dot)
    k_groups = fixed_or(layout.k_groups, TYPICAL_K_GROUPS) * layout.segments
    tiles = [best_tiles(target, dot, tile_rows, k_groups, run.width) for run in layout.runs]
    heights = [each.height for each in tiles]
    cycles = sum(each.cycles * estimate(run.panels) for each, run in zip(tiles, layout.runs))
    cycles *= groups * estimate(geometry.rows) / tile_rows
    cycles *= estimate(layout.k_groups) * layout.segments / k_groups

    # Floats leave in whole cache lines that no later panel touches, so they count for half.
    row_bytes = estimate(patches.row_bytes + layout.channels * min(output_size, 2))
    # Every block fetches all the weights, so blocks are small only if that is cheap.
    weight_bytes = layout.matrix_bytes * groups
    near = estimate(weight_bytes) <= target.memory.level2_bytes // 4 and not layout.is_narrow
    if dot.is_float and provably(geometry.rows <= _MOST_PREFETCHING_ROWS):
        # So few rows are all needed to hide the weights' first fetch.
        near &= estimate(weight_bytes) <= target.memory.level1_bytes
    budget = target.memory.level1_bytes if near else target.memory.level2_bytes // 2
    # Blocks hold whole tiles, of both shapes if that leaves them small enough to share out.
    multiple = math.lcm(*heights) if math.lcm(*heights) <= 12 else heights[0]
    patches.reserve(max(budget // row_bytes, 4 * max(heights)), multiple)
    # The rows that a panel serves before it is fetched from beyond the level 2 cache again.
    served = geometry.rows if estimate(weight_bytes) <= budget or near else patches.most_rows
    prefetches = (
        fixed_or(weight_bytes, 0) > target.memory.level1_bytes
        and highest(served) >= _FEWEST_PREFETCHING_ROWS
        and lowest(served) <= _MOST_PREFETCHING_ROWS
    )
    row_sums = patches.most_rows * tier.lanes * INT32.itemsize if layout.excess else 0
    macs = geometry.rows * layout.channels * geometry.taps * geometry.channels
    window = None
    if is_one(geometry.depth.size) and is_one(geometry.depth.outputs):
        window = geometry.height.row_window(geometry.images, geometry.width.outputs)
    return Blocking(
        patches,
        tiles,
        prefetches,
        cycles,
        macs,
        patches.scratch + row_sums,
        patches.overreads,
        window,
    )
