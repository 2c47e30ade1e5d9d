"""Steps that copy between strided views. Most operators that only move data lower to these.

`copy` and `fill` are the entry points. They merge axes into as few loops as possible, and choose a
contiguous move, a transpose, a reversal or the general strided copy. Cycle counts here are rough
estimates, which only guide how work is shared among threads.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ...core.algebra import Size, bounded, estimate, larger, smaller
from ...core.buffers import Array
from ...core.elements import UINT8
from ...core.sizes import Shape, Span, fixed_or, is_one, product, provably, varies
from ...core.tensor import Ref, Tensor, constant, size_table
from ..emitter import Emitter
from ..step import RowWindow, Step
from .call import (
    REGISTER_BYTES,
    CopyRunsCall,
    InterleaveCall,
    ReverseCall,
    StridedCall,
    TransposeRunsCall,
)
from .loops import CopyLoop, lengthened
from .move import Move
from .tiles import WIDEST_PIECE, Tile, needs_tiles, run_pieces, special_tile, square_tile

# A column of the grid has this many runs, so that any column holds a whole transpose tile or a
# whole register.
_COLUMN_RUNS = 32
_MAX_PLANES = 3  # Up to this many planes become pixels by `Interleave`, and more by a transpose.


@dataclass(frozen=True)
class View:
    """A strided view of a tensor. The offset and the strides count elements."""

    tensor: Tensor
    shape: Shape
    strides: Shape
    offset: Size = 0

    @staticmethod
    def of(tensor: Tensor, shape: Shape | None = None) -> View:
        """Return a view of the whole tensor, optionally in another shape of the same size."""
        shape = tensor.shape if shape is None else shape
        return View(tensor, shape, tuple(product(shape[at + 1 :]) for at in range(len(shape))))

    def take(self, *positions: Span, axis: int = 0) -> View:
        """Return a slice, with one span of positions for each axis from `axis` on."""
        shape, strides, offset = list(self.shape), list(self.strides), self.offset
        for at, kept in enumerate(positions, axis):
            offset += kept.start * strides[at]
            shape[at], strides[at] = kept.length, strides[at] * kept.step
        return View(self.tensor, tuple(shape), tuple(strides), offset)

    def elements(self) -> Array:
        """Return the view's values. The tensor's value must be known while planning."""
        grids = np.indices([int(size) for size in self.shape], sparse=True)
        offsets = sum(grid * int(stride) for grid, stride in zip(grids, self.strides))
        elements = self.tensor.known.ravel()
        return np.array(elements[int(self.offset) + offsets], elements.dtype)

    def transposed(self, order: Sequence[int]) -> View:
        shape, strides = (tuple(sizes[at] for at in order) for sizes in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)


class DynamicOffset(NamedTuple):
    """The arguments of a `StridedCall` that offset its target at run time."""

    starts: Ref | None = None
    free_axes: Ref | None = None
    free_count: int | None = None


def _all_equal(size: Size, *others: Size) -> bool:
    return all(provably(size == other) for other in others)


def _merged_loops(source: View, target: View) -> list[CopyLoop]:
    """Return the fewest loops, outermost first, that visit both views in order."""
    itemsize = source.tensor.dtype.itemsize
    loops = [CopyLoop()]
    for size, *strides in zip(source.shape, source.strides, target.strides, strict=True):
        inner = CopyLoop(size, *(stride * itemsize for stride in strides))
        outer = loops[-1]
        # Two loops merge if, in both views, the outer one steps over exactly the inner one.
        if _all_equal(outer.source, size * inner.source) and _all_equal(
            outer.target, size * inner.target
        ):
            loops[-1] = inner._replace(size=outer.size * size)
        elif not is_one(size):
            loops.append(inner)
    return [loop for loop in loops if not is_one(loop.size)]


def copy(source: View, target: View | Tensor) -> list[Step]:
    """Return the steps that copy to a view of the same shape, or to a tensor of the same size."""
    if not all(source.shape):  # The view is empty.
        return []
    is_whole = isinstance(target, Tensor)
    target = View.of(target, source.shape) if isinstance(target, Tensor) else target
    loops = _merged_loops(source, target)
    itemsize = source.tensor.dtype.itemsize
    if len(loops) < 2 and all(_all_equal(itemsize, loop.source, loop.target) for loop in loops):
        count = product(source.shape)
        return [Move(source.tensor, target.tensor, source.offset, target.offset, count)]
    if _are_channels(source, target, loops):
        return [ChannelCopy(source, target)]
    if is_whole and (planes := _planes_to_pixels(source, loops)):
        return [Interleave([source.tensor], target.tensor, itemsize, planes)]
    return [WholeCopy(source, target) if is_whole else StridedCopy(source, target)]


def _planes_to_pixels(source: View, loops: list[CopyLoop]) -> int:
    """Return the number of planes if the copy turns a whole planar image into pixels, or 0."""
    itemsize = source.tensor.dtype.itemsize
    if len(loops) != 2 or itemsize not in (1, 2, 4) or not provably(source.offset == 0):
        return 0
    pixels, planes = loops
    is_planar = _all_equal(itemsize, pixels.source) and _all_equal(
        pixels.size * itemsize, planes.source
    )
    is_whole = _all_equal(source.tensor.size, pixels.size * planes.size)
    is_long = provably(pixels.size >= Interleave.row_multiple)
    count = fixed_or(planes.size, 0)
    return count if is_planar and is_whole and is_long and count <= _MAX_PLANES else 0


def _are_channels(source: View, target: View, loops: list[CopyLoop]) -> bool:
    """Whether each view is a fixed range of channels, taken from every pixel of its tensor."""
    itemsize = source.tensor.dtype.itemsize
    # There must be one loop over the pixels, and inside it one over contiguous channels.
    if len(loops) != 2 or not _all_equal(itemsize, loops[1].source, loops[1].target):
        return False
    pixels, *pixel_strides = loops[0]
    run = loops[1].size * itemsize
    # The channels must end within the first pixel, and the pixels must span the whole tensor.
    return not varies(run, source.offset, target.offset, *pixel_strides) and all(
        view.offset * itemsize + run <= pixel_stride
        and provably(pixels * pixel_stride == view.tensor.nbytes)
        for view, pixel_stride in zip((source, target), pixel_strides)
    )


def fill(value: Tensor | float, target: View) -> list[Step]:
    """Return the steps that fill a view with a number, or with the one element of a tensor."""
    if not all(target.shape):  # The view is empty.
        return []
    dtype = target.tensor.dtype
    steps = []
    shape = (WIDEST_PIECE // dtype.itemsize,)
    if isinstance(value, Tensor):
        piece = Tensor(dtype, shape)
        steps = copy(View(value, shape, (0,)), piece)
    else:
        piece = constant(np.full(shape, value, dtype))
    source = View(piece, target.shape, (0,) * len(target.shape))
    return [*steps, StridedCopy(source, target, repeats=True)]


class StridedCopy(Step):
    """Copies planes of `down` lines by `across` runs, where a run is some contiguous bytes.

    The grid's rows are the lines of all planes in turn, or tiles of lines for a transpose. Its
    columns are groups of runs along a line. A plane's last tile and the last column also take the
    remainder. With `repeats`, the source is one piece that is written over and over, as a fill.
    """

    kind = "copy"

    def __init__(self, source: View, target: View, repeats: bool = False) -> None:
        super().__init__([source.tensor], target.tensor)
        self._arrange(source, target, repeats)

    def _arrange(self, source: View, target: View, repeats: bool = False) -> None:
        """Divide the loops into the run, `across`, `down` and the planes, and choose the kernel."""
        itemsize = source.tensor.dtype.itemsize
        self.source_offset, self.target_offset = source.offset * itemsize, target.offset * itemsize
        loops = _merged_loops(source, target)
        self.source_mask = 0 if repeats else -1
        self.run: Size = itemsize
        # The innermost loop becomes the run if it is contiguous. A fill's source does not matter.
        if loops and _all_equal(
            itemsize, loops[-1].target, itemsize if repeats else loops[-1].source
        ):
            self.run *= loops.pop().size
        self.across = loops.pop() if loops else CopyLoop()
        for n, loop in enumerate(loops):
            # A loop that reads runs backwards is turned round, since it may then be a transpose.
            if _all_equal(self.run, -loop.source):
                self.source_offset += (loop.size - 1) * loop.source
                self.target_offset += (loop.size - 1) * loop.target
                loops[n] = CopyLoop(loop.size, -loop.source, -loop.target)
        # If a loop reads neighbouring runs while `across` writes them, the copy is a transpose.
        adjacent = [
            n
            for n, loop in enumerate(loops)
            if _all_equal(self.run, loop.source, self.across.target)
        ]
        self.keeps_loop_order = not adjacent or adjacent[0] == len(loops) - 1
        # `transposes` and `reverses` are 1 if that kernel runs, and otherwise 0. They are sizes,
        # since whether a whole tile or register fits may be known only at run time.
        self.transposes: Size = 0
        self.reverses: Size = 0
        self.tile = Tile(None, 1, 1)
        self.line_offsets: Tensor | None = None
        self.run_offsets: Tensor | None = None
        run_cycles = 1 + estimate(self.run) / 16
        if adjacent and needs_tiles(self.run, self.across.size):
            self.down = loops.pop(adjacent[0])
            self.tile = self._transposing_tile(loops)
            if self.tile.shuffle:
                run_cycles = max(estimate(self.run), 2) / 7
            tiles = smaller(self.down.size // self.tile.down, self.across.size // self.tile.across)
            self.transposes = smaller(tiles, 1)
        else:
            # Longer runs are copied a line at a time. Each line then reads on from where the one
            # before it stopped, in cache lines that have been loaded or prefetched already.
            self.down = loops.pop(adjacent[0] if adjacent else -1) if loops else CopyLoop()
            backwards = _all_equal(self.run, -self.across.source, self.across.target)
            if backwards and fixed_or(self.run, 0) in (1, 2, 4):
                self.reverses = smaller(self.across.size * self.run // REGISTER_BYTES, 1)
                run_cycles = estimate(self.run) / 8
        # The grid's rows are tiles only if the transpose runs, and otherwise single lines.
        self.tile_height = 1 + (self.tile.down - 1) * self.transposes
        self.outer = size_table([size for loop in reversed(loops) for size in loop])
        self.outer_count = len(loops)
        planes = product(loop.size for loop in loops)
        self.rows = planes * bounded(self.down.size // self.tile_height, 1)
        self.columns = larger(self.across.size // _COLUMN_RUNS, 1)
        lines = estimate(planes * self.down.size)
        self.cycles = lines * (estimate(self.across.size) * run_cycles + 2)

    def _transposing_tile(self, loops: list[CopyLoop]) -> Tile:
        """Choose a transpose's tile. Its sides may take in some of the loops over planes."""
        run, down, across = int(self.run), self.down, self.across
        if tile := special_tile(run, down.size, across.size, across.source, down.target):
            return tile
        self.down, line_spacing, self.line_offsets = lengthened(down, loops, far="target")
        self.across, run_spacing, self.run_offsets = lengthened(across, loops, far="source")
        return square_tile(run, self.down.size, self.across.size, run_spacing, line_spacing)

    def dynamic_offset(self) -> DynamicOffset:
        """Return what offsets the target at run time, which by default is nothing."""
        return DynamicOffset()

    def emit(self, emitter: Emitter, rows: Span, columns: Span) -> None:
        runs = columns.in_elements(self.columns, _COLUMN_RUNS, self.across.size)
        self._copy(emitter, rows, runs.start, runs.length)

    def _copy(self, emitter: Emitter, rows: Span, first: Size, width: Size) -> None:
        """Copy `width` runs of some lines, from run number `first` on."""
        source = Ref(self.inputs[0], self.source_offset + first * self.across.source, UINT8)
        target = Ref(self.output, self.target_offset + first * self.across.target, UINT8)
        starts, free_axes, free_count = self.dynamic_offset()

        def call(signature: type[StridedCall], **specific: Any) -> StridedCall:
            return signature(
                source=source,
                target=target,
                outer=self.outer.at(),
                outer_count=self.outer_count,
                first_row=rows.start,
                stop_row=rows.stop,
                tile_height=self.tile_height,
                height=self.down.size,
                source_stride=self.down.source,
                target_stride=self.down.target,
                width=width,
                source_step=self.across.source,
                target_step=self.across.target,
                line_offsets=self.line_offsets.at() if self.line_offsets else None,
                run_offsets=self.run_offsets.at(first) if self.run_offsets else None,
                starts=starts,
                free_axes=free_axes,
                free_count=free_count,
                **specific,
            )

        for _ in emitter.when(self.transposes > 0):
            shuffle, down, across = self.tile
            if shuffle:
                emitter.call(call(shuffle, unit=int(self.run), down=down, across=across))
            else:
                ((piece, pieces),) = run_pieces(emitter, self.run)
                emitter.call(
                    call(TransposeRunsCall, piece=piece, pieces=pieces, down=down, run=self.run)
                )
        for _ in emitter.when(self.reverses > 0):
            emitter.call(call(ReverseCall, unit=int(self.run)))
        for _ in emitter.when(self.transposes + self.reverses <= 0):
            for piece, pieces in run_pieces(emitter, self.run):
                emitter.call(
                    call(
                        CopyRunsCall,
                        piece=piece,
                        pieces=pieces,
                        run=self.run,
                        source_mask=self.source_mask,
                    )
                )


