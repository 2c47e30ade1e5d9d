"""GATHER and GATHER_ND."""

import math
from collections.abc import Iterator

import numpy as np

from .model import INT16, INT64, UINT8, Node, Shape, Tensor, constant, require
from .operands import INDEX_TYPES, MOVABLE_TYPES, require_indices, require_type_kept, resolve_axis
from .registry import Operator, register
from .step import Block, Call, Step, chunks, kernel
from .strided import run_settings
from .tiers import Target

_OUT_OF_RANGE = "an index is out of range"
_BAND_BYTES = 32 << 10


class Pick(Step):
    """Indexes the source's `axes`. Each of its first `batch_rank` axes has indices of its own.

    Its rows are the runs that the indices pick.
    """

    kind = "gather"
    takes_epilogue = True

    def __init__(
        self, source: Tensor, indices: Tensor, output: Tensor, axes: range, batch_rank: int = 0
    ) -> None:
        super().__init__([source, indices], output)
        shape, self.itemsize = source.shape, source.dtype.itemsize
        self.index_type, self.depth = indices.dtype, len(axes)
        self.sizes = constant(np.array(shape[axes.start : axes.stop], INT64))
        self.length, slabs = math.prod(shape[axes.stop :]), math.prod(shape[: axes.start])
        self.slab_bytes = source.nbytes // slabs
        self.slabs_in_batch = math.prod(shape[batch_rank : axes.start])
        self.rows = output.size // self.length
        self.count = self.rows // slabs
        self.cycles = self.rows * (2 + self.depth) + output.nbytes / 16
        self.failure = _OUT_OF_RANGE if indices.data is None else ""

    def calls(self, rows: range, columns: range) -> Iterator[Call]:
        run = self.length * self.itemsize
        for band in chunks(rows, _BAND_BYTES // run) if self.epilogue else [rows]:
            yield kernel("copying.gather", depth=self.depth, **run_settings(run))(
                source=self.inputs[0].at(0, UINT8),
                indices=self.inputs[1].at(0, self.index_type),
                target=self.output.at(0, UINT8),
                sizes=self.sizes.at(),
                first_row=band.start,
                stop_row=band.stop,
                count=self.count,
                slab_bytes=self.slab_bytes,
                slabs_in_batch=self.slabs_in_batch,
                run=run,
            )
            yield from self.finish(
                Block(band.start * self.length, len(band), self.length, self.length)
            )


class _Gathering(Operator):
    types = MOVABLE_TYPES
    arity = (2, 2)
    notes = "An index out of range raises"

    def check(self, node: Node) -> None:
        require_type_kept(node)
        require_indices(node.inputs[1], types=(INT16, *INDEX_TYPES))


def _require_known_indices_inside(indices: Tensor, sizes: Shape) -> None:
    if indices.data is not None:
        require(np.all((indices.data >= 0) & (indices.data < np.array(sizes))), _OUT_OF_RANGE)


class Gather(_Gathering):
    options = (("axis", "i4"), ("batch_rank", "i4"))

    def _axes(self, node: Node) -> tuple[int, int]:
        source, indices = node.inputs
        axis, batch_rank = resolve_axis(node.options.axis, source.rank), node.options.batch_rank
        batch_rank += indices.rank if batch_rank < 0 else 0
        require(
            0 <= batch_rank <= axis and source.shape[:batch_rank] == indices.shape[:batch_rank],
            "its batch dimensions do not match",
        )
        return axis, batch_rank

    def shapes(self, node: Node) -> list[Shape]:
        (source, indices), (axis, batch_rank) = node.inputs, self._axes(node)
        _require_known_indices_inside(indices, source.shape[axis : axis + 1])
        return [(*source.shape[:axis], *indices.shape[batch_rank:], *source.shape[axis + 1 :])]

    def lower(self, node: Node, target: Target) -> list[Step]:
        (source, indices), (axis, batch_rank) = node.inputs, self._axes(node)
        return [Pick(source, indices, node.output, range(axis, axis + 1), batch_rank)]


class GatherNd(_Gathering):
    def shapes(self, node: Node) -> list[Shape]:
        source, indices = node.inputs
        require(source.rank and indices.rank, "an input is a scalar")
        depth = indices.shape[-1]
        require(depth <= source.rank, "it has more indices than its input has dimensions")
        _require_known_indices_inside(indices, source.shape[:depth])
        return [(*indices.shape[:-1], *source.shape[depth:])]

    def lower(self, node: Node, target: Target) -> list[Step]:
        source, indices = node.inputs
        return [Pick(source, indices, node.output, range(indices.shape[-1]))]


register(Gather("GATHER", 36, 7), GatherNd("GATHER_ND", 107, 5))
