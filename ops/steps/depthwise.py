"""The step of a depthwise convolution: its tile, and the layout of its weights.

Floats are read in place. For integers the kernel interleaves `depth` input rows into words, one for
each column and channel, so that one dot product covers that many taps of a filter column. A word
row starts every `advance` input rows. An output row that starts inside a word takes weights shifted
by that phase. A pass multiplies one row of words, or of floats.

Kernels know no dilation: a dilated convolution is several plain ones, on interleaved pixels.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..core.model import FLOAT32, INT64, SCRATCH, SLACK, Array, Tensor, constant
from ..core.step import Argument, Block, Call, Kernel, by_period, ceil_div, chunks, kernel, round_up
from ..core.tiers import Dot, Target, Tier
from ..numerics.scaling import Scaling
from .weighted import WeightedStep
from .weights import Weights, pad_axis, staged_offset
from .window import Axis

_MOST_ACCUMULATORS = 16  # with more, LLVM spills as it overlaps the passes


class DepthwiseTile(NamedTuple):
    pixels: int
    width: int  # in channels
    passes: int
    taps: int  # in a filter row
    stride: int


class Depthwise(WeightedStep):
    """Its rows are output rows, and its columns are blocks of channels.

    The last block overlaps the one before it, so those two make one column.
    """

    kind = "depthwise"

    def __init__(
        self,
        source: Tensor,
        output: Tensor,
        height: Axis,
        width: Axis,
        weights: Weights,
        scaling: Scaling,
        target: Target,
    ) -> None:
        super().__init__(source, output, scaling, target.tier)
        self.height, self.width = height, width
        images, _, _, self.channels = source.shape
        self.source_type = source.dtype
        self.dot, layers = _choose_dot(self.tier, weights)
        self.offset = staged_offset(source, self.dot)

        self.row_step = height.lattice(range(1))[1].stride
        self.advance, self.passes = _choose_advance(
            self.dot.depth, height.taps, self.row_step, width.taps
        )
        across = range(width.outputs)
        self.lattices = [
            width.lattice(across[x :: width.interleaving]) for x in across[: width.interleaving]
        ]
        widest, narrowest = self.lattices[0][1], self.lattices[-1][1]
        pixels, self.block, row_cycles = _choose_tile(
            self.tier, self.dot, narrowest, self.channels, self.passes
        )
        self.tile = DepthwiseTile(pixels, self.block, self.passes, width.taps, widest.stride)

        self.rows, self.columns = images * height.outputs, self.channels // self.block
        self.blocks = ceil_div(self.channels, self.block)
        self.macs = output.size * height.taps * width.taps
        self.cycles = self.rows * len(self.lattices) * row_cycles + source.size / self.tier.lanes
        self.window = height.row_window(images)
        lanes = round_up(self.block, self.tier.lanes)
        self.overreads = lanes != self.block
        if source.dtype != FLOAT32:
            slots = (self.passes - 1) * self.dot.depth // self.advance + 1
            column_bytes = lanes * self.dot.depth * self.dot.activation.itemsize
            self.scratch = slots * widest.span(widest.outputs) * column_bytes + SLACK
        row_bytes = (source.nbytes + output.nbytes) // self.rows
        self.band_rows = max(target.level2_bytes // 3 // row_bytes, 8 * height.interleaving)

        starts = np.minimum(np.arange(self.blocks) * self.block, self.channels - self.block)
        order = np.minimum(starts[:, None] + np.arange(lanes), self.channels - 1).ravel()
        arranged = self._arrange(np.stack(layers)[..., order])
        self.packed = weights.pack(arranged, self.dot.weight)
        self.layering: dict[str, Argument] = {}
        if len(layers) > 1:  # only the blocks that hold the largest weights need them all
            extra = arranged[1:].reshape(len(layers) - 1, self.blocks, -1).any(axis=2)
            counts = constant(1 + extra.sum(axis=0), INT64)
            self.layering = {"layers": counts.at(), "layer_size": arranged[0].size}
        self.pack_channels(weights, [self.packed], weights.elements.T, order, self.dot)
        self.blank_row = constant(
            np.full(width.size * self.channels, source.zero_point, source.dtype)
        )

    def _arrange(self, layers: Array) -> Array:
        """[layer, row, column, lane] to [layer, block, phase, pass, column, lane, depth]."""
        depth, taps = self.dot.depth, self.width.taps
        reached = {step * self.row_step % self.advance for step in range(self.advance)}
        shifts = [phase if phase in reached else 0 for phase in range(self.advance)]
        phases = np.stack([pad_axis(layers, 1, shift, self.passes * depth) for shift in shifts])
        shape = (self.advance, len(layers), self.passes, depth, taps, self.blocks, -1)
        return phases.reshape(shape).transpose(1, 5, 0, 2, 4, 6, 3)

    def cost(self, rows: int, columns: int) -> float:
        # Rows at the cut are staged twice, and threads that split channels share cache lines.
        return (
            super().cost(rows, columns) * (1 + 0.4 / rows) * (1.1 if columns < self.columns else 1)
        )

    def calls(self, rows: range, columns: range) -> Iterator[Call]:
        last = columns.stop == self.columns
        blocks = range(columns.start, self.blocks if last else columns.stop)
        first_channel = columns.start * self.block
        channels = (self.channels if last else columns.stop * self.block) - first_channel
        for image, part in by_period(rows, self.height.outputs):
            for band in chunks(part, self.band_rows, 2):
                for y in range(min(self.height.interleaving, len(band))):
                    for x in range(len(self.lattices)):
                        yield self._call(image, band[y :: self.height.interleaving], x, blocks)
                pixel = (image * self.height.outputs + band.start) * self.width.outputs
                offset, pixels = (
                    pixel * self.channels + first_channel,
                    len(band) * self.width.outputs,
                )
                yield from self.finish(Block(offset, pixels, channels, self.channels))

    @functools.cached_property
    def _kernel(self) -> Kernel:
        settings = {"dot": self.dot, "shape": self.tile}
        if self.source_type != FLOAT32:
            return kernel(
                "depthwise.interleaved", advance=self.advance, rounding=self.rounding, **settings
            )
        left, right = (max(side) for side in zip(*(axis.margins for _, axis in self.lattices)))
        return kernel("depthwise.direct", left=left, right=right, **settings)

    def _call(self, image: int, rows: range, first_x: int, blocks: range) -> Call:
        height, width, channels = self.height, self.width, self.channels
        (first_row, down), (first_column, across) = height.lattice(rows), self.lattices[first_x]
        left, inside = across.overlap(0, across.outputs)
        corner = (image * height.size + first_row) * width.size
        corner += first_column + inside.start * width.dilation
        pixel = (image * height.outputs + rows.start) * width.outputs + first_x
        staging: dict[str, Argument] = {}
        if self.source_type != FLOAT32:
            ring = SCRATCH.at(0, self.dot.activation)
            staging = {"ring": ring, "span": across.span(across.outputs), "offset": self.offset}
        return self._kernel(
            **staging,
            **self.layering,
            **self.output_arguments(0, pixel * channels),
            source=self.inputs[0].at(corner * channels, self.source_type),
            source_pitch=channels * width.size * height.dilation,
            column_pitch=channels * width.dilation,
            blank_row=self.blank_row.at(),
            top=-down.before,
            bottom=down.overlap(0, down.outputs)[1].stop,
            left=left,
            inside=len(inside),
            weights=self.packed.at(),
            target_pitch=channels * width.outputs * height.interleaving,
            pixel_pitch=channels * width.interleaving,
            rows=len(rows),
            row_step=self.row_step,
            outputs=across.outputs,
            channels=channels,
            first_block=blocks.start,
            stop_block=blocks.stop,
        )


def _choose_dot(tier: Tier, weights: Weights) -> tuple[Dot, list[Array]]:
    """The Dot, and the filter as a sum of layers that each fit its weight type."""
    elements = weights.elements[0]
    if weights.tensor.dtype == FLOAT32:
        return tier.floats, [elements]
    if tier.depthwise_bytes is None or not weights.known:
        return tier.shorts, [elements]
    layers = [np.clip(elements, -128, 127)]
    while (rest := elements - sum(layers)).any():
        layers.append(np.clip(rest, -128, 127))
    return tier.depthwise_bytes, layers


def _choose_advance(depth: int, taps: int, row_step: int, filter_width: int) -> tuple[int, int]:
    """Input rows from one word row to the next, and the word rows under an output row."""

    def passes(advance: int) -> int:
        return ceil_div(advance - math.gcd(advance, row_step) + taps, depth)

    advances = [advance for advance in (4, 2, 1) if advance <= depth]
    best = min(
        advances, key=lambda advance: passes(advance) * filter_width + 2.5 * row_step / advance
    )
    return best, passes(best)


def _choose_tile(
    tier: Tier, dot: Dot, width: Axis, channels: int, passes: int
) -> tuple[int, int, float]:
    """Pixels and channels of the register tile, and the cycles that an output row takes."""
    candidates = []
    for vectors in (1, 2, 4):
        block = min(vectors * tier.lanes, channels)
        vectors = ceil_div(block, tier.lanes)
        held = min(width.taps, 5) + 1
        spare = tier.registers - held * (2 if tier.is_arm and vectors > 1 else 1) - dot.temporaries
        most = min(min(spare, _MOST_ACCUMULATORS) // vectors, 8)
        for pixels in {
            min(count, width.outputs) for count in (most, most - 1, 4) if 0 < count <= most
        }:
            columns = width.span(pixels)
            multiplies, loads = pixels * width.taps * dot.cost, (columns + width.taps) / 2
            arithmetic = passes * vectors * (max(multiplies, loads) + loads / 4)
            if dot.weight == FLOAT32:
                arithmetic = max(arithmetic, 4.0 * passes * width.taps)
            # Stores, and the staging of narrow blocks, cost as much as those of 16 bytes.
            moves = pixels * ceil_div(block * (4 if dot.weight == FLOAT32 else 1), 16) * 1.5
            tile = arithmetic + pixels * vectors * (1 if dot.weight == FLOAT32 else 2.5) + moves + 8
            tiles = ceil_div(width.outputs, pixels) * ceil_div(channels, block)
            candidates.append((tiles * tile, pixels, block))
    cycles, pixels, block = min(candidates)
    return pixels, block, cycles
