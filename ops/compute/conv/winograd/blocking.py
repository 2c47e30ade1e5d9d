"""Chooses the tile, panel and block sizes of a Winograd convolution, and estimates their cycles.

A tile here is one of Winograd's squares of outputs, and one row of the GEMMs' register tile. The
module also checks whether a filter's values are safe to transform.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ....core.elements import FLOAT32
from ....core.sizes import ceil_div, memoized, round_up
from ....core.tensor import Tensor
from ....numerics.winograd import (
    LARGEST_WEIGHT_EXPONENT,
    TAPS,
    Transform,
    is_exact,
)
from ....target.dots import Dot
from ....target.tiers import Target
from ...gemm.tiling import best_height
from ...weighted.weights import Weights

# These constants are estimates from the reasoning given with each, and not measurements.
_MAX_VECTORS = 6  # A wider panel would leave registers for too few rows.
# A block has at least this many tiles of 32-bit values, or half as many of 16-bit ones, to spread
# the cost of transforming the filter for it.
_MIN_BLOCK_TILES = 32
# A float filter is stored transformed only if it then takes at most 1.5 MiB.
_MAX_PRETRANSFORMED_BYTES = 1536 * 1024
# The fetch of a stored, transformed filter is hidden if it serves this many tiles for each thread.
# The threads share the memory's bandwidth.
_TILES_TO_HIDE_FETCH = 16
# Each output channel must read this share of the input channels. A trained filter reads nearly all
# of them, even if it is pruned.
_LEAST_CHANNELS_READ = 0.25


class LayerShape(NamedTuple):
    height: int  # This and the width are the output's.
    width: int
    inputs: int  # This and `outputs` count channels.
    outputs: int


class WinogradBlocking(NamedTuple):
    """The sizes in which one layer is computed, and the cycles that they are estimated to take."""

    transform: Transform
    dot: Dot
    parts: int  # Each input is split into this many parts: 2 for int16s, and otherwise 1.
    height: int  # The GEMM multiplies this many tiles at a time, one in each row.
    width: int  # A panel has this many output channels.
    register_lanes: int  # A register holds this many transformed values.
    filter_lanes: int  # The filter transform takes this many elements at a time.
    block_tiles: int  # This many tiles are transformed together, and then meet every panel.
    # If set, the filter is transformed at load time. That takes 4 to 8 times its bytes, so it is
    # done only for a small filter, or a float one that serves many tiles. Otherwise each block
    # transforms each panel again, into scratch memory that stays in the cache.
    pretransforms_filter: bool
    input_cycles: float  # This is the input transform of one tile.
    panel_cycles: float  # This is the GEMMs and the output transform of one tile and one panel.
    filter_cycles: float  # This transforms or fetches one panel for one block.
    cycles: float  # This is the total for one image.


def with_shared_panel_width(filters: Tensor, blockings: list[WinogradBlocking]) -> WinogradBlocking:
    """Return the blocking that has the panel width which this filter was first given.

    The first input shape takes its best blocking, and later shapes reuse that packed filter.
    """
    best = blockings[0]
    width = filters.once(("winograd width", best.dot, best.register_lanes), lambda: best.width)
    return next(blocking for blocking in blockings if blocking.width == width)


def stays_finite(filters: Tensor) -> bool:
    """Whether the float weights are finite, and too small for their transform to overflow."""

    def largest() -> float:
        return float(max(filters.value.max(), -filters.value.min()))

    return filters.once("magnitude", largest) <= 2**LARGEST_WEIGHT_EXPONENT


def reads_whole_window(filters: Tensor) -> bool:
    """Whether every output channel reads all nine taps, and enough of the input channels.

    The fix-up keeps errors small beside the largest input in an output's window. That does not
    protect an output that ignores much of its window, as the outputs of a hand-made filter may.
    """

    def check() -> bool:
        is_read = filters.value.reshape(len(filters.value), TAPS**2, -1) != 0
        taps, channels = is_read.any(axis=2), is_read.any(axis=1)
        reads_enough = taps.all(axis=1) & (channels.mean(axis=1) >= _LEAST_CHANNELS_READ)
        # An output channel whose weights are all zero is exact anyway.
        return bool((reads_enough | ~taps.any(axis=1)).all())

    return filters.once("reads whole window", check)


def stays_exact(weights: Weights, transform: Transform) -> bool:
    """Whether the integer transform is exact for these weights. The filter caches the answer."""

    def prove() -> bool:
        filters = weights.centred(weights.elements)
        return is_exact(transform, filters.reshape(len(filters), TAPS**2, -1))

    return weights.tensor.once(("exact", transform), prove)


@memoized
def ranked_blockings(
    target: Target, dot: Dot, parts: int, transform: Transform, shape: LayerShape
) -> list[WinogradBlocking]:
    """Return a blocking for each panel width, with the fastest first."""
    tiles = ceil_div(shape.height, transform.side), ceil_div(shape.width, transform.side)
    blockings = _blockings(target, dot, parts, transform, tiles, shape.inputs, shape.outputs)
    return sorted(blockings, key=lambda blocking: blocking.cycles)


@memoized
def direct_cycles(target: Target, dot: Dot, shape: LayerShape) -> float:
    """Estimate the direct GEMM's cycles for one image, with the same choice of panels."""
    rows = shape.height * shape.width
    k_groups = TAPS * ceil_div(TAPS * shape.inputs, dot.kr)
    return min(
        best_height(target, dot, rows, k_groups, width)[0] * ceil_div(shape.outputs, width)
        for width in _widths(target.tier.lanes, shape.outputs)
    )


