"""The step of a depthwise convolution: its tile, and the layout of its weights.

Inputs that the Dot takes as they are, one at a time, are read in place. Otherwise the kernel
interleaves `depth` input rows into words, one for each column and channel, so that one dot product
covers that many taps of a filter column. A word row starts every `advance` input rows. An output
row that starts inside a word takes weights shifted by that phase. A pass multiplies one row of
words, or of inputs.

Kernels know no dilation: a dilated convolution is several plain ones, on interleaved pixels.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from ..core.algebra import Size, estimate, larger, smaller
from ..core.buffers import SLACK, Array
from ..core.elements import INT16, INT64, DType, is_quantized
from ..core.model import SCRATCH, Tensor, constant, zeros
from ..core.sizes import Span, capacity, ceil_div, fixed_or, product, round_up
from ..core.step import Block
from ..core.tiers import Dot, Target, Tier
from ..core.walk import Walk
from ..numerics.scaling import Scaling
from ..signatures.products import (
    DepthwiseTile,
    DirectDepthwiseCall,
    InterleavedDepthwiseCall,
    StageCall,
)
from .weighted import Lanes, WeightedStep
from .weights import Weights, pad_axis, staged_offset
from .window import Axis

_MOST_ACCUMULATORS = 16  # with more, LLVM spills as it overlaps the passes
_TYPICAL_WIDTH = 56  # stands in for a variable one when the tile is chosen


class _Filter(NamedTuple):
    """A packed filter, which serves images of any size."""

    lanes: Lanes
    block: int  # channels in a tile
    advance: int
    passes: int
    packed: Tensor
    layers: Tensor | None  # if there are several: how many each block needs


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
        super().__init__(source, output, weights, scaling, target.tier)
        self.height, self.width = height, width
        self.images, self.channels = source.shape[0], int(output.shape[3])
        self.source_type = source.dtype
        self.row_step = int(height.lattice(Span(0, 1))[1].stride)

        across = Span(0, width.outputs)
        phases = range(min(width.interleaving, fixed_or(width.outputs, 1)))
        lattices = [width.lattice(across, phase)[1] for phase in phases]
        self.margins = max(a.margins[0] for a in lattices), max(a.margins[1] for a in lattices)
        widest, narrowest = lattices[0], lattices[-1]
        narrowest = Axis(1, fixed_or(narrowest.outputs, _TYPICAL_WIDTH), width.taps, widest.stride)
        layout = self.tier, source.dtype, self.row_step
        self.filter = weights.once(
            ("depthwise", layout), lambda: _pack(weights, *layout, narrowest)
        )
        self.take_filter([self.filter.packed], self.filter.lanes)
        self.dot, block, passes = self.filter.lanes.dot, self.filter.block, self.filter.passes
        self.interleaves = self.dot.depth > 1 or self.dot.activation != source.dtype
        self.offset = staged_offset(source, self.dot)
        row_cycles, pixels = _best_tile(
            self.tier, self.dot, narrowest, self.channels, passes, block
        )
        self.tile = DepthwiseTile(pixels, block, passes, int(width.taps), int(widest.stride))

        self.rows, self.columns = self.images * height.outputs, self.channels // block
        self.blocks = ceil_div(self.channels, block)
        self.macs = output.size * height.taps * width.taps
        row_cycles *= estimate(width.outputs) / int(narrowest.outputs)
        self.cycles = estimate(self.rows) * row_cycles + estimate(source.size) / self.tier.lanes
        self.window = height.row_window(self.images)
        lanes = round_up(block, self.tier.lanes)
        self.overreads = lanes != block
        if self.interleaves:
            slots = (passes - 1) * self.dot.depth // self.filter.advance + 1
            column_bytes = lanes * self.dot.depth * self.dot.activation.itemsize
            self.scratch = slots * widest.span(widest.outputs) * column_bytes + SLACK
        row_bytes = estimate(source.nbytes + output.nbytes) // estimate(self.rows)
        self.band_rows = max(target.level2_bytes // 3 // row_bytes, 8 * height.interleaving)
        if self.dynamic:  # then each image has a zero point of its own
            self.blank_row = SCRATCH.at(self.scratch, source.dtype)
            self.scratch += width.size * self.channels + SLACK
            return
        blank_row = zeros((max(capacity(width.size), 1) * self.channels,), source.dtype)
        if source.zero_point:
            blank_row.value[...] = source.zero_point
        self.blank_row = blank_row.at()

    def _fill_blank_row(self, walk: Walk, zero_point: Size) -> None:
        nothing: dict[str, Any] = dict.fromkeys(
            ("offset", "rows", "length", "source_pitch", "before", "between"), 0
        )
        row, length = self.blank_row, larger(self.width.size, 1) * self.channels
        walk.call(StageCall(source=row, target=row, fill=zero_point, after=length, **nothing))

    def cost(self, rows: int, columns: int) -> float:
        # Rows at the cut are staged twice, and threads that split channels share cache lines.
        return (
            super().cost(rows, columns) * (1 + 0.4 / rows) * (1.1 if columns < self.columns else 1)
        )

    def walk(self, walk: Walk, rows: Span, columns: Span) -> None:
        height, width = self.height, self.width
        blocks = columns.in_elements(self.columns, 1, self.blocks)
        channels = columns.in_elements(self.columns, self.tile.width, self.channels)
        for image, part in walk.periods(rows, height.outputs, self.images):
            if self.dynamic:
                self._fill_blank_row(walk, self.dynamic.zero_point_of(walk, self.inputs[0], image))
            for band in walk.chunks(part, self.band_rows, 2):
                for y in walk.repeat(smaller(height.interleaving, band.length)):
                    for x in walk.repeat(smaller(width.interleaving, width.outputs)):
                        self._convolve(walk, image, band, y, x, blocks)
                pixel = (image * height.outputs + band.start) * width.outputs
                offset, pixels = pixel * self.channels + channels.start, band.length * width.outputs
                self.finish(walk, Block(offset, pixels, channels.length, self.channels))

    def _convolve(
        self, walk: Walk, image: Size, band: Span, y: Size, x: Size, blocks: Span
    ) -> None:
        """The pixels of a band that are on the same lattice as (y, x)."""
        height, width, channels = self.height, self.width, self.channels
        first_row, down = height.lattice(band, y)
        first_column, across = width.lattice(Span(0, width.outputs), x)
        left, inside = across.overlap(0, across.outputs)
        corner = (image * height.size + first_row) * width.size
        corner += first_column + inside.start * width.dilation
        pixel = (image * height.outputs + band.start + y) * width.outputs + x
        fields = self.storing_fields(0, pixel * channels, image)
        fields |= {
            "dot": self.dot,
            "source": self.inputs[0].at(corner * channels, self.source_type),
            "source_pitch": channels * width.size * height.dilation,
            "column_pitch": channels * width.dilation,
            "blank_row": self.blank_row,
            "top": -down.before,
            "bottom": smaller(down.span(down.outputs) - down.before, down.size),
            "left": left,
            "inside": inside.length,
            "weights": self.filter.packed.at(),
            "target_pitch": channels * width.outputs * height.interleaving,
            "pixel_pitch": channels * width.interleaving,
            "rows": down.outputs,
            "row_step": self.row_step,
            "outputs": across.outputs,
            "channels": channels,
            "first_block": blocks.start,
            "stop_block": blocks.stop,
        }
        most, layers = self.tile.pixels, self.filter.layers
        for pixels in walk.cases(across.outputs, sorted({1, min(4, most), most})):
            shape = self.tile._replace(pixels=pixels)
            if not self.interleaves:
                walk.call(DirectDepthwiseCall(shape=shape, margins=self.margins, **fields))
                continue
            call = InterleavedDepthwiseCall(
                shape=shape,
                advance=self.filter.advance,
                ring=SCRATCH.at(0, self.dot.activation),
                span=across.span(across.outputs),
                offset=self.offset,
                layers=layers.at() if layers else None,
                layer_size=product(self.filter.packed.shape[1:]) if layers else None,
                **fields,
            )
            walk.call(call)


def _pack(weights: Weights, tier: Tier, source_type: DType, row_step: int, width: Axis) -> _Filter:
    elements = weights.centred(weights.elements[0])
    height, taps, channels = elements.shape
    dot, layers = _choose_dot(tier, weights, source_type, elements)
    advance, passes = _choose_advance(dot.depth, height, row_step, taps)
    block = min(
        {min(vectors * tier.lanes, channels) for vectors in (1, 2, 4)},
        key=lambda block: (_best_tile(tier, dot, width, channels, passes, block), block),
    )
    blocks = ceil_div(channels, block)
    starts = np.minimum(np.arange(blocks) * block, channels - block)
    order = np.minimum(
        starts[:, None] + np.arange(round_up(block, tier.lanes)), channels - 1
    ).ravel()

    # From [layer, row, column, lane] to [layer, block, phase, pass, column, lane, depth].
    stacked = np.stack(layers)[..., order]
    reached = {row * row_step % advance for row in range(advance)}
    shifts = [phase if phase in reached else 0 for phase in range(advance)]
    phases = np.stack([pad_axis(stacked, 1, shift, passes * dot.depth) for shift in shifts])
    shape = (advance, len(layers), passes, dot.depth, taps, blocks, -1)
    arranged = phases.reshape(shape).transpose(1, 5, 0, 2, 4, 6, 3)

    counts = None
    if len(layers) > 1:  # only the blocks that hold the largest weights need them all
        extra = arranged[1:].reshape(len(layers) - 1, blocks, -1).any(axis=2)
        counts = constant(1 + extra.sum(axis=0), INT64)
    lanes = Lanes(("depthwise", tier, block), dot, order)
    if source_type == INT16:
        lanes = lanes._replace(reach=weights.reach(elements.reshape(-1, channels).T))
    if weights.known and is_quantized(weights.tensor.dtype):
        lanes = lanes._replace(depth=height * taps, sums=elements.sum(axis=(0, 1), dtype=INT64))
    return _Filter(lanes, block, advance, passes, weights.pack(arranged, dot.weight), counts)


def _choose_dot(
    tier: Tier, weights: Weights, source_type: DType, elements: Array
) -> tuple[Dot, list[Array]]:
    """The Dot, and the filter as a sum of layers that each fit its weight type."""
    if not is_quantized(weights.tensor.dtype):
        return tier.floats, [elements]
    if tier.depthwise_bytes is None or not weights.known or source_type == INT16:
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


@functools.lru_cache(maxsize=4096)
def _best_tile(
    tier: Tier, dot: Dot, width: Axis, channels: int, passes: int, block: int
) -> tuple[float, int]:
    """For a tile of `block` channels: the cycles that an output row takes, and its pixels."""
    vectors, taps, outputs = ceil_div(block, tier.lanes), int(width.taps), int(width.outputs)
    held = min(taps, 5) + 1
    spare = tier.registers - held * (2 if tier.is_arm and vectors > 1 else 1) - dot.temporaries
    most = min(min(spare, _MOST_ACCUMULATORS) // vectors, 8)

    def cycles(pixels: int) -> float:
        multiplies, loads = pixels * taps * dot.cost, (int(width.span(pixels)) + taps) / 2
        arithmetic = passes * vectors * (max(multiplies, loads) + loads / 4)
        if dot.is_float:
            arithmetic = max(arithmetic, 4.0 * passes * taps)
        # Stores, and the staging of narrow blocks, cost as much as those of 16 bytes.
        moves = (
            pixels * ceil_div(block * (dot.accumulator.itemsize if dot.is_float else 1), 16) * 1.5
        )
        tile = arithmetic + pixels * vectors * (1 if dot.is_float else 2.5) + moves + 8
        return ceil_div(outputs, pixels) * ceil_div(channels, block) * tile

    counts = {min(count, outputs) for count in (most, most - 1, 4) if 0 < count <= most}
    return min((cycles(pixels), pixels) for pixels in counts)
