"""Winograd's F(4x4, 3x3) for float convolutions: a quarter of the multiplies, but more rounding.

Each 6x6 input tile is transformed, multiplied by a weight matrix for each of its 36 positions,
and transformed back to 4x4 outputs. The middle part is an ordinary grouped matrix product.
"""

from __future__ import annotations

import numpy as np

from ...core.algebra import Size, bounded, estimate, smaller
from ...core.elements import FLOAT32
from ...core.model import ALIGNMENT, SLACK, Tensor
from ...core.sizes import Span, ceil_div, fixed_or, round_up
from ...core.step import Block, Bounds, Step
from ...core.tiers import Target
from ...core.walk import Walk
from ...numerics.scaling import UNSCALED
from ...signatures.products import WinogradInputCall, WinogradOutputCall
from ..weights import Weights
from .gemm import Gemm
from .patches import Geometry, PatchBlock, Patches, WindowPatches

OUTPUT_TILE, INPUT_TILE = 4, 6
POSITIONS = INPUT_TILE**2
# The polynomial is sampled at these points and at infinity.
_POINTS = np.array([0, 1, -1, 2, -2])
_TYPICAL_SIDE = 32  # stands in for a variable one
_TRANSFORM_CYCLES = 110  # for a vector of channels of one tile


def pays_off(geometry: Geometry, weights: Weights, target: Target) -> bool:
    height, width = geometry.height, geometry.width
    plain = all((a.taps, a.stride, a.dilation) == (3, 1, 1) for a in (height, width))
    if not (plain and geometry.groups == 1 and weights.known and weights.tensor.dtype == FLOAT32):
        return False
    inputs, outputs, lanes = int(geometry.channels), int(weights.tensor.shape[0]), target.tier.lanes
    down, across = (fixed_or(axis.outputs, _TYPICAL_SIDE) for axis in (height, width))
    tiles = ceil_div(down, OUTPUT_TILE) * ceil_div(across, OUTPUT_TILE)
    # Cycles for each pair of channels. With few tiles, fetching four times the weights dominates.
    direct = down * across * 9 / (2 * lanes)
    products = POSITIONS * (tiles * (1 + 8 / inputs) / (2 * lanes) + 0.3)
    transforms = tiles * _TRANSFORM_CYCLES * (1 / inputs + 1 / outputs) / lanes
    return min(inputs, outputs) >= lanes and products + transforms < 0.85 * direct


class Winograd(Step):
    """Its rows are rows of tiles."""

    kind = "winograd"
    takes_passes = True

    def __init__(
        self,
        source: Tensor,
        output: Tensor,
        geometry: Geometry,
        weights: Weights,
        bounds: Bounds,
        target: Target,
    ) -> None:
        super().__init__([source], output, bounds=bounds)
        self.shape = output.shape
        height, width = (
            axis._replace(
                outputs=ceil_div(axis.outputs, OUTPUT_TILE),
                taps=INPUT_TILE,
                stride=OUTPUT_TILE,
                overhang=axis.overhang + OUTPUT_TILE - 1,
            )
            for axis in (geometry.height, geometry.width)
        )
        self.tiles = geometry._replace(height=height, width=width)
        self.rows, self.macs = geometry.images * height.outputs, output.size * 9 * geometry.channels
        channels = int(geometry.channels), int(output.shape[3])
        self.bias = weights.pack_bias(np.arange(channels[1]), FLOAT32)

        self.patches = WindowPatches(FLOAT32, self.tiles, target.tier.floats)
        tile_bytes = POSITIONS * sum(channels) * FLOAT32.itemsize
        block_tiles = max(target.level2_bytes // 3 // tile_bytes, 24)
        self.patches.reserve(block_tiles, width.outputs)
        self.inputs += self.patches.wait_for_tables(weights.steps)
        self.overreads, most = self.patches.overreads, self.patches.most_rows
        self.before, self.after = (Tensor(FLOAT32, (most, POSITIONS * n)) for n in channels)
        self.places, self.scratch = {}, self.patches.scratch
        for tensor in (self.before, self.after):
            self.places[tensor] = self.scratch
            self.scratch += round_up(tensor.nbytes + SLACK, ALIGNMENT)

        filters = weights.tensor.once("winograd", lambda: _transform_filter(weights.tensor))
        matrix = Geometry.matrix(most, POSITIONS * channels[0])._replace(groups=POSITIONS)
        self.product = Gemm(
            self.before, self.after, matrix, Weights(filters, None), filters.value, UNSCALED, target
        )
        self.product.patches = Patches(FLOAT32, matrix, target.tier.floats)  # as one block
        self.product.patches.reserve(most, 1)
        transforms = _TRANSFORM_CYCLES * sum(channels) / target.tier.lanes
        self.cycles = estimate(self.tiles.rows) * (
            self.product.cycles / estimate(most) + transforms
        )

    def walk(self, walk: Walk, rows: Span, columns: Span) -> None:
        down, across = self.tiles.height.outputs, self.tiles.width.outputs
        tiles = Span(rows.start * across, rows.length * across)
        for block in self.patches.blocks(walk, self.inputs[0], tiles):
            with walk.in_scratch(self.places):
                self._convolve(walk, block, block.rows.start // across, down, across)

    def _convolve(self, walk: Walk, block: PatchBlock, row: Size, down: Size, across: Size) -> None:
        (_, height, width, channels), count = self.shape, block.rows.length
        assert block.tables and self.epilogue.bounds
        top = row % down * OUTPUT_TILE
        lines = bounded(smaller(count // across * OUTPUT_TILE, height - top), 1)
        offset = (row // down * height + top) * width * channels
        inward = WinogradInputCall(
            source=block.source,
            row_offsets=block.tables[0],
            pitch=self.patches.pitch,
            target=self.before.at(),
            tiles=count,
            channels=self.tiles.channels,
        )
        outward = WinogradOutputCall(
            source=self.after.at(),
            bias=self.bias.at(),
            target=self.output.at(offset, FLOAT32),
            height=lines,
            width=width,
            channels=channels,
            low=float(self.epilogue.bounds[0]),
            high=float(self.epilogue.bounds[1]),
        )
        walk.call(inward)
        self.product.walk(walk, Span(0, count), Span(0, self.product.columns))
        walk.call(outward)
        self.finish(walk, Block(offset, lines * width, channels, channels))


def _transform_filter(weights: Tensor) -> Tensor:
    """To [position, output channel, input channel]."""
    differences = _POINTS[:, None] - _POINTS + np.eye(len(_POINTS))
    sampling = _POINTS[:, None] ** np.arange(3) / differences.prod(axis=1, keepdims=True)
    sampling = np.vstack([sampling, [0, 0, 1]])
    both_axes = np.kron(sampling, sampling)
    taps = weights.value.reshape(len(weights.value), 9, -1)
    return weights.holding(np.tensordot(both_axes, taps, (1, 1)).astype(FLOAT32))
