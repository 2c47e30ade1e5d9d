"""Whether a convolution takes Winograd's way, and with which tiles, panels and blocks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ....core.elements import FLOAT32, INT16
from ....core.sizes import ceil_div, fixed_or, memoized, round_up
from ....core.tensor import Tensor
from ....numerics.winograd import (
    FLOAT_SAMPLINGS,
    INTEGER_SAMPLINGS,
    LARGEST_WEIGHT_EXPONENT,
    TAPS,
    Sampling,
    is_exact,
)
from ....target.dots import Dot
from ....target.tiers import Target
from ...gemm.im2col import Geometry
from ...gemm.tiling import best_height
from ...weighted.weights import Weights

_TYPICAL_SIDE = 32  # stands in for a variable one
_MOST_VECTORS = 6
_DEEPEST_FLOAT16_SUM = 256
_FEWEST_BLOCK_TILES = 32  # of float32s, among which the sampling of the filter is shared
_MOST_KEPT_BYTES = 3 << 19
_TILES_TO_HIDE_FETCH = 16  # for each thread, since they share the memory's bandwidth
_LEAST_CHANNELS_READ = 0.25  # as a share; a trained filter reads nearly all, even if it is pruned
_WORTHWHILE = 0.85  # of the direct product's cycles


class WinogradPlan(NamedTuple):
    sampling: Sampling
    dot: Dot
    parts: int  # of each input, which are sampled apart
    height: int  # tiles that are multiplied at a time
    width: int  # of a panel
    register: int  # samples in one
    filter_lanes: int  # samples of the filter that are made at a time
    block_tiles: int
    # The filter's samples take 4 to 8 times its bytes. Unless they are few, or are floats that
    # serve many tiles, they are made in the cache for each block, and so take no memory.
    keeps_samples: bool
    input_cycles: float  # for a tile
    panel_cycles: float  # for a tile and a panel
    filter_cycles: float  # for a block and a panel
    cycles: float  # for an image


def plan_winograd(
    source: Tensor, output: Tensor, geometry: Geometry, weights: Weights, target: Target
) -> WinogradPlan | None:
    """The quickest that is allowed, if it beats the direct product."""
    tier, filters, axes = target.tier, weights.tensor, (geometry.height, geometry.width)
    plain = all((axis.taps, axis.stride, axis.dilation) == (TAPS, 1, 1) for axis in axes)
    if not (plain and geometry.groups == 1 and weights.known and not filters.is_int4):
        return None
    if weights.in_floats:
        is_shallow = tier.floats.accumulator == FLOAT32 or geometry.channels <= _DEEPEST_FLOAT16_SUM
        is_wanted = not output.facts.is_sensitive if target.fast_math is None else target.fast_math
        allowed = is_wanted and filters.dtype == FLOAT32 and is_shallow
    else:
        # A dot product of four bytes already does better than samples of 16 bits.
        allowed = tier.fastest_dot(filters.dtype).kr < 4
    if not allowed:
        return None
    down, across = (fixed_or(axis.outputs, _TYPICAL_SIDE) for axis in axes)
    shape = down, across, int(geometry.channels), int(filters.shape[0])
    dot = tier.floats if weights.in_floats else tier.shorts
    for plans in _worthwhile_plans(target, dot, 1 + (source.dtype == INT16), shape):
        if dot.is_float:
            is_safe = _stays_finite(filters) and (target.fast_math or _reads_whole_window(filters))
        else:
            is_safe = _stays_exact(weights, plans[0].sampling)
        if is_safe:
            return _as_first_packed(filters, plans)
    return None


def _as_first_packed(filters: Tensor, plans: list[WinogradPlan]) -> WinogradPlan:
    """The first shape chooses the panels, and later ones share them."""
    best = plans[0]
    width = filters.once(("winograd width", best.dot, best.register), lambda: best.width)
    return next(plan for plan in plans if plan.width == width)


def _stays_finite(filters: Tensor) -> bool:
    def largest() -> float:
        return float(max(filters.value.max(), -filters.value.min()))

    return filters.once("magnitude", largest) <= 2**LARGEST_WEIGHT_EXPONENT


def _reads_whole_window(filters: Tensor) -> bool:
    """Errors are kept small beside an output's window. That is no use to one that ignores a tap, or
    most channels, as a filter that was made by hand may."""

    def check() -> bool:
        is_read = filters.value.reshape(len(filters.value), TAPS**2, -1) != 0
        taps, channels = is_read.any(axis=2), is_read.any(axis=1)
        is_whole = taps.all(axis=1) & (channels.mean(axis=1) >= _LEAST_CHANNELS_READ)
        return bool((is_whole | ~taps.any(axis=1)).all())  # a channel of zeros comes out exact

    return filters.once("reads whole window", check)


def _stays_exact(weights: Weights, sampling: Sampling) -> bool:
    def prove() -> bool:
        filters = weights.centred(weights.elements)
        return is_exact(sampling, filters.reshape(len(filters), TAPS**2, -1))

    return weights.tensor.once(("exact", sampling), prove)


@memoized
def _worthwhile_plans(
    target: Target, dot: Dot, parts: int, shape: tuple[int, int, int, int]
) -> list[list[WinogradPlan]]:
    """For each sampling that pays, a plan for each width. The quickest of both come first."""
    tier, (down, across, inputs, outputs) = target.tier, shape
    if inputs < max(dot.loop.unroll * dot.kr, tier.lanes) or outputs < tier.lanes:
        return []
    direct_dot = dot if dot.is_float or parts > 1 else tier.bytes or dot
    k_groups = TAPS * ceil_div(TAPS * inputs, direct_dot.kr)
    direct = min(
        best_height(target, direct_dot, down * across, k_groups, width)[0]
        * ceil_div(outputs, width)
        for width in _widths(tier.lanes, outputs)
    )
    found = []
    for sampling in FLOAT_SAMPLINGS if dot.is_float else INTEGER_SAMPLINGS:
        tiles = ceil_div(down, sampling.side), ceil_div(across, sampling.side)
        plans = _plans(target, dot, parts, sampling, tiles, inputs, outputs)
        found.append(sorted(plans, key=lambda plan: plan.cycles))
    found.sort(key=lambda plans: plans[0].cycles)
    return [plans for plans in found if plans[0].cycles < _WORTHWHILE * direct]


def _widths(lanes: int, outputs: int) -> range:
    return range(lanes, min(_MOST_VECTORS * lanes, outputs) + 1, lanes)


def _plans(
    target: Target,
    dot: Dot,
    parts: int,
    sampling: Sampling,
    tiles: tuple[int, int],
    inputs: int,
    outputs: int,
) -> Iterator[WinogradPlan]:
    """One for each width of panel."""
    tier, positions, (down, across) = target.tier, sampling.positions, tiles
    register = tier.lanes * dot.accumulator.itemsize // dot.weight.itemsize
    lanes = register * (2 if tier.is_arm else 1)  # Arm loads and stores registers in pairs
    sample_bytes = positions * inputs * dot.weight.itemsize  # of a tile, or of an output channel
    fitting = target.memory.level2_bytes // 4 // (parts * sample_bytes)
    block = max(fitting, _FEWEST_BLOCK_TILES * dot.weight.itemsize // FLOAT32.itemsize)
    # Blocks are equal, and are whole rows of tiles or equal parts of one.
    rows = ceil_div(down, ceil_div(down, ceil_div(block, across)))
    block = rows * ceil_div(across, max(across // block, 1))
    blocks = ceil_div(down * across, block)
    most_kept = target.memory.level1_bytes
    if dot.is_float and down * across >= _TILES_TO_HIDE_FETCH * target.threads:
        most_kept = _MOST_KEPT_BYTES
    keeps = sample_bytes * outputs <= most_kept
    transform = target.costs.winograd
    input_cycles = parts * positions * transform.input * ceil_div(inputs, register)
    for width in _widths(tier.lanes, outputs):
        vectors = width // tier.lanes
        products, height = best_height(target, dot, parts * block, ceil_div(inputs, dot.kr), width)
        panel_cycles = positions * (products / block + parts * transform.output * vectors)
        spilled = max(sample_bytes * width - target.memory.level2_bytes // 2, 0)
        filter_cycles = spilled / target.memory.spilled_filter_bytes_per_cycle
        if not keeps:
            filter_cycles += positions * transform.filter * inputs * width / register
        panel = down * across * panel_cycles + blocks * filter_cycles
        cycles = down * across * input_cycles + ceil_div(outputs, width) * panel
        if not dot.is_float:
            cycles *= 1 + target.memory.crowding_penalty * vectors
        costs = input_cycles, panel_cycles, filter_cycles, cycles
        yield WinogradPlan(
            sampling,
            dot,
            parts,
            height,
            width,
            register,
            lanes,
            round_up(block, height),
            keeps,
            *costs,
        )
