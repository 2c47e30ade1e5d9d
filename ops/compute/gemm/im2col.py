"""The left operand of a GEMM: the im2col matrix, which has a row for each output pixel.

The matrix is seldom built. A row is a list of segments, each of which is contiguous in the input,
and two indirection tables give the offset of each row and of each segment within a row. There are
four cases, among which `patch_choice.py` chooses:

- `Patches`: the input is the matrix already, as for a 1x1 convolution.
- `WindowPatches`: the tables address the input under a sliding window.
- `MaskedPatches`: so do these, and the kernel reads zeros for each tap that lies over padding.
- `CopiedPatches`: very short segments, as on a 3-channel image, are copied into whole rows.

If the input needs padding that is not masked, or conversion to the Dot's type, it is staged: the
part under each block of rows is first copied into scratch memory, with both applied. An image of
one column that needs no conversion can skip that for the blocks between its padded ends.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...core.algebra import Size, larger, smaller
from ...core.buffers import ALIGNMENT, SLACK, Array
from ...core.elements import INT32, DType
from ...core.errors import require
from ...core.sizes import Span, ceil_div, fixed_or, is_one, provably, round_up
from ...core.tensor import SCRATCH, Ref, Tensor, constant, zeros
from ...target.dots import Dot
from ..copy.call import STAGING_BYTES, PaddedCopyCall
from ..copy.progression import offset_table
from ..emitter import Emitter
from ..step import Step
from ..weighted.weights import staged_offset
from ..window import Axis
from .call import CopyPatchesCall, LeftArgs
from .geometry import Geometry


class PatchBlock(NamedTuple):
    """Where a block of the left operand's rows lies."""

    rows: Span
    source: Ref
    row_stride: Size = 0  # This is unused if there are tables.
    # These are the offsets of the rows and of the segments.
    tables: tuple[Ref, Tensor] | None = None
    first_params: Size = 0  # This indexes the first row's dynamic quantization parameters.
    output_offset: Size = 0  # In a batched matmul, the block's matrix starts here in the output.
    first_pixel: Size = 0  # If there are tables, the first row is this pixel of its image.
    amx_stride: Size | None = None  # For AMX, every row's offset is a multiple of this.
    padding: tuple[Ref, Ref] | None = None  # These are the rows' masks of padding, and some zeros.

    def left_args(self, row: Size, channel: Size) -> LeftArgs:
        """Return how a kernel finds the rows from `row` on, each from `channel` on."""
        source = self.source.advance(row * self.row_stride + channel)
        if self.tables is None:
            return LeftArgs(source=source, source_stride=self.row_stride)
        rows, segments = self.tables
        return LeftArgs(
            source=source,
            source_stride=self.amx_stride,
            row_offsets=rows.advance(row),
            segment_offsets=segments.at(),
            segments=segments.size,
            padding_masks=self.padding[0].advance(row) if self.padding else None,
            zeros=self.padding[1] if self.padding else None,
        )


class _Staging(NamedTuple):
    """The rows that one `PaddedCopyCall` copies, and the elements of padding around them."""

    rows: Size = 0
    length: Size = 0
    source_stride: Size = 0
    before: Size = 0
    between: Size = 0
    after: Size = 0


