"""Winograd's F(2, 3) down the columns, in bytes: two thirds of the multiplies, and still exact.

The four samples are sums and differences of two rows. Activations lie mostly near their zero point,
so few samples wrap, and those are mended one by one. A band with many takes the direct product.
"""

from __future__ import annotations

import numpy as np

from ....core.algebra import Size, bounded, estimate, smaller
from ....core.buffers import ALIGNMENT, Array
from ....core.elements import INT8, INT32, limits
from ....core.sizes import Span, ceil_div, round_up
from ....core.tensor import SCRATCH, Ref, Tensor, constant
from ....numerics.nibbles import NibbleMatrices
from ....numerics.scaling import Scaling
from ....numerics.winograd import TAPS
from ....target.dots import SDOT
from ....target.tiers import Target
from ...emitter import Emitter
from ...gemm.call import DepthArgs, GemmCall, GemmTile, LeftArgs, OutlierArgs, RightArgs
from ...gemm.im2col import Geometry
from ...gemm.panel_calls import prefetch_args
from ...gemm.step import Gemm
from ...step import Block
from ...weighted.weights import Weights, staged_offset
from .blocking import ByteWinogradPlan
from .call import (
    POSITIONS,
    SAFE_LEVELS,
    SAMPLED_TOGETHER,
    WRAP_WORDS,
    InterpolateRowsCall,
    SampleRowsCall,
    UnwrapCall,
)

_SAMPLES_FOR_A_WRAP = 128  # with more wraps, mending them would take what the samples save


