"""GATHER and GATHER_ND."""

import numpy as np

from ..core.elements import INT16
from ..core.errors import require
from ..core.model import Array, Node, Tensor
from ..core.operands import (
    INDEX_TYPES,
    MOVABLE_TYPES,
    as_sizes,
    require_indices,
    require_type_kept,
    resolve_axis,
)
from ..core.registry import Operator, register
from ..core.sizes import Shape
from ..core.step import Step
from ..core.tiers import Target
from ..steps.pick import OUT_OF_RANGE, Pick


class _Gathering(Operator):
    types = MOVABLE_TYPES
    arity = (2, 2)
    notes = "An index out of range raises"

    def check(self, node: Node) -> None:
        require_type_kept(node)
        require_indices(node.inputs[1], types=(INT16, *INDEX_TYPES))


def _require_known_indices_inside(indices: Tensor, sizes: Shape) -> None:
    if indices.data is not None and indices.data.size:
        greatest = indices.data.reshape(-1, len(sizes)).max(axis=0).tolist()
        inside = all(index < size for index, size in zip(greatest, sizes))
        require(inside and indices.data.min() >= 0, OUT_OF_RANGE)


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

    def fold_sizes(self, node: Node) -> list[Array] | None:
        (source, indices), (axis, batch_rank) = node.inputs, self._axes(node)
        if batch_rank or indices.data is None:
            return None
        return [np.array(as_sizes(source).take(indices.data, axis), object)]

    def lower(self, node: Node, target: Target) -> list[Step]:
        (source, indices), (axis, batch_rank) = node.inputs, self._axes(node)
        return [Pick(source, indices, node.output, range(axis, axis + 1), batch_rank)]


class GatherNd(_Gathering):
    def shapes(self, node: Node) -> list[Shape]:
        source, indices = node.inputs
        require(source.rank and indices.rank, "an input is a scalar")
        depth = int(indices.shape[-1])
        require(depth <= source.rank, "it has more indices than its input has dimensions")
        _require_known_indices_inside(indices, source.shape[:depth])
        return [(*indices.shape[:-1], *source.shape[depth:])]

    def lower(self, node: Node, target: Target) -> list[Step]:
        source, indices = node.inputs
        return [Pick(source, indices, node.output, range(indices.shape[-1]))]


register(Gather("GATHER", 36, 7), GatherNd("GATHER_ND", 107, 5))
