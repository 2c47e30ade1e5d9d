"""Copies between strided views, which is what most data-moving operators come to."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..core.model import INT64, UINT8, Shape, Tensor, constant
from ..core.step import Call, Step, kernel
from .move import Move

_WIDEST_PIECE = 64
_COLUMN = 16  # positions along the innermost loop that make one column of a step's grid
MOST_INTERLEAVED = 8


def floor_power(number: int) -> int:
    """The greatest power of two that does not exceed a positive number."""
    return 1 << (number.bit_length() - 1)


@dataclass(frozen=True)
class View:
    """Some elements of a tensor, as an array. The offset and strides count elements."""

    tensor: Tensor
    shape: Shape
    strides: Shape
    offset: int = 0

    @staticmethod
    def of(tensor: Tensor, shape: Shape | None = None) -> View:
        """The whole tensor, optionally in another shape of the same size."""
        shape = tensor.shape if shape is None else shape
        return View(tensor, shape, tuple(math.prod(shape[at + 1 :]) for at in range(len(shape))))

    def take(self, *positions: range, axis: int = 0) -> View:
        """Keep the given positions of each axis from `axis` on."""
        shape, strides, offset = list(self.shape), list(self.strides), self.offset
        for at, kept in enumerate(positions, axis):
            offset += kept.start * strides[at]
            shape[at], strides[at] = len(kept), strides[at] * kept.step
        return View(self.tensor, tuple(shape), tuple(strides), offset)

    def transposed(self, order: Sequence[int]) -> View:
        shape, strides = (tuple(sizes[at] for at in order) for sizes in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)


class _Loop(NamedTuple):
    size: int = 1
    source: int = 0  # strides in bytes
    target: int = 0


def _merged_loops(source: View, target: View) -> list[_Loop]:
    itemsize, loops = source.tensor.dtype.itemsize, [_Loop()]
    for size, *strides in zip(source.shape, source.strides, target.strides, strict=True):
        inner, outer = _Loop(size, *(stride * itemsize for stride in strides)), loops[-1]
        if (outer.source, outer.target) == (size * inner.source, size * inner.target):
            loops[-1] = inner._replace(size=outer.size * size)
        elif size != 1:
            loops.append(inner)
    return [loop for loop in loops if loop.size != 1]


def copy(source: View, target: View | Tensor) -> list[Step]:
    """Copy to a view of the same shape, or to a whole tensor of the same size."""
    if 0 in source.shape:
        return []
    target = View.of(target, source.shape) if isinstance(target, Tensor) else target
    loops, itemsize = _merged_loops(source, target), source.tensor.dtype.itemsize
    if len(loops) < 2 and all(loop.source == loop.target == itemsize for loop in loops):
        count = math.prod(source.shape)
        return [Move(source.tensor, target.tensor, source.offset, target.offset, count)]
    return [StridedCopy(source, target)]


def fill(value: Tensor | float, target: View) -> list[Step]:
    """Set the view to a number, or to the one element of a tensor."""
    if 0 in target.shape:
        return []
    dtype, steps = target.tensor.dtype, []
    shape = (_WIDEST_PIECE // dtype.itemsize,)
    if isinstance(value, Tensor):
        piece = Tensor(dtype, shape)
        steps = copy(View(value, shape, (0,)), piece)
    else:
        piece = constant(np.full(shape, value, dtype))
    source = View(piece, target.shape, (0,) * len(target.shape))
    return [*steps, StridedCopy(source, target, repeats=True)]


def run_settings(nbytes: int) -> dict[str, int]:
    """How `kernels.copying.copy_run` covers a run: 1 or 2 pieces, or 0 for a loop of them."""
    piece = min(floor_power(nbytes), _WIDEST_PIECE)
    exact = nbytes == piece <= 4  # longer runs gain too little to earn a kernel of their own
    return {"piece": piece, "pieces": 1 if exact else 2 if nbytes <= 2 * piece else 0}


class StridedCopy(Step):
    """Copies planes of `down` by `across` runs of bytes.

    Its rows are tiles down every plane in turn, and its columns are groups of runs across.
    The last of each takes what remains. If it `repeats`, the source is one value, over and over.
    """

    kind = "copy"

    def __init__(self, source: View, target: View, repeats: bool = False) -> None:
        super().__init__([source.tensor], target.tensor)
        self.run = itemsize = source.tensor.dtype.itemsize
        self.source_offset, self.target_offset = source.offset * itemsize, target.offset * itemsize
        loops, self.mask = _merged_loops(source, target), 0 if repeats else -1
        if loops and loops[-1].target == itemsize and (repeats or loops[-1].source == itemsize):
            self.run *= loops.pop().size
        self.across = loops.pop() if loops else _Loop()
        adjacent = [loop for loop in loops if loop.source == self.run == self.across.target]
        if adjacent and self.run in (1, 2, 4):
            self.down = loops.pop(loops.index(adjacent[0]))
            self.tile = min(floor_power(self.down.size), 16 if self.run == 1 else 8)
            width = min(floor_power(self.across.size), 4 if self.run == 4 else 8)
            self.kernel = kernel("copying.transpose", unit=self.run, down=self.tile, across=width)
            run_cycles = 2.5 / width
        else:
            self.down, self.tile = loops.pop() if loops else _Loop(), 1
            self.kernel = kernel("copying.copy_runs", **run_settings(self.run))
            run_cycles = 1 + self.run / 16
        self.outer = constant(np.array(loops[::-1], INT64))
        self.outer_count = len(loops)
        planes = math.prod(loop.size for loop in loops)
        self.rows = planes * (self.down.size // self.tile)
        self.columns = max(self.across.size // _COLUMN, 1)
        self.cycles = planes * self.down.size * (self.across.size * run_cycles + 2)

    def calls(self, rows: range, columns: range) -> Iterator[Call]:
        across, first = self.across, columns.start * _COLUMN
        stop = across.size if columns.stop == self.columns else columns.stop * _COLUMN
        yield self.kernel(
            source=self.inputs[0].at(0, UINT8).advance(self.source_offset + first * across.source),
            target=self.output.at(0, UINT8).advance(self.target_offset + first * across.target),
            outer=self.outer.at(),
            outer_count=self.outer_count,
            first_row=rows.start,
            stop_row=rows.stop,
            height=self.down.size,
            source_pitch=self.down.source,
            target_pitch=self.down.target,
            width=stop - first,
            source_step=across.source,
            target_step=across.target,
            run=self.run,
            mask=self.mask,
        )


class Interleave(Step):
    """Takes a unit of 1, 2 or 4 bytes from each source in turn. Its rows are those rounds."""

    kind = "copy"
    row_multiple = 16

    def __init__(self, sources: list[Tensor], output: Tensor, unit: int) -> None:
        super().__init__(sources, output)
        self.word = np.dtype(f"u{unit}")
        self.rows = sources[0].nbytes // unit
        self.cycles = output.nbytes / 8

    def calls(self, rows: range, columns: range) -> Iterator[Call]:
        count = len(self.inputs)
        sources = {
            f"source{number}": source.at(0, self.word).advance(rows.start)
            for number, source in enumerate(self.inputs)
        }
        yield kernel("copying.interleave_sources", count=count)(
            **sources,
            target=self.output.at(0, self.word).advance(rows.start * count),
            rows=len(rows),
        )
