"""The six comparisons, and the logic and selections that read their results."""

from __future__ import annotations

import numpy as np

from ..core.elements import BOOL, BYTES, FLOAT32, INT32, INT64
from ..core.errors import require
from ..core.model import Array, Node
from ..core.operands import as_sizes
from ..core.registry import Operator, register, require_same_type
from ..core.sizes import Shape, is_one, surely
from ..core.step import Step
from ..core.tiers import Target
from ..steps.mapping import Formula, broadcast_shape, map_elements
from .arithmetic import Binary


class Comparison(Binary):
    types = (FLOAT32, INT32, INT64)

    def check(self, node: Node) -> None:
        require_same_type(*node.inputs)
        require(node.output.dtype == BOOL, "its output is not bool")


class Logical(Binary):
    types = (BOOL,)


class Select(Operator):
    types = (FLOAT32, *BYTES, INT32, INT64, BOOL)
    typed_input = 1
    arity = (3, 3)
    elementwise = True
    notes = "Broadcasts"

    def check(self, node: Node) -> None:
        condition, *choices = node.inputs
        require(condition.dtype == BOOL, "its condition is not bool")
        require_same_type(*choices, node.output)

    def aligned_shapes(self, node: Node) -> list[Shape]:
        return [tensor.shape for tensor in node.inputs]

    def _shapes_of_operands(self, node: Node) -> list[Shape]:
        return [()] * 3 if is_one(node.output.size) else self.aligned_shapes(node)

    def shapes(self, node: Node) -> list[Shape]:
        if all(surely(tensor.size == 1) for tensor in (*node.inputs, node.output)):
            return [node.output.shape]  # the runtime keeps the stored rank
        return [broadcast_shape(*self.aligned_shapes(node))]

    def fold_sizes(self, node: Node) -> list[Array] | None:
        operands = zip(node.inputs, self._shapes_of_operands(node))
        condition, *choices = (as_sizes(tensor).reshape(shape) for tensor, shape in operands)
        return [np.where(condition.astype(BOOL), *choices)]

    def lower(self, node: Node, target: Target) -> list[Step]:
        shapes = self._shapes_of_operands(node)
        return map_elements(Formula("select", {}), node.inputs, node.output, target, shapes)


class SelectRows(Select):
    notes = "The condition has the inputs' shape, or their first dimension alone, or is a scalar"

    def aligned_shapes(self, node: Node) -> list[Shape]:
        condition, first, second = super().aligned_shapes(node)
        require(
            first == second and condition in (first, first[:1], ()),
            "the shapes of its inputs do not match",
        )
        return [condition + (1,) * (len(first) - len(condition)), first, second]


register(
    Comparison("EQUAL", 71, 2, "equal"),
    Comparison("NOT_EQUAL", 72, 2, "not_equal"),
    Comparison("LESS", 58, 2, "less"),
    Comparison("LESS_EQUAL", 63, 2, "less_equal"),
    Comparison("GREATER", 61, 2, "greater"),
    Comparison("GREATER_EQUAL", 62, 2, "greater_equal"),
    Logical("LOGICAL_AND", 86, 1, "logical_and"),
    Logical("LOGICAL_OR", 84, 1, "logical_or"),
    SelectRows("SELECT", 64, 4),
    Select("SELECT_V2", 123, 2),
)
