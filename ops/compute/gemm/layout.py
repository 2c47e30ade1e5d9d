"""The records that describe a GEMM's right operand, once it is divided into panels.

A panel holds the whole depth of a few vectors of output channels, in the order in which a tile
reads it. A run is a series of panels of one width. `gemm/__init__.py` shows the layout.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...core.algebra import Size, larger, smaller
from ...core.buffers import Array
from ...core.elements import DType
from ...core.sizes import Span, ceil_div, fixed_or, memoized, product, round_up, varies
from ...core.tensor import Ref, Tensor
from ...numerics.nibbles import NIBBLES
from ...target.dots import Dot
from ...target.tiers import Target
from ..copy.layout import Layout
from ..copy.progression import offset_of
from ..emitter import Emitter
from ..weighted.step import ChannelLayout
from .call import OutlierArgs
from .tiling import TYPICAL_K_GROUPS, PanelRun, plan_runs, variable_width


class PanelLayout(NamedTuple):
    """The sizes and types of a packed matrix."""

    dot: Dot
    dtype: DType  # The weights are stored in this type, which may be smaller than the Dot's.
    runs: tuple[PanelRun, ...]
    channels: Size
    segments: int
    k_groups: Size  # Each segment has this many.
    panel_count: Size  # Each matrix has this many panels, in all its runs.
    matrix_bytes: Size
    # This was added to every weight, after subtracting the zero point, to make it fit an int8.
    weight_offset: int

    @property
    def is_compressed(self) -> bool:
        return self.dtype != self.dot.weight

    @property
    def has_row_terms(self) -> bool:
        """Whether the packed weights add a multiple of each row's activations to its sums."""
        return bool(self.weight_offset) or self.dot.packing.complements

    def channel_at(self, panel: Size) -> Size:
        """Return the first output channel of a panel, or the end of the last panel."""
        first, *last = self.runs
        # Count every panel at the first run's width, and then correct for those of a second run.
        shortfall = (larger(panel - first.panels, 0) * (run.width - first.width) for run in last)
        channel = panel * first.width + sum(shortfall)
        return smaller(channel, self.channels) if varies(self.channels) else channel


@memoized
def lay_out(
    target: Target,
    dot: Dot,
    dtype: DType,
    rows: int,
    shape: tuple[Size, int, Size],
    weight_offset: int,
) -> PanelLayout:
    """Return the layout that suits `rows`. `shape` is (channels, segments, segment length)."""
    channels, segments, length = shape
    tier = target.tier
    k_groups_per_byte = 2 if dtype == NIBBLES else 1
    k_groups = round_up(
        ceil_div(length, dot.kr), max(dot.packing.k_group_multiple, k_groups_per_byte)
    )
    runs: tuple[PanelRun, ...] = (
        PanelRun(variable_width(tier), ceil_div(channels, variable_width(tier))),
    )
    if isinstance(channels, int):
        runs = plan_runs(
            target, dot, rows, channels, fixed_or(k_groups, TYPICAL_K_GROUPS) * segments
        )
    stored_channels = channels if dot.loop.along_depth else round_up(channels, tier.lanes)
    nbytes = stored_channels * segments * k_groups * dot.kr * dtype.itemsize // k_groups_per_byte
    panel_count = sum(run.panels for run in runs)
    return PanelLayout(
        dot, dtype, runs, channels, segments, k_groups, panel_count, nbytes, weight_offset
    )


class Panels(NamedTuple):
    """Packed weights. Each run has a tensor of [matrix, panel, segment, k-group, channel, kr]."""

    layout: PanelLayout
    channel_layout: ChannelLayout
    packed: list[Tensor]
    # If the layout `has_row_terms`, multiplying a row by this panel gives the row's term. The panel
    # is filled with the weights' offset.
    row_sum_panel: Tensor | None = None
    outliers: tuple[Tensor, Tensor] | None = None  # These come from `pack_outliers`.
    # If the weights are read where they lie, this views the one tensor as [..., channel, depth].
    unpacked: Layout | None = None

    @property
    def depth_stride(self) -> Size | None:
        """The stride along the depth, if a tile's vectors lie across unpacked channels."""
        if not self.unpacked or self.layout.dot.loop.along_depth:
            return None
        return self.unpacked.swapped().row_stride

    def outlier_args(self, run: int, panel: Size) -> OutlierArgs | None:
        if not self.outliers:
            return None
        records, starts = self.outliers
        panel += sum(earlier.panels for earlier in self.layout.runs[:run])
        return OutlierArgs(records=records.at(), starts=starts.at(panel))

    def select(
        self, emitter: Emitter, matrix: Size, panels: Span
    ) -> Iterator[tuple[int, Span, Ref, Size]]:
        """Divide a span of panels among the runs.

        Yield each run's index, the span within that run, the address of its weights, and the size
        of one panel.
        """
        runs = self.layout.runs
        for number, run in enumerate(runs):
            part = panels
            if len(runs) > 1:
                start, stop = larger(panels.start, 0), smaller(panels.stop, run.panels)
                part = Span(start, stop - start)
                panels = panels.shifted(-run.panels)  # Count them from the next run's start.
            for _ in emitter.when(part.length > 0):
                yield number, part, *self._locate(number, matrix, part.start)

    def _locate(self, run_number: int, matrix: Size, panel: Size) -> tuple[Ref, Size]:
        """Return a panel's address, and the elements from there to the next panel."""
        run = self.layout.runs[run_number]
        if view := self.unpacked:
            corner = view.offset + offset_of(matrix, view.batch_loops)
            channel = run.first_channel + panel * run.width
            address = view.tensor.at(corner + channel * view.row_stride, self.layout.dtype)
            return address, run.width * view.row_stride
        packed = self.packed[run_number]
        size = product(packed.shape[2:])
        return packed.at((matrix * run.panels + panel) * size), size


@functools.lru_cache(maxsize=256)
def lane_channels(groups: int, channels: int, lanes: int) -> Array:
    """Return each lane's output channel. A group repeats its last channel to fill a vector."""
    in_group = np.minimum(np.arange(round_up(channels, lanes)), channels - 1)
    return (np.arange(groups)[:, None] * channels + in_group).ravel()
