"""The packed matrix product behind every convolution and fully connected layer."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from .model import FLOAT32, INT8, INT32, SCRATCH, UINT8, Array, Tensor, constant
from .patches import Geometry, PatchBlock, Patches, WindowPatches
from .quantization import narrow_range
from .scaling import Rounding, Scaling, plane_names
from .step import Argument, Block, Call, Kernel, Pointwise, Step, by_period, kernel, round_up
from .tiers import Dot, Target, Tier
from .tiling import Run, plan_runs
from .weights import Weights, pad_axis

# With this few rows the time goes into fetching weights, so they stay bytes until they are used.
_MATRIX_VECTOR_ROWS = 4


class Gemm(Step):
    """Its rows are output pixels, and its columns are panels of output channels.

    `elements` are those of `weights`, as [matrices, output channels, taps and input channels].
    The matrices are the groups of a convolution, unless a subclass says otherwise.
    """

    takes_epilogue = True

    def __init__(
        self,
        source: Tensor,
        output: Tensor,
        geometry: Geometry,
        weights: Weights,
        elements: Array,
        scaling: Scaling,
        target: Target,
    ) -> None:
        super().__init__([source], output)
        self.tier, self.geometry, self.scaling = target.tier, geometry, replace(scaling)
        matrices, self.channels, depth = elements.shape
        segmented = elements.reshape(matrices, self.channels, -1, geometry.segment_length)
        self.dot, excess = _choose_dot(self.tier, weights, segmented)
        self.kind = "gemm" if geometry.is_dense else "im2col gemm"
        self.rows = geometry.rows
        self.macs = self.rows * geometry.groups * self.channels * depth

        self.steps = round_up(geometry.segment_length, self._depth_multiple) // self.dot.depth
        all_steps = self.steps * segmented.shape[2]
        self.runs = plan_runs(self.tier, self.dot, self._tile_rows(), self.channels, all_steps)
        self.panels = sum(run.panels for run in self.runs)
        self.columns = geometry.groups * self.panels
        self.cycles = geometry.groups * sum(run.cycles for run in self.runs)
        self.cycles *= self.rows / self._tile_rows()

        stored = segmented + excess if excess else segmented
        narrow = self.rows <= _MATRIX_VECTOR_ROWS and weights.known and _fits_int8(stored)
        dtype = INT8 if narrow else self.dot.weight
        self.packed = [weights.pack(self._arrange(stored, run), dtype) for run in self.runs]
        self.weight_bytes = (
            sum(packed.nbytes for packed in self.packed) * geometry.groups // matrices
        )
        # Weights that were shifted to fit bytes need each row's sum taken off again.
        self.sum_weights = None
        if excess:
            ones = np.full((1, self.tier.lanes, *segmented.shape[2:]), -excess)
            self.sum_weights = constant(self._arrange(ones, Run(1, self.tier.lanes, 1, 0, 0)), INT8)

        lanes = np.minimum(np.arange(round_up(self.channels, self.tier.lanes)), self.channels - 1)
        self.channel_order = (np.arange(geometry.groups)[:, None] * self.channels + lanes).ravel()
        by_channel = elements[: geometry.groups].reshape(-1, depth)
        correction, self.largest_sums = weights.summarize(by_channel, source, self.dot)
        self.bias = weights.pack_bias(self.channel_order, self.dot, correction)
        self.inputs += [tensor for tensor in (*self.packed, self.bias) if tensor.data is None]
        self.residual: Tensor | None = None
        self.residual_bounds = (0.0, 0.0)
        self._plan_blocks(source, target)

    def _tile_rows(self) -> int:
        """How many rows the tiles should divide well."""
        geometry = self.geometry
        return self.rows if geometry.is_dense else geometry.height.outputs * geometry.width.outputs

    def _plan_blocks(self, source: Tensor, target: Target) -> None:
        geometry = self.geometry
        self.patches = (Patches if geometry.is_dense else WindowPatches)(source, geometry, self.dot)
        self.input_row_bytes = geometry.channels * self.dot.activation.itemsize
        self.input_row_bytes *= geometry.height.stride * geometry.width.stride
        row_bytes = self.input_row_bytes + self.channels * self.output.dtype.itemsize
        # Every block fetches all the weights, so blocks are small only if that is cheap.
        near = self.weight_bytes <= target.level2_bytes // 4
        budget = target.level1_bytes * 3 // 4 if near else target.level2_bytes // 2
        multiple = max(run.rows for run in self.runs)
        self.patches.reserve(max(budget // row_bytes, 4 * multiple), multiple)
        self.row_multiple, self.overreads = self.patches.row_multiple, self.patches.overreads
        self.scratch = self.patches.scratch
        if self.sum_weights:
            self.scratch += self.patches.most_rows * self.tier.lanes * INT32.itemsize
        if geometry.depth.size == geometry.depth.outputs == 1:
            self.window = geometry.height.row_window(geometry.images)

    @property
    def _depth_multiple(self) -> int:
        return self.dot.depth * self.dot.step_multiple

    def _arrange(self, segmented: Array, run: Run) -> Array:
        """To [matrix, panel, segment, step, channel, depth]."""
        matrices, _, segments, _ = segmented.shape
        part = segmented[:, run.first_channel : run.first_channel + run.panels * run.width]
        width = round_up(run.width, self.tier.lanes)
        part = pad_axis(pad_axis(part, 1, 0, run.panels * width), 3, 0, self.steps * self.dot.depth)
        part = part.reshape(matrices, run.panels, width, segments, self.steps, self.dot.depth)
        return part.transpose(0, 1, 3, 4, 2, 5)

    def clamp(self, low: float, high: float) -> bool:
        if self.residual:
            self.residual_bounds = narrow_range(self.residual_bounds, (low, high))
        else:
            self.scaling.bounds = narrow_range(self.scaling.bounds, (low, high))
        return True

    def absorb(self, follower: Pointwise) -> bool:
        others = [tensor for tensor in follower.inputs if tensor is not self.output]
        if follower.float_sum is None or self.residual or len(others) != 1:
            return False
        self.residual, self.residual_bounds = others[0], follower.float_sum
        return True

    def reads(self) -> list[Tensor]:
        return super().reads() + ([self.residual] if self.residual else [])

    def cost(self, rows: int, columns: int) -> float:
        # Each rectangle fetches its own share of the weights, and stages its own rows.
        fetching = self.weight_bytes * columns / self.columns + 2 * rows * self.input_row_bytes
        return super().cost(round_up(rows, self.runs[0].rows), columns) + fetching / 16

    @functools.cached_property
    def _rounding(self) -> Rounding:
        return self.scaling.rounding(self.largest_sums)

    @functools.cached_property
    def _planes(self) -> Tensor:
        return self.scaling.pack(self.tier, self._rounding, self.channel_order)

    def blocks(self, rows: range) -> Iterator[tuple[PatchBlock, int]]:
        """Blocks of patches, each with the first weight matrix that applies to it."""
        return ((block, 0) for block in self.patches.blocks(self.inputs[0], rows))

    def placements(self, rows: range) -> Iterator[Block]:
        """Where the rows go in the output, piece by piece."""
        pitch = self.geometry.groups * self.channels
        yield Block(rows.start * pitch, len(rows), pitch, pitch)

    def calls(self, rows: range, columns: range) -> Iterator[Call]:
        for block, matrix in self.blocks(rows):
            yield from block.staging
            addressing = dict(block.addressing)
            for place in self.placements(block.rows):
                for group, panels in by_period(columns, self.panels):
                    skipped = group * self.geometry.channels // self.geometry.groups
                    left = addressing | {
                        "source": block.source.advance(skipped),
                        "rows": place.rows,
                    }
                    yield from self._multiply(left, place, matrix + group, group, panels)
                if self.patches.windowed:
                    addressing["row_offsets"] = addressing["row_offsets"].advance(place.rows)  # type: ignore[union-attr]
                else:
                    block = block._replace(
                        source=block.source.advance(place.rows * self.geometry.channels)
                    )

    def _multiply(
        self, left: dict[str, Argument], place: Block, matrix: int, group: int, panels: range
    ) -> Iterator[Call]:
        """Some panels of one group, for the rows that `left` addresses."""
        turns = self.steps // self.dot.unroll
        common = self.scaling.arguments(self._rounding) | {"target_pitch": place.pitch}
        if self.sum_weights:
            common["row_terms"] = sums = SCRATCH.at(self.patches.scratch, INT32)
            yield self._kernel(8 if place.rows >= 8 else 1, self.tier.lanes, Rounding.RAW)(
                **left,
                weights=self.sum_weights.at(),
                target=sums,
                target_pitch=self.tier.lanes,
                panels=1,
                panel_size=0,
                turns=turns,
            )
        planes = len(plane_names(self.tier, self._rounding))
        written, first_panel = [], 0
        for run, packed in zip(self.runs, self.packed):
            start, stop = (
                max(panels.start - first_panel, 0),
                min(panels.stop - first_panel, run.panels),
            )
            first_panel += run.panels
            if start >= stop:
                continue
            channel = run.first_channel + start * run.width
            lane = group * round_up(self.channels, self.tier.lanes) + channel
            offset = place.offset + group * self.channels + channel
            panel_size = packed.size // (packed.shape[0] * run.panels)
            if self.residual:
                low, high = self.residual_bounds
                common |= {"residual": self.residual.at(offset), "sum_low": low, "sum_high": high}
            yield self._kernel(min(run.rows, place.rows), run.width, self._rounding)(
                **left,
                **common,
                weights=packed.at((matrix * run.panels + start) * panel_size),
                bias=self.bias.at(lane),
                planes=self._planes.at(lane * planes),
                target=self.output.at(offset, FLOAT32 if self.dot.weight == FLOAT32 else UINT8),
                panels=stop - start,
                panel_size=panel_size,
                turns=turns,
            )
            written.append((offset, (stop - start) * run.width))
        yield from self.finish(
            place._replace(offset=written[0][0], width=sum(w for _, w in written))
        )

    def _kernel(self, rows: int, width: int, rounding: Rounding) -> Kernel:
        return kernel(
            "gemm.gemm",
            dot=self.dot,
            rows=rows,
            width=width,
            rounding=rounding,
            loops=self.steps >= self.dot.unroll,
            tail=self.steps % self.dot.unroll,
        )


def _fits_int8(values: Array) -> bool:
    return values.dtype != FLOAT32 and values.min() >= -128 and values.max() <= 127


def _choose_dot(tier: Tier, weights: Weights, segmented: Array) -> tuple[Dot, int]:
    """The fastest exact Dot, and what must be added to the weights to fit its type."""
    if weights.tensor.dtype == FLOAT32:
        return tier.floats, 0
    if tier.bytes is None or not weights.known:
        return tier.shorts, 0
    lowest, highest = int(segmented.min()), int(segmented.max())
    excess = min(max(0, -127 - lowest), 127 - highest) if lowest < -128 or highest > 127 else 0
    if abs(excess) > 127:
        return tier.shorts, 0
    if tier.bytes.step_multiple > 1 and lowest + excess == -128:
        # This Dot adds products two apart in 16 bits, which two of -128 * -128 would overflow.
        extreme = segmented == lowest
        if np.any(extreme[..., :-2] & extreme[..., 2:]):
            return tier.shorts, 0
    return tier.bytes, excess
