"""The packed matrix product behind every convolution and fully connected layer."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from ...core.model import FLOAT32, INT32, SCRATCH, Array, Tensor
from ...core.step import (
    Argument,
    Block,
    Call,
    Kernel,
    Pointwise,
    by_period,
    ceil_div,
    kernel,
    round_up,
)
from ...core.tiers import Target
from ...numerics.quantization import narrow_range
from ...numerics.scaling import Rounding, Scaling
from ..weighted import WeightedStep
from ..weights import Weights
from .panels import Panels
from .patches import Geometry, PatchBlock, patches_type
from .tiling import Run

_ROW_SUM_TILE_ROWS = 8
_FINITE = float(np.finfo(FLOAT32).min), float(np.finfo(FLOAT32).max)
# With more rows a panel's first fetch is negligible. With fewer there is no work to hide it behind.
_PREFETCHING_ROWS = range(8, 257)


class Gemm(WeightedStep):
    """Its rows are output pixels, and its columns are panels of output channels.

    `elements` are those of `weights`, as [matrices, output channels, taps and input channels].
    The matrices are the groups of a convolution, unless a subclass says otherwise.
    """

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
        super().__init__(source, output, scaling, target.tier)
        self.geometry, self.rows, groups = geometry, geometry.rows, geometry.groups
        matrices, self.channels, depth = elements.shape
        make_patches = patches_type(geometry, source, self.channels, self.tier)
        segment = make_patches.segment_length(geometry)
        segmented = elements.reshape(matrices, self.channels, -1, segment)
        self.panels = Panels(target, weights, segmented, self._tile_rows())
        self.patches = make_patches(source, geometry, self.panels.dot)

        self.kind = "gemm" if geometry.is_dense else "im2col gemm"
        self.columns = groups * self.panels.count
        self.macs = self.rows * groups * self.channels * depth
        repeats = groups * self.rows / self._tile_rows()
        self.cycles = repeats * sum(run.cycles for run in self.panels.runs)
        if geometry.depth.size == geometry.depth.outputs == 1:
            self.window = geometry.height.row_window(geometry.images)
        self.residual: Tensor | None = None
        self.residual_bounds = (0.0, 0.0)

        lanes = np.minimum(np.arange(round_up(self.channels, self.tier.lanes)), self.channels - 1)
        order = (np.arange(groups)[:, None] * self.channels + lanes).ravel()
        by_channel = elements[:groups].reshape(-1, depth)
        self.pack_channels(weights, self.panels.packed, by_channel, order, self.panels.dot)
        self._plan_blocks(target)

    def _tile_rows(self) -> int:
        """How many rows the tiles should divide well."""
        geometry = self.geometry
        return self.rows if geometry.is_dense else geometry.height.outputs * geometry.width.outputs

    def _plan_blocks(self, target: Target) -> None:
        # Floats leave in whole cache lines that no later panel touches, so they count for half.
        row_bytes = self.patches.row_bytes + self.channels * min(self.output.dtype.itemsize, 2)
        # Every block fetches all the weights, so blocks are small only if that is cheap.
        weight_bytes = self.panels.matrix_bytes * self.geometry.groups
        near = weight_bytes <= target.level2_bytes // 4
        budget = target.level1_bytes if near else target.level2_bytes // 2
        # Blocks hold whole tiles, of both shapes if that leaves them small enough to share out.
        heights = [run.rows for run in self.panels.runs]
        multiple = math.lcm(*heights) if math.lcm(*heights) <= 12 else heights[0]
        self.patches.reserve(max(budget // row_bytes, 4 * max(heights)), multiple)
        # The rows that a panel serves before it is fetched from beyond the level 2 cache again.
        served = self.rows if weight_bytes <= budget or near else self.patches.most_rows
        self.prefetches = served in _PREFETCHING_ROWS and weight_bytes > target.level1_bytes
        self.row_multiple, self.overreads = self.patches.row_multiple, self.patches.overreads
        self.scratch = self.patches.scratch
        if self.panels.row_sum_panel:
            self.scratch += self.patches.most_rows * self.tier.lanes * INT32.itemsize

    def clamp(self, low: float, high: float) -> bool:
        if not self.residual:
            return super().clamp(low, high)
        self.residual_bounds = narrow_range(self.residual_bounds, (low, high))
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
        fetched = self.panels.matrix_bytes * columns / self.panels.count
        fetched += 2 * rows * self.patches.row_bytes
        return super().cost(round_up(rows, self.panels.runs[0].rows), columns) + fetched / 16

    def blocks(self, rows: range) -> Iterator[tuple[PatchBlock, int]]:
        """Blocks of patches, each with the first weight matrix that applies to it."""
        return ((block, 0) for block in self.patches.blocks(self.inputs[0], rows))

    def placements(self, rows: range) -> Iterator[Block]:
        """Where the rows go in the output, piece by piece."""
        pitch = self.geometry.groups * self.channels
        yield Block(rows.start * pitch, len(rows), pitch, pitch)

    def calls(self, rows: range, columns: range) -> Iterator[Call]:
        group_channels = self.geometry.channels // self.geometry.groups
        for block, matrix in self.blocks(rows):
            yield from block.staging
            done = 0
            for place in self.placements(block.rows):
                for group, panels in by_period(columns, self.panels.count):
                    left = block.arguments(done, group * group_channels) | {"rows": place.rows}
                    yield from self._multiply(left, place, matrix + group, group, panels)
                done += place.rows

    def _multiply(
        self, left: dict[str, Argument], place: Block, matrix: int, group: int, panels: range
    ) -> Iterator[Call]:
        """Some panels of one group, for the rows that `left` addresses."""
        lanes = self.tier.lanes
        left["turns"] = self.panels.plies // self.panels.dot.unroll
        if self.panels.row_sum_panel:
            sums = SCRATCH.at(self.patches.scratch, INT32)
            rows = _ROW_SUM_TILE_ROWS if place.rows >= _ROW_SUM_TILE_ROWS else 1
            yield self._kernel(rows, lanes, Rounding.RAW)(
                **left,
                weights=self.panels.row_sum_panel.at(),
                target=sums,
                target_pitch=lanes,
                panels=1,
                panel_size=0,
            )
            left["row_terms"] = sums

        offsets, width = [], 0
        for run, weights, panel_size in self.panels.select(matrix, panels):
            lane = group * round_up(self.channels, lanes) + run.first_channel
            offsets.append(place.offset + group * self.channels + run.first_channel)
            width += run.panels * run.width
            output = self.output_arguments(lane, offsets[-1])
            if self.prefetches:
                output |= self._prefetching(run, place.rows, panel_size * weights.dtype.itemsize)
            if self.residual:
                output["residual"] = self.residual.at(offsets[-1])
                output["sum_low"], output["sum_high"] = map(float, self.residual_bounds)
                if self.scaling.bounds == _FINITE:  # the sum's own clamp sees to that
                    del output["low"], output["high"]
            yield self._kernel(min(run.rows, place.rows), run.width, self.rounding)(
                **left,
                **output,
                weights=weights,
                target_pitch=place.pitch,
                panels=run.panels,
                panel_size=panel_size,
            )
        yield from self.finish(Block(offsets[0], place.rows, width, place.pitch))

    def _prefetching(self, run: Run, rows: int, panel_bytes: int) -> dict[str, Argument]:
        """Spread the next panel's bytes over the rows of this one, and the turns of each tile."""
        share, turns = ceil_div(panel_bytes, rows), max(self.panels.turns, 1)
        return {"prefetch_share": share, "prefetch_step": ceil_div(share * run.rows, turns)}

    def _kernel(self, rows: int, width: int, rounding: Rounding) -> Kernel:
        dot, plies = self.panels.dot, self.panels.plies
        return kernel(
            "gemm.gemm",
            dot=dot,
            rows=rows,
            width=width,
            rounding=rounding,
            loops=plies >= dot.unroll,
            tail=plies % dot.unroll,
        )