class ByteWinograd(Gemm):
    """Its rows are pairs of image rows."""

    def __init__(
        self,
        source: Tensor,
        output: Tensor,
        geometry: Geometry,
        weights: Weights,
        elements: Array | NibbleMatrices,
        plan: ByteWinogradPlan,
        scaling: Scaling,
        target: Target,
    ) -> None:
        super().__init__(source, output, geometry, weights, elements, scaling, target)
        self.kind, self.plan, self.cycles, self.window = "byte winograd", plan, plan.cycles, None
        self.depth, self.across = int(geometry.channels), int(geometry.width.outputs)
        self.pairs = ceil_div(geometry.height.outputs, 2)
        self.panel_width = int(plan.packed.shape[3])
        self.rows, self.row_multiple = geometry.images * self.pairs, 1

        low, high = map(int, limits(source.dtype))
        centred = source.zero_point - SAFE_LEVELS // 2
        self.lowest_safe = min(max(centred, low), high - SAFE_LEVELS + 1)
        middle = self.lowest_safe + SAFE_LEVELS // 2 - staged_offset(source, SDOT)
        assert self.lanes.sums is not None
        self.lift = constant(middle * self.lanes.sums, INT32)  # the second sample lacks it twice
        self.blank = constant(np.full(self.depth, source.zero_point), source.dtype)

        row_size = (self.across + TAPS - 1) * self.depth
        offsets = np.arange(plan.band)[:, None] * row_size + np.arange(self.across) * self.depth
        self.offsets = constant(offsets.ravel(), INT32)
        self.position_stride = round_up(plan.band * row_size, ALIGNMENT)
        self.row_wraps = POSITIONS * row_size // _SAMPLES_FOR_A_WRAP
        self.most_wraps = plan.band * self.row_wraps + POSITIONS * SAMPLED_TOGETHER
        # The direct product never needs its scratch memory at the same time.
        sums_start = POSITIONS * self.position_stride
        wraps_start = sums_start + POSITIONS * offsets.size * self.panel_width * INT32.itemsize
        self.products, self.wraps = SCRATCH.at(sums_start, INT32), SCRATCH.at(wraps_start, INT32)
        wraps_bytes = (1 + self.most_wraps) * WRAP_WORDS * INT32.itemsize
        self.scratch = max(self.scratch, wraps_start + wraps_bytes)

    def cost(self, rows: int, columns: int) -> float:
        """Each rectangle samples its own rows, and fetches its own share of the weights."""
        pixels, share = rows * self.across, columns / estimate(self.columns)
        whole = self.cycles + sum(step.cycles for step in self.epilogue.passes)
        multiplying = whole * share * round_up(pixels, self.plan.height)
        multiplying /= estimate(self.rows) * self.across
        fetched = int(self.plan.packed.nbytes) * share
        return (
            multiplying
            + pixels * self.depth * (1 - share)
            + fetched / self.memory.fetched_bytes_per_cycle
        )

    def emit(self, emitter: Emitter, rows: Span, columns: Span) -> None:
        height = self.geometry.height.outputs
        for image, part in emitter.periods(rows, self.pairs, self.geometry.images):
            for iteration in emitter.repeat(ceil_div(part.length, self.plan.band)):
                first = part.start + iteration * self.plan.band
                pairs = bounded(smaller(part.stop - first, self.plan.band), 1, self.plan.band)
                lines = bounded(smaller(2 * pairs, height - 2 * first), 1)
                pixels = Span((image * height + 2 * first) * self.across, lines * self.across)
                self._sample(emitter, image, Span(first, pairs))
                wraps = emitter.load(self.wraps, 0, self.most_wraps)
                for _ in emitter.when(wraps <= pairs * self.row_wraps):
                    self._from_samples(emitter, pixels, pairs, lines, columns, wraps)
                for _ in emitter.when(wraps > pairs * self.row_wraps):
                    super().emit(emitter, pixels, columns)

    def _sample(self, emitter: Emitter, image: Size, pairs: Span) -> None:
        down, across = self.geometry.height, self.geometry.width
        row_stride = self.input_pixel_stride or self.depth
        call = SampleRowsCall(
            source=self.inputs[0].at(
                image * down.size * across.size * row_stride, self.blank.dtype
            ),
            pixel_stride=row_stride,
            height=down.size,
            width=across.size,
            blank=self.blank.at(),
            top=2 * pairs.start - down.before,
            left=across.before,
            lowest_safe=self.lowest_safe,
            pairs=pairs.length,
            columns=self.across + TAPS - 1,
            channels=self.depth,
            target=SCRATCH.at(0, INT8),
            position_stride=self.position_stride,
            wraps=self.wraps,
            most_wraps=pairs.length * self.row_wraps,
        )
        emitter.call(call)

    def _from_samples(
        self, emitter: Emitter, pixels: Span, pairs: Size, lines: Size, columns: Span, wraps: Size
    ) -> None:
        width, row_stride = self.panel_width, self.output_pixel_stride or self.channels
        for iteration in emitter.repeat(columns.length):
            panel = columns.start + iteration
            for position in range(POSITIONS):
                self._multiply_samples(emitter, panel, position, pairs * self.across)
            for _ in emitter.when(wraps > 0):
                unwrap = UnwrapCall(
                    dot=SDOT,
                    panel_width=width,
                    wraps=self.wraps,
                    weights=self._weights_at(panel * POSITIONS),
                    outliers=self._outlier_args(panel * POSITIONS),
                    channels=self.depth,
                    width=self.across,
                    sums=self.products,
                )
                emitter.call(unwrap)
            call = InterpolateRowsCall(
                epilogue=self.epilogue_args(
                    panel * width, pixels.start * row_stride + panel * width
                ),
                panel_width=width,
                source=self.products,
                lift=self.lift.at(panel * width),
                height=lines,
                width=self.across,
                pixel_stride=row_stride,
            )
            emitter.call(call)
        corner = pixels.start * row_stride + columns.start * width
        self.finish(emitter, Block(corner, pixels.length, columns.length * width, row_stride))

    def _weights_at(self, number: Size) -> Ref:
        """Return the address of a panel. Each transform point counts as one."""
        return self.plan.packed.at(number * TAPS * self.depth * self.panel_width)

    def _outlier_args(self, number: Size) -> OutlierArgs:
        records, starts = self.plan.outliers
        return OutlierArgs(records=records.at(), starts=starts.at(number))

    def _multiply_samples(self, emitter: Emitter, panel: Size, position: int, rows: Size) -> None:
        width, iterations = self.panel_width, TAPS * self.depth // (SDOT.kr * SDOT.loop.unroll)
        shape = GemmTile(self.plan.height, width, ragged=self.across < self.plan.height)
        size, number = TAPS * self.depth * width, panel * POSITIONS + position
        source = SCRATCH.at(position * self.position_stride, INT8)
        call = GemmCall(
            epilogue=self.raw_epilogue_args(self.products.advance(position * width)),
            dot=SDOT,
            shape=shape,
            left=LeftArgs(source=source, row_offsets=self.offsets.at()),
            rows=rows,
            depth=DepthArgs(block=0, loops=True, tail=0, iterations=iterations),
            right=RightArgs(weights=self._weights_at(number), panels=1, panel_size=size),
            target_stride=POSITIONS * width,
            outliers=self._outlier_args(number),
            prefetch=prefetch_args(shape, rows, size, iterations)
            if self.calls.prefetches
            else None,
        )
        emitter.call(call)