def _widths(lanes: int, outputs: int) -> range:
    return range(lanes, min(_MAX_VECTORS * lanes, outputs) + 1, lanes)


def _blockings(
    target: Target,
    dot: Dot,
    parts: int,
    transform: Transform,
    tiles: tuple[int, int],
    inputs: int,
    outputs: int,
) -> Iterator[WinogradBlocking]:
    """Yield a blocking for each panel width. `tiles` counts the tiles down and across an image."""
    tier = target.tier
    point_count = transform.point_count
    down, across = tiles
    register_lanes = tier.lanes * dot.accumulator.itemsize // dot.weight.itemsize
    filter_lanes = register_lanes * (2 if tier.is_arm else 1)  # Arm stores pairs of registers.
    # One transformed tile takes this much, and so does one output channel's transformed filter.
    transformed_bytes = point_count * inputs * dot.weight.itemsize
    # A block's transformed input should take a quarter of the level 2 cache.
    fitting_tiles = target.level2_bytes // 4 // (parts * transformed_bytes)
    block = max(fitting_tiles, _MIN_BLOCK_TILES * dot.weight.itemsize // FLOAT32.itemsize)
    # Make the blocks equal. Each is some whole rows of tiles, or an equal part of one row.
    rows = ceil_div(down, ceil_div(down, ceil_div(block, across)))
    block = rows * ceil_div(across, max(across // block, 1))
    blocks = ceil_div(down * across, block)
    most_bytes = target.memory.level1_bytes
    if dot.is_float and down * across >= _TILES_TO_HIDE_FETCH * target.threads:
        most_bytes = _MAX_PRETRANSFORMED_BYTES
    pretransforms = transformed_bytes * outputs <= most_bytes
    transform_costs = target.costs.winograd
    k_groups = ceil_div(inputs, dot.kr)
    input_cycles = parts * point_count * transform_costs.input * ceil_div(inputs, register_lanes)
    for width in _widths(tier.lanes, outputs):
        vectors = width // tier.lanes
        gemm_cycles, height = best_height(target, dot, parts * block, k_groups, width)
        output_cycles = parts * transform_costs.output * vectors
        panel_cycles = point_count * (gemm_cycles / block + output_cycles)
        # A transformed panel is taken to have half of the level 2 cache, and the rest of it spills.
        spilled_bytes = max(transformed_bytes * width - target.level2_bytes // 2, 0)
        filter_cycles = spilled_bytes / target.memory.spilled_filter_bytes_per_cycle
        if not pretransforms:
            filter_cycles += point_count * transform_costs.filter * inputs * width / register_lanes
        panel = down * across * panel_cycles + blocks * filter_cycles
        cycles = down * across * input_cycles + ceil_div(outputs, width) * panel
        if not dot.is_float:
            cycles *= 1 + target.memory.crowding_penalty * vectors
        yield WinogradBlocking(
            transform=transform,
            dot=dot,
            parts=parts,
            height=height,
            width=width,
            register_lanes=register_lanes,
            filter_lanes=filter_lanes,
            block_tiles=round_up(block, height),
            pretransforms_filter=pretransforms,
            input_cycles=input_cycles,
            panel_cycles=panel_cycles,
            filter_cycles=filter_cycles,
            cycles=cycles,
        )
