"""The left matrix of a product: one row for each output pixel, found a block at a time.

This is im2col, by address where it can be. A row is a list of segments, each a run of neighbouring
input elements, so a block needs no more than one padded copy of the input rows under it. That copy,
the staging, also converts to the multiplier's type. Without padding or conversion there is none.
Only very short segments, as on a 3-channel image, are copied together into whole rows.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...core.algebra import Size, larger, smaller
from ...core.buffers import ALIGNMENT, SLACK
from ...core.elements import DType
from ...core.errors import require
from ...core.sizes import Span, ceil_div, fixed_or, is_one, memoized, provably, round_up
from ...core.tensor import SCRATCH, Ref, Tensor
from ...target.dots import SDOT, Dot
from ...target.tiers import Tier
from ..copy.call import STAGING_LANES, StageCall
from ..copy.progression import offset_table
from ..emitter import Emitter
from ..step import Step
from ..weighted.weights import staged_offset
from ..window import Axis
from .call import CopyPatchesCall, LeftArgs


class PatchBlock(NamedTuple):
    rows: Span
    source: Ref
    row_stride: Size = 0  # from row to row, unless there are tables of offsets
    tables: tuple[Ref, Tensor] | None = None  # of the rows, and of the segments
    first_range: Size = 0  # of an input that was quantized as the model ran
    corner: Size = 0  # where its matrix starts in the output, if there are several
    first_pixel: Size = 0  # within its image, if there are tables
    step: Size | None = None  # that divides the rows' offsets, if the Dot needs one

    def left_args(self, row: Size, channel: Size) -> LeftArgs:
        """Return how a kernel finds the rows from `row` on, each from `channel` on."""
        source = self.source.advance(row * self.row_stride + channel)
        if self.tables is None:
            return LeftArgs(source=source, source_stride=self.row_stride)
        rows, segments = self.tables
        return LeftArgs(
            source=source,
            source_stride=self.step,
            row_offsets=rows.advance(row),
            segment_offsets=segments.at(),
            segments=segments.size,
        )


class _Staging(NamedTuple):
    """The rows that one `StageCall` copies, and the elements of padding around them."""

    rows: Size = 0
    length: Size = 0
    source_stride: Size = 0
    before: Size = 0
    between: Size = 0
    after: Size = 0


class Geometry(NamedTuple):
    images: Size
    depth: Axis
    height: Axis
    width: Axis
    channels: Size
    groups: int = 1

    @classmethod
    def matrix(cls, rows: Size, columns: Size) -> Geometry:
        return cls(1, Axis(), Axis(), Axis(rows, rows), columns)

    @property
    def axes(self) -> tuple[Axis, Axis, Axis]:
        return self.depth, self.height, self.width

    @property
    def rows(self) -> Size:
        return self.images * self.depth.outputs * self.height.outputs * self.width.outputs

    @property
    @memoized
    def is_dense(self) -> bool:
        return self.width.is_pointwise and self.height.is_pointwise and self.depth.is_pointwise

    @property
    def taps_in_segment(self) -> int:
        return int(self.width.taps) if self.width.dilation == self.groups == 1 else 1

    @property
    def taps(self) -> int:
        return int(self.depth.taps * self.height.taps * self.width.taps)


class Patches:
    """Rows that lie one after another: a 1x1 convolution, or a plain matrix."""

    tables: Sequence[Tensor] = ()
    table_steps: Sequence[Step] = ()  # they fill the tables whose sizes are variable

    @staticmethod
    def segment_length(geometry: Geometry) -> Size:
        return geometry.taps_in_segment * geometry.channels // geometry.groups

    def __init__(self, source_type: DType, geometry: Geometry, dot: Dot) -> None:
        self.geometry = geometry
        self.dot, self.dtype = dot, dot.activation
        self.source_type = source_type
        self.staged = source_type != dot.activation
        self.run_length = geometry.channels  # the least that staging copies in one go
        pixels = geometry.height.stride * geometry.width.stride
        self.row_bytes = pixels * geometry.channels * self.dtype.itemsize  # new input for each row

    @property
    def takes_pixel_stride(self) -> bool:
        """Whether the input's pixels may lie apart."""
        return True

    @property
    def overreads(self) -> bool:
        return self.overreads_runs(self.run_length)

    def overreads_runs(self, length: Size) -> bool:
        if self.staged:
            return not provably(length * self.source_type.itemsize >= STAGING_LANES)
        return not self.dot.is_float

    def reserve(self, block_rows: Size, multiple: Size) -> None:
        """Prepare for blocks of about `block_rows`, cut at multiples."""
        self.block_rows, self.block_multiple = block_rows, multiple
        self.row_multiple = fixed_or(multiple, 1)  # where threads cut the rows
        self.scratch = self._bytes(self.max_rows * self.geometry.channels) if self.staged else 0

    def wait_for_tables(self, steps: list[Step]) -> list[Tensor]:
        """Adds the steps that must come first, and returns what they write."""
        steps += self.table_steps
        return [step.output for step in self.table_steps]

    @property
    def max_rows(self) -> Size:
        return smaller(self.block_rows + 2 * self.block_multiple, self.geometry.rows)

    def blocks(
        self,
        emitter: Emitter,
        source: Tensor,
        rows: Span,
        zero_point: Size = 0,
        row_stride: int = 0,
    ) -> Iterator[PatchBlock]:
        """Padding takes the `zero_point`. A `row_stride` is that of pixels which lie apart."""
        return self.strided_blocks(emitter, source, rows, 0, row_stride or self.geometry.channels)

    def strided_blocks(
        self, emitter: Emitter, source: Tensor, rows: Span, origin: Size, row_stride: Size
    ) -> Iterator[PatchBlock]:
        """Row 0 would be at the element `origin`."""
        depth = self.geometry.channels
        for block in emitter.chunks(rows, self.block_rows, self.block_multiple):
            start = source.at(origin + block.start * row_stride, self.source_type)
            if not self.staged:
                yield PatchBlock(block, start, row_stride)
                continue
            target, runs = (
                SCRATCH.at(0, self.dtype),
                1 if provably(row_stride == depth) else block.length,
            )
            length = block.length * depth if is_one(runs) else depth
            self._stage(emitter, start, target, 0, _Staging(runs, length, row_stride))
            yield PatchBlock(block, target, depth)

    def _bytes(self, elements: Size) -> Size:
        return round_up(elements * self.dtype.itemsize + SLACK, ALIGNMENT)

    def _stage(
        self, emitter: Emitter, source: Ref, target: Ref, zero_point: Size, staging: _Staging
    ) -> None:
        offset = staged_offset(source.tensor, self.dot)
        call = StageCall(
            source=source,
            target=target,
            offset=offset,
            fill=zero_point - offset,
            rows=staging.rows,
            length=staging.length,
            source_stride=staging.source_stride,
            before=staging.before,
            between=staging.between,
            after=staging.after,
        )
        emitter.call(call)


