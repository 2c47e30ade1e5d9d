"""Winograd's F(4x4, 3x3) for float convolutions: a quarter of the multiplies, but more rounding.

Each 6x6 input tile is transformed, multiplied by a weight matrix for each of its 36 positions,
and transformed back to 4x4 outputs. The middle part is an ordinary grouped matrix product.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...core.model import ALIGNMENT, FLOAT32, SLACK, Tensor, constant
from ...core.step import Block, Call, Step, by_period, ceil_div, kernel, round_up
from ...core.tiers import Target
from ...numerics.quantization import narrow_range
from ...numerics.scaling import Scaling
from ..weights import Weights
from .gemm import Gemm
from .patches import Geometry, WindowPatches

OUTPUT_TILE, INPUT_TILE = 4, 6
POSITIONS = INPUT_TILE**2
# The polynomial is sampled at these points and at infinity.
_POINTS = np.array([0, 1, -1, 2, -2])
_TRANSFORM_CYCLES = 110  # for a vector of channels of one tile


def pays_off(geometry: Geometry, weights: Weights, target: Target) -> bool:
    height, width = geometry.height, geometry.width
    plain = all((a.taps, a.stride, a.dilation) == (3, 1, 1) for a in (height, width))
    if not (plain and geometry.groups == 1 and weights.known and weights.tensor.dtype == FLOAT32):
        return False
    inputs, outputs, lanes = geometry.channels, weights.tensor.shape[0], target.tier.lanes
    tiles = ceil_div(height.outputs, OUTPUT_TILE) * ceil_div(width.outputs, OUTPUT_TILE)
    # Cycles for each pair of channels. With few tiles, fetching four times the weights dominates.
    direct = height.outputs * width.outputs * 9 / (2 * lanes)
    products = POSITIONS * (tiles * (1 + 8 / inputs) / (2 * lanes) + 0.3)
    transforms = tiles * _TRANSFORM_CYCLES * (1 / inputs + 1 / outputs) / lanes
    return min(inputs, outputs) >= lanes and products + transforms < 0.85 * direct


class Winograd(Step):
    """Its rows are rows of tiles."""

    kind = "winograd"
    takes_epilogue = True

    def __init__(
        self,
        source: Tensor,
        output: Tensor,
        geometry: Geometry,
        weights: Weights,
        bounds: tuple[float, float],
        target: Target,
    ) -> None:
        super().__init__([source], output)
        self.bounds, self.shape = bounds, output.shape
        height, width = (
            replace(
                a, outputs=ceil_div(a.outputs, OUTPUT_TILE), taps=INPUT_TILE, stride=OUTPUT_TILE
            )
            for a in (geometry.height, geometry.width)
        )
        self.tiles = geometry._replace(height=height, width=width)
        self.rows, self.macs = geometry.images * height.outputs, output.size * 9 * geometry.channels
        channels = geometry.channels, output.shape[3]
        self.bias = weights.pack_bias(np.arange(channels[1]), target.tier.floats)

        self.patches = WindowPatches(source, self.tiles, target.tier.floats)
        tile_bytes = POSITIONS * sum(channels) * FLOAT32.itemsize
        self.patches.reserve(max(target.level2_bytes // 3 // tile_bytes, 24), width.outputs)
        self.overreads, most = self.patches.overreads, self.patches.most_rows
        self.before, self.after = (Tensor(FLOAT32, (most, POSITIONS * n)) for n in channels)
        self.places, self.scratch = {}, self.patches.scratch
        for tensor in (self.before, self.after):
            self.places[tensor] = self.scratch
            self.scratch += round_up(tensor.nbytes + SLACK, ALIGNMENT)

        transformed = Weights(_transform_filter(weights.tensor), None)
        matrix = Geometry.matrix(most, POSITIONS * channels[0])._replace(groups=POSITIONS)
        unclamped = Scaling((-np.inf, np.inf))
        self.product = Gemm(
            self.before, self.after, matrix, transformed, transformed.elements, unclamped, target
        )
        self.product.patches.reserve(most, 1)
        transforms = _TRANSFORM_CYCLES * sum(channels) / target.tier.lanes
        self.cycles = self.tiles.rows * (self.product.cycles / most + transforms)

    def clamp(self, low: float, high: float) -> bool:
        self.bounds = narrow_range(self.bounds, (low, high))
        return True

    def calls(self, rows: range, columns: range) -> Iterator[Call]:
        _, height, width, channels = self.shape
        across = self.tiles.width.outputs
        for image, part in by_period(rows, self.tiles.height.outputs):
            first = image * self.tiles.height.outputs
            tiles = range((first + part.start) * across, (first + part.stop) * across)
            for block in self.patches.blocks(self.inputs[0], tiles):
                top = (block.rows.start // across - first) * OUTPUT_TILE
                lines = min(len(block.rows) // across * OUTPUT_TILE, height - top)
                offset = (image * height + top) * width * channels
                inward = kernel("winograd.transform_input")(
                    **block.arguments(0, 0),
                    pitch=self.patches.pitch,
                    target=self.before.at(),
                    tiles=len(block.rows),
                    channels=self.tiles.channels,
                )
                products = self.product.calls(range(len(block.rows)), range(self.product.columns))
                outward = kernel("winograd.transform_output")(
                    source=self.after.at(),
                    bias=self.bias.at(),
                    target=self.output.at(offset, FLOAT32),
                    height=lines,
                    width=width,
                    channels=channels,
                    low=float(self.bounds[0]),
                    high=float(self.bounds[1]),
                )
                yield from block.staging
                yield from (call.in_scratch(self.places) for call in (inward, *products, outward))
                yield from self.finish(Block(offset, lines * width, channels, channels))


def _transform_filter(weights: Tensor) -> Tensor:
    """To [position, output channel, input channel]."""
    differences = _POINTS[:, None] - _POINTS + np.eye(len(_POINTS))
    sampling = _POINTS[:, None] ** np.arange(3) / differences.prod(axis=1, keepdims=True)
    sampling = np.vstack([sampling, [0, 0, 1]])
    both_axes = np.kron(sampling, sampling)
    taps = weights.value.reshape(weights.shape[0], 9, -1)
    return constant(np.tensordot(both_axes, taps, (1, 1)), FLOAT32)
