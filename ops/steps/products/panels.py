"""The right matrix of a product: weights, packed into panels of output channels."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...core.model import FLOAT32, INT8, Array, Ref, constant
from ...core.step import ceil_div, round_up
from ...core.tiers import Dot, Target, Tier
from ..weights import Weights, pad_axis
from .tiling import Run, plan_runs

# With this few rows the time goes into fetching weights, so they stay bytes until they are used.
_MATRIX_VECTOR_ROWS = 4


class Panels:
    """`segmented` holds the elements of `weights` as [matrix, channel, segment, position]."""

    def __init__(self, target: Target, weights: Weights, segmented: Array, rows: int) -> None:
        tier = target.tier
        self.lanes = tier.lanes
        self.dot, excess = _choose_dot(tier, weights, segmented)
        _, channels, segments, length = segmented.shape
        self.plies = round_up(ceil_div(length, self.dot.depth), self.dot.ply_multiple)
        self.runs = plan_runs(target, self.dot, rows, channels, self.plies * segments)
        self.turns = self.plies // self.dot.unroll * segments  # of the inner loop, for one tile
        self.count = sum(run.panels for run in self.runs)

        stored = segmented + excess if excess else segmented
        narrow = rows <= _MATRIX_VECTOR_ROWS and weights.known and _fits_int8(stored)
        dtype = INT8 if narrow else self.dot.weight
        self.packed = [weights.pack(self._arrange(stored, run), dtype) for run in self.runs]
        self.matrix_bytes = sum(packed.nbytes for packed in self.packed) // len(segmented)
        # Weights that were shifted to fit bytes need that multiple of each row's sum taken off.
        self.row_sum_panel = None
        if excess:
            panel = np.full((1, tier.lanes, segments, length), -excess)
            self.row_sum_panel = constant(self._arrange(panel, Run(1, tier.lanes, 1, 0, 0)), INT8)

    def _arrange(self, segmented: Array, run: Run) -> Array:
        """To [matrix, panel, segment, ply, channel, depth]."""
        matrices, _, segments, _ = segmented.shape
        part = segmented[:, run.first_channel : run.first_channel + run.panels * run.width]
        width = round_up(run.width, self.lanes)
        part = pad_axis(pad_axis(part, 1, 0, run.panels * width), 3, 0, self.plies * self.dot.depth)
        part = part.reshape(matrices, run.panels, width, segments, self.plies, self.dot.depth)
        return part.transpose(0, 1, 3, 4, 2, 5)

    def select(self, matrix: int, panels: range) -> Iterator[tuple[Run, Ref, int]]:
        """Some panels, run by run: the part of the run, its weights, and the size of a panel."""
        first = 0
        for run, packed in zip(self.runs, self.packed):
            start, stop = max(panels.start - first, 0), min(panels.stop - first, run.panels)
            first += run.panels
            if start < stop:
                size = packed.size // (packed.shape[0] * run.panels)
                channel = run.first_channel + start * run.width
                part = Run(run.rows, run.width, stop - start, channel, 0)
                yield part, packed.at((matrix * run.panels + start) * size), size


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
    if tier.bytes.ply_multiple > 1 and lowest + excess == -128:
        # This Dot adds products two apart in 16 bits, which two of -128 * -128 would overflow.
        extreme = segmented == lowest
        if np.any(extreme[..., :-2] & extreme[..., 2:]):
            return tier.shorts, 0
    return tier.bytes, excess