class WindowPatches(Patches):
    """Rows under a sliding window. Tables give the start of each row and of each segment."""

    def __init__(self, source_type: DType, geometry: Geometry, dot: Dot) -> None:
        super().__init__(source_type, geometry, dot)
        self.staged |= not all(axis.is_unpadded() for axis in geometry.axes)
        width = geometry.width
        self.run_length = width.overlap(0, width.outputs)[1].length * geometry.channels
        columns, self.step = width.span(width.outputs), None
        if dot.packing.in_matrices:  # its loads go on into the next image row, and past the last
            self.staged, self.step = True, width.stride * geometry.channels
            columns = round_up(columns, width.stride)
        self.row_stride = geometry.channels * (columns if self.staged else width.size)

    @property
    def takes_pixel_stride(self) -> bool:
        return self.staged

    def reserve(self, block_rows: Size, multiple: Size) -> None:
        _, depth, height, width, channels, _ = self.geometry
        # A few image rows at least, as neighbouring blocks stage their shared rows twice.
        min_image_rows = max(2 * int(height.extent - height.stride), 1)
        self.block_rows = larger(block_rows // width.outputs, min_image_rows) * width.outputs
        self.row_multiple, self.block_multiple = fixed_or(multiple, 1), multiple
        if isinstance(width.outputs, int) and isinstance(multiple, int):
            tall = fixed_or(height.outputs, 8) >= 8
            if width.outputs == multiple or (tall and width.outputs > multiple):
                self.row_multiple = width.outputs
            # Whole tiles too, if blocks can be that long.
            common_multiple = math.lcm(self.row_multiple, multiple)
            self.block_multiple = (
                common_multiple
                if provably(common_multiple <= 2 * self.block_rows)
                else self.row_multiple
            )
        max_image_rows = smaller(ceil_div(self.max_rows, width.outputs) + 1, height.outputs)
        self.plane = self.row_stride * (height.span(max_image_rows) if self.staged else height.size)
        size = depth.taps * self.plane + (
            0 if self.step is None else self.dot.packing.row_multiple * self.step
        )
        self.scratch = self._bytes(size) if self.staged else 0
        require(not self.staged or size < 1 << 31, "its padded input is too large")
        rows = (
            (max_image_rows, height.stride * self.row_stride),
            (width.outputs, width.stride * channels),
        )
        segments = (
            (depth.taps, self.plane * (1 if self.staged else depth.dilation)),
            (height.taps, height.dilation * self.row_stride),
            (width.taps // self.geometry.taps_in_segment, width.dilation * channels),
        )
        steps: list[Step] = []
        self.tables = [offset_table(rows, steps), offset_table(segments, steps)]
        self.table_steps = steps

    def blocks(
        self,
        emitter: Emitter,
        source: Tensor,
        rows: Span,
        zero_point: Size = 0,
        row_stride: int = 0,
    ) -> Iterator[PatchBlock]:
        images, depth, height, width, channels, _ = self.geometry
        pixels = height.outputs * width.outputs
        left, columns = width.overlap(0, width.outputs)
        stage = (
            functools.partial(self._stage_strided_pixels, row_stride) if row_stride else self._stage
        )
        pixel_stride = row_stride or channels

        def corner(image: Size, z: Size, y: Size) -> Ref:
            row = (image * depth.size + z) * height.size + y
            return source.at((row * width.size + columns.start) * pixel_stride, self.source_type)

        for plane, part in emitter.periods(rows, pixels, images * depth.outputs):
            image = plane // depth.outputs
            first_z = plane % depth.outputs * depth.stride - depth.before
            for block in emitter.chunks(part, self.block_rows, self.block_multiple):
                first = block.start // width.outputs
                count = ceil_div(block.stop, width.outputs) - first
                top, inside = height.overlap(first, count)
                start = corner(image, first_z, inside.start)
                if self.staged:
                    start = SCRATCH.at(0, self.dtype)
                    for tap in emitter.repeat(depth.taps):
                        z = first_z + tap * depth.dilation
                        # 1 if there is any input under these rows, and else 0.
                        has_input = functools.reduce(
                            smaller, (z + 1, depth.size - z, columns.length, inside.length, 1)
                        )
                        has_input = larger(has_input, 0)
                        before = top * self.row_stride + left * channels
                        end = before + (inside.length - 1) * self.row_stride + self.run_length
                        origin, into = (
                            corner(image, z, inside.start),
                            start.advance(tap * self.plane),
                        )
                        staging = _Staging(
                            rows=inside.length * has_input,
                            length=self.run_length,
                            source_stride=width.size * pixel_stride,
                            before=before,
                            between=self.row_stride - self.run_length,
                            after=height.span(count) * self.row_stride - end * has_input,
                        )
                        stage(emitter, origin, into, zero_point, staging)
                row_offsets, segment_offsets = self.tables
                tables = row_offsets.at(block.start - first * width.outputs), segment_offsets
                output_rows = block.shifted(plane * pixels)
                yield PatchBlock(
                    output_rows, start, tables=tables, first_pixel=block.start, step=self.step
                )

    def _stage_strided_pixels(
        self,
        row_stride: int,
        emitter: Emitter,
        source: Ref,
        target: Ref,
        zero_point: Size,
        staging: _Staging,
    ) -> None:
        """`_stage` for rows whose pixels lie apart, so that each is a run of its own."""
        rows, channels, before = staging.rows, self.geometry.channels, staging.before
        pixels = _Staging(self.run_length // channels, channels, row_stride)
        for row in emitter.repeat(rows):
            gap = before + (staging.between - before) * smaller(row, 1)
            into = target.advance(before + row * self.row_stride - gap)
            start = source.advance(row * staging.source_stride)
            self._stage(emitter, start, into, zero_point, pixels._replace(before=gap))
        end = (before + rows * self.row_stride - staging.between) * smaller(rows, 1)
        self._stage(emitter, source, target.advance(end), zero_point, _Staging(after=staging.after))


class CopiedPatches(WindowPatches):
    """Short segments, copied together. Apart, each would be padded to the multiplier's depth."""

    @staticmethod
    def segment_length(geometry: Geometry) -> Size:
        return geometry.taps * geometry.channels

    def __init__(self, source_type: DType, geometry: Geometry, dot: Dot) -> None:
        super().__init__(source_type, geometry, dot)
        self.row_length = round_up(self.segment_length(geometry), 4)
        self.row_bytes += self.row_length * self.dtype.itemsize

    @property
    def overreads(self) -> bool:
        return not self.staged or super().overreads

    def reserve(self, block_rows: Size, multiple: Size) -> None:
        super().reserve(block_rows, multiple)
        self.copies = SCRATCH.at(self.scratch, self.dtype)
        self.scratch += self._bytes(self.max_rows * self.row_length)

    def blocks(
        self,
        emitter: Emitter,
        source: Tensor,
        rows: Span,
        zero_point: Size = 0,
        row_stride: int = 0,
    ) -> Iterator[PatchBlock]:
        for block in super().blocks(emitter, source, rows, zero_point, row_stride):
            assert block.tables
            row_offsets, segment_offsets = block.tables
            call = CopyPatchesCall(
                segments=int(segment_offsets.size),
                length=int(WindowPatches.segment_length(self.geometry)),
                source=block.source,
                row_offsets=row_offsets,
                segment_offsets=segment_offsets.at(),
                target=self.copies,
                target_stride=self.row_length,
                rows=block.rows.length,
            )
            emitter.call(call)
            yield PatchBlock(block.rows, self.copies, self.row_length)


@memoized
def segment_length(geometry: Geometry, source_type: DType, outputs: Size, tier: Tier) -> Size:
    return patches_type(geometry, source_type, outputs, tier).segment_length(geometry)


def patches_type(
    geometry: Geometry, source_type: DType, outputs: Size, tier: Tier
) -> type[Patches]:
    """`outputs` is how many channels each row will be multiplied into."""
    if geometry.is_dense:
        return Patches
    length, segments = Patches.segment_length(geometry), geometry.taps // geometry.taps_in_segment
    dot = tier.fastest_dot(source_type)
    is_short = length * dot.activation.itemsize <= 32 and 1 < segments <= 16
    is_wasteful = length % (dot.kr * dot.loop.unroll) or length <= 4 * dot.kr
    # The copy costs as much as the padding of some vectors' multiplies, and sdot's are cheap.
    vectors = 2 if dot is SDOT else 1
    if is_short and is_wasteful and geometry.groups == 1 and outputs > vectors * tier.lanes:
        return CopiedPatches
    return WindowPatches