class Patches:
    """A left operand whose rows lie at a stride: a 1x1 convolution's input, or a plain matrix."""

    tables: Sequence[Tensor] = ()
    table_steps: Sequence[Step] = ()  # These fill any tables whose sizes are variable.
    copies_padding = True  # If this is not set, the kernel itself substitutes zeros.
    stages_only_ends = False  # If set, a block with no padding is not copied, despite `staged`.

    @staticmethod
    def segment_length(geometry: Geometry) -> Size:
        return geometry.taps_in_segment * geometry.channels // geometry.groups

    def __init__(self, source_type: DType, geometry: Geometry, dot: Dot) -> None:
        self.geometry = geometry
        self.dot = dot
        self.dtype = dot.activation
        self.source_type = source_type
        self.staged = source_type != dot.activation
        # Staging copies at least this many elements at a time.
        self.copy_length = geometry.channels
        pixels = geometry.height.stride * geometry.width.stride
        # Each row reads this much input that the rows before it did not.
        self.row_bytes = pixels * geometry.channels * self.dtype.itemsize

    @property
    def is_in_place(self) -> bool:
        """Whether the GEMM reads all or most of the input where it lies."""
        return self.stages_only_ends or not self.staged

    @property
    def takes_pixel_stride(self) -> bool:
        """Whether the input's pixels may have a larger stride than their channels need."""
        return True

    def row_stride_bytes(self, pixel_stride: int) -> Size:
        """Return the bytes from one row to the next, as the GEMM reads them."""
        channels = self.geometry.channels if self.staged else pixel_stride or self.geometry.channels
        return self.geometry.width.stride * channels * self.dtype.itemsize

    @property
    def overreads(self) -> bool:
        return self.overreads_with(self.copy_length)

    def overreads_with(self, length: Size) -> bool:
        """Whether loads may pass the input's end, if it is read `length` elements at a time."""
        if self.staged:
            return not provably(length * self.source_type.itemsize >= STAGING_BYTES)
        return self._gemm_overreads

    @property
    def _gemm_overreads(self) -> bool:
        dot = self.dot
        if dot.is_float or dot.loop.along_depth:
            return False
        # A tail's loads are as long as an iteration's. AMX also loads rows past the last.
        tail = self.segment_length(self.geometry) % (dot.kr * dot.loop.unroll)
        return dot.packing.is_amx or not provably(tail == 0)

    def reserve(self, block_rows: Size, multiple: Size) -> None:
        """Size the scratch memory for blocks of about `block_rows`, cut at each `multiple` rows."""
        self.block_rows, self.block_multiple = block_rows, multiple
        self.row_multiple = fixed_or(multiple, 1)  # Tasks divide the rows at multiples of this.
        self.scratch = self._bytes(self.max_rows * self.geometry.channels) if self.staged else 0

    def add_table_steps(self, steps: list[Step]) -> list[Tensor]:
        """Append the steps that fill the tables to `steps`, and return their outputs."""
        steps += self.table_steps
        return [step.output for step in self.table_steps]

    @property
    def max_rows(self) -> Size:
        """The most rows that a block can have."""
        return smaller(self.block_rows + 2 * self.block_multiple, self.geometry.rows)

    def blocks(
        self,
        emitter: Emitter,
        source: Tensor,
        rows: Span,
        zero_point: Size = 0,
        pixel_stride: int = 0,
    ) -> Iterator[PatchBlock]:
        """Yield `rows` a block at a time, and stage each block first if that is needed.

        Padding is filled with `zero_point`. `pixel_stride` is 0 if the input's pixels are dense.
        """
        return self.strided_blocks(emitter, source, rows, 0, pixel_stride or self.geometry.channels)

    def strided_blocks(
        self, emitter: Emitter, source: Tensor, rows: Span, origin: Size, row_stride: Size
    ) -> Iterator[PatchBlock]:
        """Yield the blocks of a matrix whose row 0 starts at element `origin` of `source`."""
        depth = self.geometry.channels
        for block in emitter.chunks(rows, self.block_rows, self.block_multiple):
            start = source.at(origin + block.start * row_stride, self.source_type)
            if not self.staged:
                yield PatchBlock(block, start, row_stride)
                continue
            target = SCRATCH.at(0, self.dtype)
            # Contiguous rows are copied as one long row.
            count = 1 if provably(row_stride == depth) else block.length
            length = block.length * depth if is_one(count) else depth
            staging = _Staging(rows=count, length=length, source_stride=row_stride)
            self._stage(emitter, start, target, zero_point=0, staging=staging)
            yield PatchBlock(block, target, depth)

    def _bytes(self, elements: Size) -> Size:
        return round_up(elements * self.dtype.itemsize + SLACK, ALIGNMENT)

    def _stage(
        self, emitter: Emitter, source: Ref, target: Ref, zero_point: Size, staging: _Staging
    ) -> None:
        offset = staged_offset(source.tensor, self.dot)
        fill = zero_point - offset
        emitter.call(
            PaddedCopyCall(
                source=source, target=target, offset=offset, fill=fill, **staging._asdict()
            )
        )


