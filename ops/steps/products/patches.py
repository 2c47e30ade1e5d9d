"""The left matrix of a product: one row for each output pixel, found a block at a time.

This is im2col, by address where it can be. A row is a list of segments, each a run of neighbouring
input elements, so a block needs no more than one padded copy of the input rows under it. That copy,
the staging, also converts to the multiplier's type. Without padding or conversion there is none.
Only very short segments, as on a 3-channel image, are copied together into whole rows.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...core.model import FLOAT32, INT32, SCRATCH, SLACK, Ref, Tensor, constant, require
from ...core.step import Argument, Call, by_period, ceil_div, chunks, kernel, round_up
from ...core.tiers import Dot, Tier
from ..weights import staged_offset
from ..window import Axis

STAGING_LANES = 32  # bytes of input that the staging kernel moves at a time


class PatchBlock(NamedTuple):
    rows: range
    staging: list[Call]
    source: Ref
    pitch: int = 0  # from row to row, unless there are tables of offsets
    tables: tuple[Ref, Tensor] | None = None  # of the rows, and of the segments

    def arguments(self, row: int, channel: int) -> dict[str, Argument]:
        """How a kernel finds the rows from `row` on, each from `channel` on."""
        source = self.source.advance(row * self.pitch + channel)
        if self.tables is None:
            return {"source": source, "source_pitch": self.pitch}
        rows, segments = self.tables
        return {
            "source": source,
            "row_offsets": rows.advance(row),
            "segment_offsets": segments.at(),
            "segments": segments.size,
        }


class Geometry(NamedTuple):
    images: int
    depth: Axis
    height: Axis
    width: Axis
    channels: int
    groups: int = 1

    @classmethod
    def matrix(cls, rows: int, columns: int) -> Geometry:
        return cls(1, Axis(), Axis(), Axis(rows, rows), columns)

    @property
    def axes(self) -> tuple[Axis, Axis, Axis]:
        return self.depth, self.height, self.width

    @property
    def rows(self) -> int:
        return self.images * math.prod(axis.outputs for axis in self.axes)

    @property
    def is_dense(self) -> bool:
        return all(axis.is_pointwise for axis in self.axes)

    @property
    def taps_in_segment(self) -> int:
        return self.width.taps if self.width.dilation == self.groups == 1 else 1

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)


class Patches:
    """Rows that lie one after another: a 1x1 convolution, or a plain matrix."""

    @staticmethod
    def segment_length(geometry: Geometry) -> int:
        return geometry.taps_in_segment * geometry.channels // geometry.groups

    def __init__(self, source: Tensor, geometry: Geometry, dot: Dot) -> None:
        self.geometry = geometry
        self.dtype = dot.activation
        self.source_type = source.dtype
        self.offset = staged_offset(source, dot)
        self.fill = source.zero_point - self.offset
        self.staged = source.dtype != dot.activation
        self.run_length = geometry.channels  # the least that staging copies in one go
        pixels = geometry.height.stride * geometry.width.stride
        self.row_bytes = pixels * geometry.channels * self.dtype.itemsize  # new input for each row
        self.row_multiple = self.block_multiple = 1  # where threads cut the rows, and blocks do
        self.block_rows = self.scratch = 0

    @property
    def overreads(self) -> bool:
        if self.staged:
            return self.run_length * self.source_type.itemsize < STAGING_LANES
        return self.dtype != FLOAT32

    def reserve(self, block_rows: int, multiple: int) -> None:
        """Prepare for blocks of about `block_rows`, cut at multiples."""
        self.block_rows = block_rows
        self.row_multiple = self.block_multiple = multiple
        self.scratch = self._bytes(self.most_rows * self.geometry.channels)

    @property
    def most_rows(self) -> int:
        return min(self.block_rows + 2 * self.block_multiple, self.geometry.rows)

    def blocks(self, source: Tensor, rows: range, shift: int = 0) -> Iterator[PatchBlock]:
        """`shift` is how many rows further on the input holds them."""
        pitch = self.geometry.channels
        for block in chunks(rows, self.block_rows, self.block_multiple):
            start = source.at((block.start + shift) * pitch, self.source_type)
            staging = []
            if self.staged:
                target = SCRATCH.at(0, self.dtype)
                staging.append(self._stage(start, target, rows=1, length=len(block) * pitch))
                start = target
            yield PatchBlock(block, staging, start, pitch)

    def _bytes(self, elements: int) -> int:
        return round_up(elements * self.dtype.itemsize + SLACK, 64) if self.staged else 0

    def _stage(self, source: Ref, target: Ref, **sizes: int) -> Call:
        layout = dict.fromkeys(("source_pitch", "before", "between", "after"), 0) | sizes
        return kernel("staging.stage")(
            source=source, target=target, offset=self.offset, fill=self.fill, **layout
        )


class WindowPatches(Patches):
    """Rows under a sliding window. Tables give the start of each row and of each segment."""

    def __init__(self, source: Tensor, geometry: Geometry, dot: Dot) -> None:
        super().__init__(source, geometry, dot)
        self.staged |= any(any(axis.margins) for axis in geometry.axes)
        width = geometry.width
        self.run_length = len(width.overlap(0, width.outputs)[1]) * geometry.channels
        self.pitch = geometry.channels * (width.span(width.outputs) if self.staged else width.size)

    def reserve(self, block_rows: int, multiple: int) -> None:
        _, depth, height, width, channels, _ = self.geometry
        # A few image rows at least, as neighbouring blocks stage their shared rows twice.
        image_rows = max(block_rows // width.outputs, 2 * (height.extent - height.stride), 1)
        self.block_rows = image_rows * width.outputs
        whole_rows = width.outputs == multiple or (height.outputs >= 8 and width.outputs > multiple)
        self.row_multiple = width.outputs if whole_rows else multiple
        both = math.lcm(self.row_multiple, multiple)  # whole tiles too, if blocks can be that long
        self.block_multiple = both if both <= 2 * self.block_rows else self.row_multiple
        most = min(ceil_div(self.most_rows, width.outputs) + 1, height.outputs)
        self.plane = self.pitch * (height.span(most) if self.staged else height.size)
        self.scratch = self._bytes(depth.taps * self.plane)
        plane_step = self.plane * (1 if self.staged else depth.dilation)
        require(depth.taps * plane_step < 1 << 30, "its padded input is too large")

        def offsets(*axes: tuple[int, int]) -> Tensor:
            grid = np.ix_(*(np.arange(count) * step for count, step in axes))
            return constant(np.ravel(sum(grid)), INT32)

        self.row_offsets = offsets(
            (most, height.stride * self.pitch), (width.outputs, width.stride * channels)
        )
        self.segment_offsets = offsets(
            (depth.taps, plane_step),
            (height.taps, height.dilation * self.pitch),
            (width.taps // self.geometry.taps_in_segment, width.dilation * channels),
        )

    def blocks(self, source: Tensor, rows: range, shift: int = 0) -> Iterator[PatchBlock]:
        _, depth, height, width, channels, _ = self.geometry
        pixels = height.outputs * width.outputs
        left, columns = width.overlap(0, width.outputs)

        def corner(image: int, z: int, y: int) -> Ref:
            row = (image * depth.size + z) * height.size + y
            return source.at((row * width.size + columns.start) * channels, self.source_type)

        for plane, part in by_period(rows, pixels):
            image, output_z = divmod(plane, depth.outputs)
            first_z = output_z * depth.stride - depth.before
            for block in chunks(part, self.block_rows, self.block_multiple):
                first, skipped = divmod(block.start, width.outputs)
                count = ceil_div(block.stop, width.outputs) - first
                top, inside = height.overlap(first, count)
                start, staging = corner(image, first_z, inside.start), []
                if self.staged:
                    start = SCRATCH.at(0, self.dtype)
                    for tap in range(depth.taps):
                        z = first_z + tap * depth.dilation
                        copied = len(inside) if 0 <= z < depth.size and columns else 0
                        before = top * self.pitch + left * channels if copied else 0
                        end = before + (copied - 1) * self.pitch + self.run_length if copied else 0
                        call = self._stage(
                            corner(image, z, inside.start),
                            start.advance(tap * self.plane),
                            rows=copied,
                            length=self.run_length,
                            source_pitch=width.size * channels,
                            before=before,
                            between=self.pitch - self.run_length,
                            after=height.span(count) * self.pitch - end,
                        )
                        staging.append(call)
                own = range(plane * pixels + block.start, plane * pixels + block.stop)
                tables = self.row_offsets.at(skipped), self.segment_offsets
                yield PatchBlock(own, staging, start, tables=tables)


class CopiedPatches(WindowPatches):
    """Short segments, copied together. Apart, each would be padded to the multiplier's depth."""

    @staticmethod
    def segment_length(geometry: Geometry) -> int:
        return geometry.taps * geometry.channels

    def __init__(self, source: Tensor, geometry: Geometry, dot: Dot) -> None:
        super().__init__(source, geometry, dot)
        self.row_length = round_up(self.segment_length(geometry), 4)
        self.row_bytes += self.row_length * self.dtype.itemsize

    @property
    def overreads(self) -> bool:
        return not self.staged or super().overreads

    def reserve(self, block_rows: int, multiple: int) -> None:
        super().reserve(block_rows, multiple)
        self.copies = SCRATCH.at(self.scratch, self.dtype)
        self.scratch += round_up(self.most_rows * self.row_length * self.dtype.itemsize + SLACK, 64)

    def blocks(self, source: Tensor, rows: range, shift: int = 0) -> Iterator[PatchBlock]:
        length = WindowPatches.segment_length(self.geometry)
        copy = kernel("staging.copy_patches", segments=self.segment_offsets.size, length=length)
        for block in super().blocks(source, rows):
            call = copy(
                **block.arguments(0, 0),
                target=self.copies,
                target_pitch=self.row_length,
                rows=len(block.rows),
            )
            yield PatchBlock(block.rows, [*block.staging, call], self.copies, self.row_length)


def patches_type(geometry: Geometry, source: Tensor, outputs: int, tier: Tier) -> type[Patches]:
    """`outputs` is how many channels each row will be multiplied into."""
    if geometry.is_dense:
        return Patches
    length, segments = Patches.segment_length(geometry), geometry.taps // geometry.taps_in_segment
    dot = tier.floats if source.dtype == FLOAT32 else tier.bytes or tier.shorts
    short = length * dot.activation.itemsize <= 32 and 1 < segments <= 16
    wasteful = length % (dot.depth * dot.unroll) or length <= 4 * dot.depth
    if short and wasteful and geometry.groups == 1 and outputs > tier.lanes:
        return CopiedPatches
    return WindowPatches