class WholeCopy(StridedCopy):
    """A strided copy that writes all of its output.

    If one of its axes advances by exactly one pixel of the output, the memory plan may place that
    output among the channels of a wider tensor.
    """

    windowed_inputs = 0  # Any row of the output may come from any part of the input.

    def __init__(self, source: View, target: View) -> None:
        super().__init__(source, target)
        self.views = source, target
        # A scalar has one channel. A variable count becomes 0, which rules out a pixel stride.
        channels = fixed_or((1, *target.tensor.shape)[-1], 0)
        pixel_axes = [
            at for at, stride in enumerate(target.strides) if provably(stride == channels)
        ]
        # So many leading axes step by whole pixels, and their strides grow with the pixel's.
        self.outer_axes = pixel_axes[-1] + 1 if pixel_axes else 0
        self.output_channels = channels if pixel_axes else 0

    def set_output_stride(self, pixel_stride: int) -> None:
        source, target = self.views
        count = self.outer_axes
        widened = [
            stride // self.output_channels * pixel_stride for stride in target.strides[:count]
        ]
        self._arrange(source, replace(target, strides=(*widened, *target.strides[count:])))
        super().set_output_stride(pixel_stride)

    def row_window(self, planes: int) -> RowWindow | None:
        """Return a window if the grid's rows write the rows of an image in order."""
        window = RowWindow.of_image(self.output)
        # A transpose reorders the loops, and a loop that reads backwards may be turned round.
        reads_forwards = all(provably(stride >= 0) for stride in self.views[0].strides)
        takes_lines_in_order = self.keeps_loop_order and self.tile.down == self.tile.across == 1
        if not (window and reads_forwards and takes_lines_in_order):
            return None
        image_rows = window.images * window.output_height
        if not provably(self.rows % image_rows == 0):
            return None
        return window._replace(row_units=self.rows // image_rows)


class ChannelCopy(StridedCopy):
    """Copies `width` channels of every pixel. The memory plan removes most of these by aliasing.

    The pixels are the runs of its one line, but the grid has a row for each.
    """

    row_multiple = _COLUMN_RUNS

    def __init__(self, source: View, target: View) -> None:
        super().__init__(source, target)
        self.itemsize = source.tensor.dtype.itemsize
        self.source_start, self.target_start = int(source.offset), int(target.offset)
        self.width = int(self.run) // self.itemsize
        self.input_channels = int(self.across.source) // self.itemsize
        self.output_channels = int(self.across.target) // self.itemsize
        self.rows, self.columns = self.across.size, 1

    def set_input_stride(self, pixel_stride: int) -> None:
        super().set_input_stride(pixel_stride)
        self.across = self.across._replace(source=pixel_stride * self.itemsize)

    def set_output_stride(self, pixel_stride: int) -> None:
        super().set_output_stride(pixel_stride)
        self.across = self.across._replace(target=pixel_stride * self.itemsize)

    def row_window(self, planes: int) -> RowWindow | None:
        has_pixels = provably(product(self.output.shape[:-1]) == self.rows)
        return RowWindow.of_image(self.output, by_pixels=True) if has_pixels else None

    def emit(self, emitter: Emitter, rows: Span, columns: Span) -> None:
        self._copy(emitter, Span(0, 1), rows.start, rows.length)


class Interleave(Step):
    """Interleaves equal parts of its sources, in units of 1, 2 or 4 bytes.

    Each source has `planes` parts. A row of the grid is one unit from each part.
    """

    kind = "copy"
    row_multiple = 16  # A task must fill a register.

    def __init__(self, sources: list[Tensor], output: Tensor, unit: int, planes: int = 1) -> None:
        super().__init__(sources, output)
        self.word = np.dtype(f"uint{8 * unit}")
        self.planes = planes
        self.rows = sources[0].nbytes // (unit * planes)
        self.cycles = estimate(output.nbytes) / 8

    def row_window(self, planes: int) -> RowWindow | None:
        """Return a window if the step turns the planes of one image into its pixels."""
        window = RowWindow.of_image(self.output, by_pixels=True)
        if not (window and len(self.inputs) == 1 and is_one(window.images)):
            return None
        has_pixels = provably(window.output_height * window.row_units == self.rows)
        fills_a_register = provably(window.row_units >= self.row_multiple)
        return (
            window._replace(input_planes=self.planes) if has_pixels and fills_a_register else None
        )

    def emit(self, emitter: Emitter, rows: Span, columns: Span) -> None:
        parts = [
            source.at(0, self.word).advance(plane * self.rows + rows.start)
            for source in self.inputs
            for plane in range(self.planes)
        ]
        sources = {f"source{number}": part for number, part in enumerate(parts)}
        target = self.output.at(0, self.word).advance(rows.start * len(sources))
        emitter.call(InterleaveCall(target=target, rows=rows.length, **sources))
