"""A 1x1 convolution that multiplies only where its input is not zero.

After a ReLU about half of the inputs are. The sums that remain are made in the same order.
"""

from __future__ import annotations

import numpy as np

from ....core.algebra import Size, estimate, smaller
from ....core.buffers import ALIGNMENT
from ....core.elements import INT32, UINT8
from ....core.sizes import Span, ceil_div, round_up
from ....core.tensor import SCRATCH, Ref, Tensor, constant, zeros
from ....numerics.scaling import Scaling
from ....target.tiers import Target
from ...emitter import Emitter
from ...gemm.im2col import Geometry
from ...step import Block
from ...weighted.step import Lanes, WeightedStep
from ...weighted.weights import Weights
from .blocking import SkippingPlan
from .call import WHOLE_OFFSET, ListCall, SkippingCall, list_bytes

_FEWEST_BLOCK_TILES = 16  # which share the fetch of each slab
# The kernel for bytes finds each 8 channels' first half in the even lanes, and the rest in the odd.
_BYTE_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]


class Skipping(WeightedStep):
    """Its rows are pixels, and its columns are panels of output channels.

    A last, partial panel steps back to stay whole, and so goes with the one before it.
    """

    kind = "skipping gemm"
    takes_addend = True

    def __init__(
        self,
        source: Tensor,
        output: Tensor,
        geometry: Geometry,
        weights: Weights,
        plan: SkippingPlan,
        scaling: Scaling,
        target: Target,
    ) -> None:
        super().__init__(source, output, weights, scaling, target)
        self.plan, self.source_type, dot = plan, source.dtype, plan.dot
        self.depth = self.input_channels = int(geometry.channels)
        self.channels = self.output_channels = int(weights.tensor.shape[0])
        self.k_group_size, self.slabs = (
            round_up(plan.width, self.tier.lanes),
            _slabs(self.depth, plan),
        )
        self.packed, self.whole_terms, lanes = weights.tensor.once(
            ("skipping panels", plan), lambda: _pack(weights, plan, self.k_group_size)
        )
        self.take_filter([self.packed], lanes)
        self.remainder = 0  # the lists count from the zero point
        self.rows, self.columns = geometry.rows, self.channels // plan.width
        self.row_multiple, self.macs = plan.height, self.rows * self.channels * self.depth
        self.window = geometry.height.row_window(geometry.images, geometry.width.outputs)
        self.cycles = estimate(self.rows) * plan.row_cycles(self.channels)

        # Every block fetches all the weights, so blocks are small only if that is cheap.
        self.weight_bytes = int(self.packed.nbytes)
        near = self.weight_bytes <= target.memory.level2_bytes // 4
        budget = target.memory.level1_bytes if near else target.memory.level2_bytes // 2
        row_bytes = (self.depth + self.channels) * source.dtype.itemsize
        self.block_rows = max(budget // row_bytes, _FEWEST_BLOCK_TILES * plan.height)
        self.prefetches = not near
        tiles = ceil_div(smaller(self.block_rows + 2 * plan.height, self.rows), plan.height)
        self.partial_sums = SCRATCH.at(tiles * self.slabs * list_bytes(dot), dot.accumulator)
        partial_bytes = (
            plan.height * self.k_group_size * dot.accumulator.itemsize * (self.slabs > 1)
        )
        self.scratch = tiles * (self.slabs * list_bytes(dot) + partial_bytes)

    def cost(self, rows: int, columns: int) -> float:
        """Each rectangle lists its own rows, and fetches its own share of the weights."""
        share = columns / estimate(self.columns)
        relisting = rows * self.plan.listing_cycles * (1 - share)
        fetching = self.weight_bytes * share / self.memory.fetched_bytes_per_cycle
        return super().cost(round_up(rows, self.plan.height), columns) + relisting + fetching

    def emit(self, emitter: Emitter, rows: Span, columns: Span) -> None:
        plan, row_stride = self.plan, self.output_pixel_stride or self.channels
        panels = columns.in_elements(self.columns, 1, ceil_div(self.channels, plan.width))
        channels = columns.in_elements(self.columns, plan.width, self.channels)
        source_stride = self.input_pixel_stride or self.depth
        for block in emitter.chunks(rows, self.block_rows, plan.height):
            source = self.inputs[0].at(block.start * source_stride, self.source_type)
            scan = ListCall(
                dot=plan.dot,
                height=plan.height,
                source=source,
                source_stride=source_stride,
                rows=block.length,
                depth=self.depth,
                slab=plan.slab,
                lists=SCRATCH.at(0, UINT8),
            )
            emitter.call(scan)
            for iteration in emitter.repeat(panels.length):
                self._multiply(emitter, panels.start + iteration, block, source, source_stride)
            corner = block.start * row_stride + channels.start
            self.finish(emitter, Block(corner, block.length, channels.length, row_stride))

    def _multiply(
        self, emitter: Emitter, panel: Size, block: Span, source: Ref, source_stride: int
    ) -> None:
        plan, lane = self.plan, panel * self.k_group_size
        row_stride = self.output_pixel_stride or self.channels
        corner = block.start * row_stride + smaller(panel * plan.width, self.channels - plan.width)
        lines = ceil_div(plan.slab * self.k_group_size * plan.dot.weight.itemsize, ALIGNMENT)
        call = SkippingCall(
            epilogue=self.epilogue_args(lane, corner),
            dot=plan.dot,
            height=plan.height,
            width=plan.width,
            source=source if plan.dot.is_float else None,
            source_stride=source_stride if plan.dot.is_float else None,
            rows=block.length,
            slabs=self.slabs,
            slab=plan.slab,
            lists=SCRATCH.at(0, UINT8),
            weights=self.packed.at(lane * self.depth),
            partial_sums=self.partial_sums,
            target_stride=row_stride,
            prefetch_lines=ceil_div(lines * plan.height * self.prefetches, block.length),
            whole_terms=self.whole_terms.at(lane * self.slabs) if self.whole_terms else None,
            excess=plan.excess or None,
        )
        emitter.call(call)


def _slabs(depth: int, plan: SkippingPlan) -> int:
    return ceil_div(depth, plan.slab)


def _pack(
    weights: Weights, plan: SkippingPlan, k_group_size: int
) -> tuple[Tensor, Tensor | None, Lanes]:
    """The panels as [panel, place, lane], and for bytes the terms of their whole lists."""
    tensor, dot, width = weights.tensor, plan.dot, plan.width
    filters = weights.elements.reshape(int(tensor.shape[0]), -1)
    channels, depth = filters.shape
    firsts = np.minimum(np.arange(0, channels, width), channels - width)
    order = firsts[:, None] + np.minimum(np.arange(k_group_size), width - 1)
    packed, terms = zeros((len(firsts), depth, k_group_size), dot.weight), []
    for panel, own in zip(packed.value, order):
        part = weights.centred(filters[own]).T
        if dot.is_float:
            panel[...] = part
        else:
            part = part + plan.excess
            panel[...] = part.reshape(depth, -1, 8)[..., _BYTE_ORDER].reshape(depth, -1)
            terms.append(np.add.reduceat(part, range(0, depth, plan.slab), dtype=INT32))
        tensor.release(filters[own[0] : own[-1] + 1])
    lanes = Lanes(("skipping", plan), dot, order.ravel(), 0 if dot.is_float else depth)
    return packed, constant(WHOLE_OFFSET * np.stack(terms)) if terms else None, lanes
