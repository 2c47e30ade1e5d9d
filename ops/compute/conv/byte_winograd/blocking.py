"""Whether a 3x3 convolution takes Winograd's F(2, 3) on bytes, and its filter's samples if so."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ....core.algebra import estimate
from ....core.elements import BYTES, INT8, INT16
from ....core.sizes import ceil_div, varies
from ....core.tensor import Tensor, zeros
from ....numerics.winograd import TAPS
from ....target.dots import SDOT
from ....target.tiers import Target
from ...gemm.outliers import LARGEST, Outlier, pack_outliers
from ...gemm.step import Gemm
from ...gemm.tiling import Run, best_height, tile_cycles
from ...weighted.weights import Weights
from .call import POSITIONS, SAMPLED_TOGETHER

_DEEPEST = 4096  # channels, at which a position's sums still fit 32 bits
_FEWEST_PIXELS = 128  # with fewer, the wait for a third more weights would undo the gain
_BAND_PIXELS = 128  # of pairs, so that a panel's sums stay in the level 1 cache
_WORTHWHILE = 0.92  # of the direct product's cycles


class ByteWinogradPlan(NamedTuple):
    band: int  # pairs of rows that are sampled together
    height: int  # of a tile
    packed: Tensor  # as [panel, position, ply, channel, depth]
    outliers: tuple[Tensor, Tensor]  # from `pack_outliers`, with a panel for each position
    cycles: float


def plan_byte_winograd(direct: Gemm, target: Target) -> ByteWinogradPlan | None:
    """If it beats that product. Only small weights allow it: mostly those that share one scale."""
    if not _is_allowed(direct):
        return None
    tier, geometry, (run,) = target.tier, direct.geometry, direct.layout.runs
    pairs, across = ceil_div(int(geometry.height.outputs), 2), int(geometry.width.outputs)
    channels, panels = int(geometry.channels), int(run.panels)
    k_groups, vectors = TAPS * channels // SDOT.kr, run.width // tier.lanes
    _, height = best_height(target, SDOT, pairs * across, k_groups, run.width)

    def tiles(band: int) -> int:
        whole, rest = divmod(pairs, band)
        return whole * ceil_div(band * across, height) + ceil_div(rest * across, height)

    band = min(range(min(max(_BAND_PIXELS // across, 1), pairs), 0, -1), key=tiles)
    if band * across < height:
        return None
    images = estimate(geometry.images)
    tile = tile_cycles(target, SDOT, height, vectors, k_groups)
    cycles = images * tiles(band) * POSITIONS * panels * tile
    cycles += images * pairs * across * channels * target.costs.winograd.byte_input
    outlier_cycles = images * tiles(band) * tile / k_groups
    allowance = int((_WORTHWHILE * direct.cycles - cycles) / outlier_cycles)
    weights = direct.weights
    if allowance < 0:
        return None
    # The first shape chooses for all.
    found = weights.tensor.once(("byte samples", run), lambda: _pack(weights, run, allowance))
    if not found:
        return None
    packed, outliers = found
    records = pack_outliers(outliers, SDOT, [Run(run.width, POSITIONS * panels)], tier.lanes)
    return ByteWinogradPlan(band, height, packed, records, cycles + len(outliers) * outlier_cycles)


def _is_allowed(direct: Gemm) -> bool:
    geometry, layout, weights = direct.geometry, direct.layout, direct.weights
    axes, lanes = (geometry.height, geometry.width), direct.tier.lanes
    if layout.dot != SDOT or direct.inputs[0].dtype not in BYTES or direct.scaled:
        return False
    if varies(geometry.channels, *(size for axis in axes for size in axis)):
        return False
    if geometry.groups > 1 or len(layout.runs) > 1:
        return False
    plain = all((axis.taps, axis.stride, axis.dilation) == (TAPS, 1, 1) for axis in axes)
    is_known = weights.known and not weights.tensor.is_int4
    fills_vectors = geometry.channels % SAMPLED_TOGETHER == layout.runs[0].width % lanes == 0
    pixels = int(axes[0].outputs * axes[1].outputs)
    fits = int(geometry.channels) <= _DEEPEST and pixels >= _FEWEST_PIXELS
    return bool(plain and is_known and fills_vectors and fits)


def _pack(weights: Weights, run: Run, allowance: int) -> tuple[Tensor, list[Outlier]] | None:
    """Unless there are more outliers than allowed."""
    panels, width = int(run.panels), run.width
    filters = weights.elements.reshape(panels, width, TAPS, -1)
    shape = panels, POSITIONS, filters.shape[-1] // SDOT.kr, width, SDOT.kr
    packed = zeros(shape, INT8)
    outliers: list[Outlier] = []
    for number, (panel, own) in enumerate(zip(packed.value, filters)):
        top, middle, bottom = weights.centred(own).astype(INT16).swapaxes(0, 1)
        weights.tensor.release(own)
        rest = np.stack([top, top + middle + bottom, top - middle + bottom, bottom])
        fitted = rest.clip(-LARGEST, LARGEST)
        panel[...] = fitted.reshape(POSITIONS, width, -1, SDOT.kr).swapaxes(1, 2)
        while (rest := rest - fitted).any():
            fitted = rest.clip(-LARGEST, LARGEST)
            if len(outliers) + np.count_nonzero(fitted) > allowance:
                return None
            for position, channel, place in np.argwhere(fitted).tolist():
                lane = (number * POSITIONS + position) * width + channel
                outliers.append(Outlier(lane, 0, place, int(fitted[position, channel, place])))
    return packed, outliers
