"""The tiles, panels and blocks of a Winograd convolution, their costs, and the filters it suits."""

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

_MOST_VECTORS = 6
_FEWEST_BLOCK_TILES = 32  # of float32s, among which the sampling of the filter is shared
_MOST_PRETRANSFORMED_BYTES = 3 << 19
_TILES_TO_HIDE_FETCH = 16  # for each thread, since they share the memory's bandwidth
_LEAST_CHANNELS_READ = 0.25  # as a share; a trained filter reads nearly all, even if it is pruned


class LayerShape(NamedTuple):
    height: int  # This and the width are the output's.
    width: int
    inputs: int  # This and `outputs` count channels.
    outputs: int


class WinogradBlocking(NamedTuple):
    transform: Transform
    dot: Dot
    parts: int  # of each input, which are sampled apart
    height: int  # tiles that are multiplied at a time
    width: int  # of a panel
    register_lanes: int  # samples in one
    filter_lanes: int  # samples of the filter that are made at a time
    block_tiles: int
    # The filter's samples take 4 to 8 times its bytes. Unless they are few, or are floats that
    # serve many tiles, they are made in the cache for each block, and so take no memory.
    pretransforms_filter: bool
    input_cycles: float  # for a tile
    panel_cycles: float  # for a tile and a panel
    filter_cycles: float  # for a block and a panel
    cycles: float  # for an image


def with_shared_panel_width(filters: Tensor, blockings: list[WinogradBlocking]) -> WinogradBlocking:
    """The first shape chooses the panels, and later ones share them."""
    best = blockings[0]
    width = filters.once(("winograd width", best.dot, best.register_lanes), lambda: best.width)
    return next(blocking for blocking in blockings if blocking.width == width)


def stays_finite(filters: Tensor) -> bool:
    def largest() -> float:
        return float(max(filters.value.max(), -filters.value.min()))

    return filters.once("magnitude", largest) <= 2**LARGEST_WEIGHT_EXPONENT


def reads_whole_window(filters: Tensor) -> bool:
    """Errors are kept small beside an output's window. That is no use to one that ignores a tap, or
    most channels, as a filter that was made by hand may."""

    def check() -> bool:
        is_read = filters.value.reshape(len(filters.value), TAPS**2, -1) != 0
        taps, channels = is_read.any(axis=2), is_read.any(axis=1)
        reads_enough = taps.all(axis=1) & (channels.mean(axis=1) >= _LEAST_CHANNELS_READ)
        return bool((reads_enough | ~taps.any(axis=1)).all())  # a channel of zeros comes out exact

    return filters.once("reads whole window", check)


def stays_exact(weights: Weights, transform: Transform) -> bool:
    def prove() -> bool:
        filters = weights.centred(weights.elements)
        return is_exact(transform, filters.reshape(len(filters), TAPS**2, -1))

    return weights.tensor.once(("exact", transform), prove)


@memoized
def ranked_blockings(
    target: Target, dot: Dot, parts: int, transform: Transform, shape: LayerShape
) -> list[WinogradBlocking]:
    """Return a plan for each width of panel, with the quickest first."""
    tiles = ceil_div(shape.height, transform.side), ceil_div(shape.width, transform.side)
    blockings = _blockings(target, dot, parts, transform, tiles, shape.inputs, shape.outputs)
    return sorted(blockings, key=lambda blocking: blocking.cycles)


@memoized
def direct_cycles(target: Target, dot: Dot, shape: LayerShape) -> float:
    """Estimate the direct GEMM's cycles for one image, with the same choice of panels."""
    rows, k_groups = shape.height * shape.width, TAPS * ceil_div(TAPS * shape.inputs, dot.kr)
    return min(
        best_height(target, dot, rows, k_groups, width)[0] * ceil_div(shape.outputs, width)
        for width in _widths(target.tier.lanes, shape.outputs)
    )


def _widths(lanes: int, outputs: int) -> range:
    return range(lanes, min(_MOST_VECTORS * lanes, outputs) + 1, lanes)


def _blockings(
    target: Target,
    dot: Dot,
    parts: int,
    transform: Transform,
    tiles: tuple[int, int],
    inputs: int,
    outputs: int,
) -> Iterator[WinogradBlocking]:
    """One for each width of panel."""
    tier, point_count, (down, across) = target.tier, transform.point_count, tiles
    register_lanes = tier.lanes * dot.accumulator.itemsize // dot.weight.itemsize
    lanes = register_lanes * (2 if tier.is_arm else 1)  # Arm loads and stores registers in pairs
    transformed_bytes = (
        point_count * inputs * dot.weight.itemsize
    )  # of a tile, or of an output channel
    fitting_tiles = target.memory.level2_bytes // 4 // (parts * transformed_bytes)
    block = max(fitting_tiles, _FEWEST_BLOCK_TILES * dot.weight.itemsize // FLOAT32.itemsize)
    # Blocks are equal, and are whole rows of tiles or equal parts of one.
    rows = ceil_div(down, ceil_div(down, ceil_div(block, across)))
    block = rows * ceil_div(across, max(across // block, 1))
    blocks = ceil_div(down * across, block)
    most_bytes = target.memory.level1_bytes
    if dot.is_float and down * across >= _TILES_TO_HIDE_FETCH * target.threads:
        most_bytes = _MOST_PRETRANSFORMED_BYTES
    pretransforms = transformed_bytes * outputs <= most_bytes
    transform_costs = target.costs.winograd
    input_cycles = parts * point_count * transform_costs.input * ceil_div(inputs, register_lanes)
    for width in _widths(tier.lanes, outputs):
        vectors = width // tier.lanes
        gemm_cycles, height = best_height(
            target, dot, parts * block, ceil_div(inputs, dot.kr), width
        )
        panel_cycles = point_count * (
            gemm_cycles / block + parts * transform_costs.output * vectors
        )
        spilled_bytes = max(transformed_bytes * width - target.memory.level2_bytes // 2, 0)
        filter_cycles = spilled_bytes / target.memory.spilled_filter_bytes_per_cycle
        if not pretransforms:
            filter_cycles += point_count * transform_costs.filter * inputs * width / register_lanes
        panel = down * across * panel_cycles + blocks * filter_cycles
        cycles = down * across * input_cycles + ceil_div(outputs, width) * panel
        if not dot.is_float:
            cycles *= 1 + target.memory.crowding_penalty * vectors
        costs = input_cycles, panel_cycles, filter_cycles, cycles
        yield WinogradBlocking(
            transform,
            dot,
            parts,
            height,
            width,
            register_lanes,
            lanes,
            round_up(block, height),
            pretransforms,
            *costs,
        )