class WindowPatches(Patches):
    """A left operand under a sliding window, which is read through indirection tables.

    `row_stride` leads from one image row to the next, and `plane` from one depth slice to the next,
    in the staged copy if there is one. That copy has every `row_step`-th row and `pixel_step`-th
    pixel of the input, and `geometry` describes just those.
    """

    def __init__(self, source_type: DType, geometry: Geometry, dot: Dot) -> None:
        super().__init__(source_type, geometry, dot)
        # AMX loads evenly spaced rows, which run on into the next image row, and past the last.
        is_padded = not all(axis.is_unpadded() for axis in geometry.axes)
        self.staged |= dot.packing.is_amx or (is_padded and self.copies_padding)
        self.taps_in_segment = geometry.taps_in_segment if self.copies_padding else 1
        self.image_size = geometry.height.size, geometry.width.size
        self.row_step = self.pixel_step = 1
        if self.staged and not dot.packing.is_amx:
            geometry, self.row_step, self.pixel_step = geometry.subsampled(source_type.itemsize)
            self.geometry = geometry
            self.row_bytes //= self.row_step * self.pixel_step
        width = geometry.width
        _, inside = width.overlap(0, width.outputs)
        self.copy_length = inside.length * geometry.channels
        columns = width.span(width.outputs)
        self.amx_stride = None
        if dot.packing.is_amx:
            self.amx_stride = width.stride * geometry.channels
            columns = round_up(columns, width.stride)
        self.row_stride = geometry.channels * (columns if self.staged else width.size)
        # The copy of an image of one column has the same layout as the image.
        is_column = width.is_pointwise and is_one(self.image_size[1]) and self.row_step == 1
        is_plain = source_type == dot.activation and geometry.depth == Axis()
        self.stages_only_ends = self.staged and is_column and is_plain and not self._gemm_overreads

    @property
    def takes_pixel_stride(self) -> bool:
        return self.staged

    def reserve(self, block_rows: Size, multiple: Size) -> None:
        _, depth, height, width, channels, _ = self.geometry
        # Neighbouring blocks both stage the image rows that they share, so none may be too short.
        min_image_rows = max(2 * int(height.extent - height.stride), 1)
        self.block_rows = larger(block_rows // width.outputs, min_image_rows) * width.outputs
        self.row_multiple = fixed_or(multiple, 1)
        self.block_multiple = multiple
        if isinstance(width.outputs, int) and isinstance(multiple, int):
            # Tasks take whole image rows if there are enough to share out. The 8 is an estimate.
            tall = fixed_or(height.outputs, 8) >= 8
            if width.outputs == multiple or (tall and width.outputs > multiple):
                self.row_multiple = width.outputs
            # Blocks hold whole tiles as well, unless that would make them too long.
            common_multiple = math.lcm(self.row_multiple, multiple)
            self.block_multiple = (
                common_multiple
                if provably(common_multiple <= 2 * self.block_rows)
                else self.row_multiple
            )
        max_image_rows = smaller(ceil_div(self.max_rows, width.outputs) + 1, height.outputs)
        self.plane = self.row_stride * (height.span(max_image_rows) if self.staged else height.size)
        size = depth.taps * self.plane
        if self.amx_stride is not None:  # The last strip of rows may be loaded past the end.
            size += self.dot.packing.row_multiple * self.amx_stride
        self.scratch = self._bytes(size) if self.staged else 0
        require(not self.staged or size < 1 << 31, "its padded input has 2**31 elements or more")
        # Each table is a nest of (count, stride) loops.
        rows = (
            (max_image_rows, height.stride * self.row_stride),
            (width.outputs, width.stride * channels),
        )
        segments = (
            (depth.taps, self.plane * (1 if self.staged else depth.dilation)),
            (height.taps, height.dilation * self.row_stride),
            (width.taps // self.taps_in_segment, width.dilation * channels),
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
        pixel_stride: int = 0,
    ) -> Iterator[PatchBlock]:
        images, depth, height, width, _, _ = self.geometry
        pixels = height.outputs * width.outputs
        for plane, part in emitter.periods(rows, pixels, images * depth.outputs):
            for block in emitter.chunks(part, self.block_rows, self.block_multiple):
                yield from self.block_of(emitter, source, plane, block, zero_point, pixel_stride)

    def block_of(
        self,
        emitter: Emitter,
        source: Tensor,
        plane: Size,
        pixels: Span,
        zero_point: Size,
        pixel_stride: int,
    ) -> Iterator[PatchBlock]:
        """Yield the block for some pixels of one output plane, once for each branch of the plan.

        The pixels must fit the memory that `reserve` has set aside for a block.
        """
        _, depth, height, width, channels, _ = self.geometry
        image = plane // depth.outputs
        first_z = plane % depth.outputs * depth.stride - depth.before
        first = pixels.start // width.outputs  # The block covers `count` output rows from this one.
        count = ceil_div(pixels.stop, width.outputs) - first
        top_padding, inside = height.overlap(first, count)
        left_padding, columns = width.overlap(0, width.outputs)
        image_height, image_width = self.image_size
        stride = pixel_stride or channels
        stage = self._stage
        if pixel_stride or self.pixel_step > 1:
            stage = functools.partial(self._stage_by_rows, stride * self.pixel_step)

        def first_row_at(z: Size) -> Ref:
            row = (image * depth.size + z) * image_height + inside.start * self.row_step
            pixel = row * image_width + columns.start * self.pixel_step
            return source.at(pixel * stride, self.source_type)

        def staged_copy() -> Ref:
            start = SCRATCH.at(0, self.dtype)
            for tap in emitter.repeat(depth.taps):
                z = first_z + tap * depth.dilation
                # `has_input` is 1 if 0 <= z < depth.size and any input is under the block, and
                # otherwise 0. It is a size, since a comparison would leave a guard.
                has_input = functools.reduce(
                    smaller, (z + 1, depth.size - z, columns.length, inside.length, 1)
                )
                has_input = larger(has_input, 0)
                before = top_padding * self.row_stride + left_padding * channels
                end = before + (inside.length - 1) * self.row_stride + self.copy_length
                staging = _Staging(
                    rows=inside.length * has_input,
                    length=self.copy_length,
                    source_stride=self.row_step * image_width * stride,
                    before=before,
                    between=self.row_stride - self.copy_length,
                    after=height.span(count) * self.row_stride - end * has_input,
                )
                into = start.advance(tap * self.plane)
                stage(emitter, first_row_at(z), into, zero_point, staging)
            return start

        row_offsets, segment_offsets = self.tables
        branches: Iterable[int] = [self.staged]
        if self.stages_only_ends and not pixel_stride:
            branches = emitter.cases(height.span(count) - inside.length, (0, 1))
        for is_staged in branches:
            yield PatchBlock(
                pixels.shifted(plane * height.outputs * width.outputs),
                staged_copy() if is_staged else first_row_at(first_z),
                tables=(row_offsets.at(pixels.start - first * width.outputs), segment_offsets),
                first_pixel=pixels.start,
                amx_stride=self.amx_stride,
            )

    def _stage_by_rows(
        self,
        pixel_stride: Size,
        emitter: Emitter,
        source: Ref,
        target: Ref,
        zero_point: Size,
        staging: _Staging,
    ) -> None:
        """Stage an input whose pixel stride is `pixel_stride`, with one call for each image row."""
        rows, before = staging.rows, staging.before
        channels = self.geometry.channels
        pixels = _Staging(
            rows=self.copy_length // channels, length=channels, source_stride=pixel_stride
        )
        for row in emitter.repeat(rows):
            # The padding ahead of the first row is `before`, and ahead of any other `between`.
            gap = before + (staging.between - before) * smaller(row, 1)
            into = target.advance(before + row * self.row_stride - gap)
            start = source.advance(row * staging.source_stride)
            self._stage(emitter, start, into, zero_point, pixels._replace(before=gap))
        # The last padding follows the last row, or starts at 0 if there are no rows.
        end = (before + rows * self.row_stride - staging.between) * smaller(rows, 1)
        self._stage(emitter, source, target.advance(end), zero_point, _Staging(after=staging.after))


class CopiedPatches(WindowPatches):
    """Explicit im2col, for short segments that would otherwise each be padded to whole k-groups."""

    @staticmethod
    def segment_length(geometry: Geometry) -> Size:
        return geometry.taps * geometry.channels

    def __init__(self, source_type: DType, geometry: Geometry, dot: Dot) -> None:
        super().__init__(source_type, geometry, dot)
        self.row_length = round_up(self.segment_length(geometry), 4)
        self.row_bytes += self.row_length * self.dtype.itemsize
        self.stages_only_ends = False  # The copy of a segment may read past it.

    def row_stride_bytes(self, pixel_stride: int) -> Size:
        return self.row_length * self.dtype.itemsize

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
        pixel_stride: int = 0,
    ) -> Iterator[PatchBlock]:
        for block in super().blocks(emitter, source, rows, zero_point, pixel_stride):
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


class MaskedPatches(WindowPatches):
    """Padded floats that are read in place. Each tap is a segment, which a mask may replace."""

    copies_padding = False

    @staticmethod
    def segment_length(geometry: Geometry) -> Size:
        return geometry.channels

    def __init__(self, source_type: DType, geometry: Geometry, dot: Dot) -> None:
        super().__init__(source_type, geometry, dot)
        down, across = (_is_padding(axis) for axis in (geometry.height, geometry.width))
        by_tap = (down[:, None, :, None] | across[None, :, None, :]).reshape(-1, geometry.taps)
        self.masks = constant(by_tap @ (1 << np.arange(geometry.taps)), INT32)
        self.zeros = zeros((int(geometry.channels),), source_type)

    def blocks(
        self,
        emitter: Emitter,
        source: Tensor,
        rows: Span,
        zero_point: Size = 0,
        pixel_stride: int = 0,
    ) -> Iterator[PatchBlock]:
        _, _, height, width, channels, _ = self.geometry
        left, _ = width.overlap(0, width.outputs)
        for block in super().blocks(emitter, source, rows):
            top = larger(height.before - block.first_pixel // width.outputs * height.stride, 0)
            yield block._replace(
                source=block.source.advance(-top * self.row_stride - left * channels),
                padding=(self.masks.at(block.first_pixel), self.zeros.at()),
            )


def _is_padding(axis: Axis) -> Array:
    """Return whether each tap of each output lies over padding, as [output, tap]."""
    size, outputs, taps, stride, dilation, before, _ = map(int, axis)
    positions = np.arange(outputs)[:, None] * stride + np.arange(taps) * dilation - before
    return (positions < 0) | (positions >= size)
