"""Cache blocking for a GEMM: how many rows a block has, and whether panels are prefetched.

A block of rows is multiplied by every panel before the next block starts. So its inputs and outputs
should stay in a cache, while the weights stream past once for each block.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ...core.algebra import Size, estimate, highest, lowest
from ...core.elements import INT32, DType
from ...core.sizes import fixed_or, is_one, memoized, provably
from ...target.tiers import Target
from ..step import RowWindow
from .geometry import Geometry
from .im2col import Patches
from .layout import PanelLayout
from .patch_choice import patches_type
from .tiling import TYPICAL_K_GROUPS, TileChoice, best_tiles

# The next panel is prefetched if each serves about this many rows. With more, its first fetch is
# negligible, and with fewer there is no work to hide that behind. Both bounds are estimates.
_MIN_PREFETCHING_ROWS, _MAX_PREFETCHING_ROWS = 8, 256
_SET_SHARING_BYTES = 2048  # Lines that lie a multiple of this apart fall into two sets of a cache.


class Blocking(NamedTuple):
    """A GEMM's blocks and tiles. Layers of equal sizes and types share them."""

    patches: Patches
    tiles: list[TileChoice]  # There is one for each run of panels.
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
    rows_to_tile: int,
) -> Blocking:
    """Choose the tiles and the blocks.

    `output_size` is the bytes of one output element. The tiles cover `rows_to_tile` rows.
    """
    tier, dot, groups = target.tier, layout.dot, geometry.groups
    patches = patches_type(geometry, source_type, layout.channels, tier)(source_type, geometry, dot)
    k_groups = fixed_or(layout.k_groups, TYPICAL_K_GROUPS) * layout.segments
    tiles = [best_tiles(target, dot, rows_to_tile, k_groups, run.width) for run in layout.runs]
    heights = [choice.height for choice in tiles]
    cycles = sum(choice.cycles * estimate(run.panels) for choice, run in zip(tiles, layout.runs))
    # Those cycles are for one matrix, and for stand-ins of variable sizes. Scale them to the layer.
    cycles *= groups * estimate(geometry.rows) / rows_to_tile
    cycles *= estimate(layout.k_groups) * layout.segments / k_groups

    # Float outputs fill whole cache lines that no later panel touches, so they count for half.
    row_bytes = estimate(patches.row_bytes + layout.channels * min(output_size, 2))
    # Every block fetches all the weights. So blocks fit the level 1 cache only if the weights stay
    # in level 2, and need no widening. The fractions of each cache here are estimates.
    weight_bytes = layout.matrix_bytes * groups
    weights_stay_cached = (
        estimate(weight_bytes) <= target.level2_bytes // 4 and not layout.is_compressed
    )
    if dot.is_float and provably(geometry.rows <= _MAX_PREFETCHING_ROWS):
        # With so few rows, one block needs them all to hide the weights' first fetch.
        weights_stay_cached &= estimate(weight_bytes) <= target.memory.level1_bytes
    budget_bytes = target.memory.level1_bytes if weights_stay_cached else target.level2_bytes // 2
    # Blocks hold whole tiles, of both runs' heights if threads can still share them out finely.
    # The limit of 12 rows for that, and the minimum of four tiles in a block, are estimates.
    multiple = math.lcm(*heights) if math.lcm(*heights) <= 12 else heights[0]
    block_rows = max(budget_bytes // row_bytes, 4 * max(heights))
    # On x86, many rows of outputs that share a few sets are slow to store, so a block is one tile.
    shares_sets = provably(layout.channels * output_size % _SET_SHARING_BYTES == 0)
    if (
        shares_sets
        and not tier.is_arm
        and estimate(weight_bytes) <= target.memory.level1_bytes // 2
    ):
        block_rows = multiple
    patches.reserve(block_rows, multiple)
    # A panel serves this many rows before it is fetched from beyond the level 2 cache again.
    rows_per_fetch = (
        geometry.rows
        if estimate(weight_bytes) <= budget_bytes or weights_stay_cached
        else patches.max_rows
    )
    # Weights that fit the level 1 cache are not prefetched, and nor are those of a variable size.
    prefetches = (
        fixed_or(weight_bytes, 0) > target.memory.level1_bytes
        and highest(rows_per_fetch) >= _MIN_PREFETCHING_ROWS
        and lowest(rows_per_fetch) <= _MAX_PREFETCHING_ROWS
    )
    row_sums = patches.max_rows * tier.lanes * INT32.itemsize if layout.has_row_terms else 0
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
