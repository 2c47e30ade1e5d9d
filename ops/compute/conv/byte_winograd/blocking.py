"""Chooses the bands of byte Winograd, estimates their cycles, and transforms its filter."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ....core.algebra import estimate
from ....core.elements import INT8, INT16
from ....core.sizes import ceil_div
from ....core.tensor import Tensor, zeros
from ....numerics.winograd import TAPS
from ....target.dots import SDOT
from ....target.tiers import Target
from ...gemm.outliers import MAX_WEIGHT, Outlier, pack_outliers
from ...gemm.step import Gemm
from ...gemm.tiling import PanelRun, best_height, tile_cycles
from ...weighted.weights import Weights
from .call import POINTS

# A band has at most about this many pairs of pixels. It is an estimate of how many keep one panel's
# sums in the level 1 cache.
_BAND_PIXELS = 128


class ByteWinogradBlocking(NamedTuple):
    """The sizes in which one layer is computed, with its transformed filter."""

    band: int  # This many pairs of output rows are transformed together.
    height: int  # A GEMM tile has this many rows.
    packed: Tensor  # It is laid out as [panel, point, k-group, output channel, kr].
    # These come from `pack_outliers`, which takes each point of a panel as a panel of its own.
    outliers: tuple[Tensor, Tensor]
    cycles: float


class Bands(NamedTuple):
    """How an image is cut into bands of rows, and what the layer then costs."""

    pairs: int  # A band has this many pairs of rows.
    tile_height: int
    holds_a_tile: bool  # The kernel needs a band to have a tile's rows at least.
    cycles: float  # This is without any outliers.
    outlier_cycles: float  # Each outlier adds this.


class TransformedFilter(NamedTuple):
    packed: Tensor
    outliers: list[Outlier]


def choose_bands(direct: Gemm, target: Target) -> Bands:
    """Return the bands that take the fewest tiles, with the direct GEMM's panels."""
    tier, geometry = target.tier, direct.geometry
    (panel_run,) = direct.layout.runs
    pairs, across = ceil_div(int(geometry.height.outputs), 2), int(geometry.width.outputs)
    channels = int(geometry.channels)
    panels = int(panel_run.panels)
    k_groups = TAPS * channels // SDOT.kr
    vectors = panel_run.width // tier.lanes
    _, height = best_height(target, SDOT, pairs * across, k_groups, panel_run.width)

    def tiles(band: int) -> int:
        full_bands, rest = divmod(pairs, band)
        return full_bands * ceil_div(band * across, height) + ceil_div(rest * across, height)

    most_pairs = min(max(_BAND_PIXELS // across, 1), pairs)
    band = min(range(most_pairs, 0, -1), key=tiles)  # A tie goes to the taller band.
    images = estimate(geometry.images)
    cycles_per_tile = tile_cycles(target, SDOT, height, vectors, k_groups)
    cycles = images * tiles(band) * POINTS * panels * cycles_per_tile
    cycles += images * pairs * across * channels * target.costs.winograd.byte_input
    # An outlier costs one more k-group in each tile of its panel and point.
    outlier_cycles = images * tiles(band) * cycles_per_tile / k_groups
    return Bands(band, height, band * across >= height, cycles, outlier_cycles)


def make_blocking(
    direct: Gemm, bands: Bands, transformed: TransformedFilter
) -> ByteWinogradBlocking:
    """Pack the outliers, and add their cycles to the bands'."""
    (panel_run,) = direct.layout.runs
    packed, outliers = transformed
    runs = [PanelRun(panel_run.width, POINTS * panel_run.panels)]
    records = pack_outliers(outliers, SDOT, runs, direct.tier.lanes)
    cycles = bands.cycles + len(outliers) * bands.outlier_cycles
    return ByteWinogradBlocking(bands.pairs, bands.tile_height, packed, records, cycles)


def transform_filter(
    weights: Weights, panel_run: PanelRun, allowance: float
) -> TransformedFilter | None:
    """Return the transformed filter, or None if it has more than `allowance` outliers.

    A transformed weight that does not fit a byte is clipped, and its rest becomes one or more
    outliers.
    """
    panels, width = int(panel_run.panels), panel_run.width
    filters = weights.elements.reshape(panels, width, TAPS, -1)
    shape = panels, POINTS, filters.shape[-1] // SDOT.kr, width, SDOT.kr
    packed = zeros(shape, INT8)
    outliers: list[Outlier] = []
    for number, (panel, panel_filters) in enumerate(zip(packed.value, filters)):
        top, middle, bottom = weights.centred(panel_filters).astype(INT16).swapaxes(0, 1)
        weights.tensor.release(panel_filters)
        rest = np.stack([top, top + middle + bottom, top - middle + bottom, bottom])
        clipped = rest.clip(-MAX_WEIGHT, MAX_WEIGHT)
        panel[...] = clipped.reshape(POINTS, width, -1, SDOT.kr).swapaxes(1, 2)
        while (rest := rest - clipped).any():
            clipped = rest.clip(-MAX_WEIGHT, MAX_WEIGHT)
            if len(outliers) + np.count_nonzero(clipped) > allowance:
                return None
            for point, channel, depth_index in np.argwhere(clipped).tolist():
                packed_channel = (number * POINTS + point) * width + channel
                weight = int(clipped[point, channel, depth_index])
                outliers.append(Outlier(packed_channel, segment=0, place=depth_index, rest=weight))
    return TransformedFilter(packed, outliers)
