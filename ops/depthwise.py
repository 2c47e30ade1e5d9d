"""DEPTHWISE_CONV_2D.

The kernel interleaves `depth` input rows into words, one for each column and channel, so that
one dot product covers that many taps of a filter column. A word row starts every `advance`
input rows. An output row that starts inside a word takes weights shifted by that phase.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from .convolution import DILATION_OPTIONS, WINDOW_OPTIONS, check_convolution
from .gemm import Gemm
from .model import FLOAT32, SCRATCH, SLACK, Array, Node, Shape, Tensor, constant, require
from .patches import Geometry
from .registry import Operator, register
from .scaling import Scaling
from .step import Block, Call, Step, by_period, ceil_div, chunks, kernel, round_up
from .tiers import Dot, Target, Tier
from .weighted_step import WeightedStep
from .weights import Repack, Weights, pad_axis, require_bias, scaling_of, staged_offset
from .window import Axis, image_axes

# The kernel unrolls a filter row. Wider filters run as a convolution with a group per channel.
_WIDEST_FILTER = 64
_MOST_ACCUMULATORS = 16  # with more, LLVM spills as it overlaps the passes


class DepthwiseConv2D(Operator):
    arity = (2, 3)
    options = (*WINDOW_OPTIONS, ("depth_multiplier", "i4"), ("activation", "i4"), *DILATION_OPTIONS)
    notes = "Any depth multiplier; filter and bias constant or computed at run time"

    def check(self, node: Node) -> None:
        check_convolution(node, node.inputs[0], node.optional(2), channel_axis=3)
        require(node.inputs[1].shape[0] == 1, "its filter's first dimension is not 1")

    def accepts_border(self, node: Node) -> bool:
        return True

    def shapes(self, node: Node) -> list[Shape]:
        source, weights = node.inputs[:2]
        height, width = image_axes(node, weights.shape[1:3])
        channels = weights.shape[3]
        require(
            channels and source.shape[3] and channels % source.shape[3] == 0,
            "its filter's channels are not a multiple of its input's",
        )
        require_bias(node.optional(2), channels)
        return [(source.shape[0], height.outputs, width.outputs, channels)]

    def lower(self, node: Node, target: Target) -> list[Step]:
        source, weights = node.inputs[0], Weights(node.inputs[1], node.optional(2))
        height, width = image_axes(node, weights.tensor.shape[1:3])
        scaling = scaling_of(node, source, weights.tensor)
        groups, channels = source.shape[3], node.output.shape[3]
        geometry = Geometry(source.shape[0], Axis(), height, width, groups, groups)
        if groups == 1 or width.taps > _WIDEST_FILTER:
            elements = weights.elements.reshape(-1, channels).T.reshape(
                groups, channels // groups, -1
            )
            product = Gemm(source, node.output, geometry, weights, elements, scaling, target)
            return [*weights.steps, product]
        steps: list[Step] = []
        if channels != groups:
            shape = (*source.shape[:3], channels)
            repeated = Tensor(
                source.dtype, shape, scales=source.scales, zero_points=source.zero_points
            )
            steps.append(Repack(source, repeated, np.arange(channels) // (channels // groups) + 1))
            source = repeated
        step = Depthwise(source, node.output, height, width, weights, scaling, target)
        return [*steps, *weights.steps, step]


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
        self.layers = len(layers)

        # With dilation, output rows this far apart read one lattice of input rows.
        self.interleaving = height.dilation // math.gcd(height.stride, height.dilation)
        self.row_step = height.stride * self.interleaving // height.dilation
        self.advance, self.passes = _choose_advance(
            self.dot.depth, height.taps, self.row_step, width.taps
        )
        self.pixels, self.block, tile_cycles = _choose_tile(
            self.tier, self.dot, width, self.channels, self.passes * self.layers
        )

        self.rows, self.columns = images * height.outputs, self.channels // self.block
        self.blocks = ceil_div(self.channels, self.block)
        self.macs = output.size * height.taps * width.taps
        self.cycles = self.rows * tile_cycles + source.size / self.tier.lanes
        self.window = height.row_window(images)
        lanes = round_up(self.block, self.tier.lanes)
        self.overreads = lanes != self.block
        self.slots = (self.passes - 1) * self.dot.depth // self.advance + 1
        word_row = width.span(width.outputs) * lanes * self.dot.depth * self.dot.activation.itemsize
        self.scratch = self.slots * word_row + SLACK
        row_bytes = (source.nbytes + output.nbytes) // self.rows
        self.band_rows = max(target.level2_bytes // 3 // row_bytes, 8 * self.interleaving)

        starts = np.minimum(np.arange(self.blocks) * self.block, self.channels - self.block)
        order = np.minimum(starts[:, None] + np.arange(lanes), self.channels - 1).ravel()
        self.packed = weights.pack(self._arrange(np.stack(layers)[..., order]), self.dot.weight)
        self.pack_channels(weights, [self.packed], weights.elements.T, order, self.dot)
        self.blank_row = constant(
            np.full(width.size * self.channels, source.zero_point, source.dtype)
        )

    def _arrange(self, layers: Array) -> Array:
        """[layer, row, column, lane] to [block, phase, pass, layer, column, lane, depth]."""
        depth, taps = self.dot.depth, self.width.taps
        reached = {step * self.row_step % self.advance for step in range(self.advance)}
        shifts = [phase if phase in reached else 0 for phase in range(self.advance)]
        phases = np.stack([pad_axis(layers, 1, shift, self.passes * depth) for shift in shifts])
        shape = (self.advance, self.layers, self.passes, depth, taps, self.blocks, -1)
        return phases.reshape(shape).transpose(5, 0, 2, 1, 4, 6, 3)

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
                for residue in range(min(self.interleaving, len(band))):
                    yield self._call(image, band[residue :: self.interleaving], blocks)
                pixel = (image * self.height.outputs + band.start) * self.width.outputs
                offset, pixels = (
                    pixel * self.channels + first_channel,
                    len(band) * self.width.outputs,
                )
                yield from self.finish(Block(offset, pixels, channels, self.channels))

    def _call(self, image: int, rows: range, blocks: range) -> Call:
        height, width = self.height, self.width
        top, first_row = divmod(rows.start * height.stride - height.before, height.dilation)
        needed = top + (len(rows) - 1) * self.row_step + height.taps
        left, inside = width.overlap(0, width.outputs)
        row_size, output_row_size = width.size * self.channels, width.outputs * self.channels
        corner = (image * height.size + first_row) * row_size + inside.start * self.channels
        return kernel(
            "depthwise.depthwise",
            dot=self.dot,
            pixels=self.pixels,
            width=self.block,
            taps=width.taps,
            stride=width.stride,
            dilation=width.dilation,
            advance=self.advance,
            passes=self.passes,
            layers=self.layers,
            rounding=self.rounding,
        )(
            **self.output_arguments(0, (image * height.outputs + rows.start) * output_row_size),
            source=self.inputs[0].at(corner, self.source_type),
            source_pitch=row_size * height.dilation,
            blank_row=self.blank_row.at(),
            top=top,
            bottom=max(min(ceil_div(height.size - first_row, height.dilation), needed), 0),
            left=left,
            inside=len(inside),
            span=width.span(width.outputs),
            offset=self.offset,
            ring=SCRATCH.at(0, self.dot.activation),
            weights=self.packed.at(),
            target_pitch=output_row_size * self.interleaving,
            rows=len(rows),
            row_step=self.row_step,
            outputs=width.outputs,
            channels=self.channels,
            first_block=blocks.start,
            stop_block=blocks.stop,
        )


def _choose_dot(tier: Tier, weights: Weights) -> tuple[Dot, list[Array]]:
    """The Dot, and the filter as a sum of layers that each fit its weight type."""
    elements = weights.elements[0]
    if weights.tensor.dtype == FLOAT32:
        return tier.floats, [elements]
    if tier.depthwise_bytes is None or not weights.known or elements.max() > 254:
        return tier.shorts, [elements]
    first = np.clip(elements, -128, 127)
    rest = elements - first
    return tier.depthwise_bytes, [first, rest] if rest.any() else [first]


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
            columns = len(
                {
                    x * width.stride + t * width.dilation
                    for x in range(pixels)
                    for t in range(width.taps)
                }
            )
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


register(DepthwiseConv2D("DEPTHWISE_CONV_2D", 4, 6))
