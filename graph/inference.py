"""The shapes of a node's outputs, and their values if those can be known before a run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..ops.core.elements import BOOL, limits
from ..ops.core.errors import Unsupported, require
from ..ops.core.model import MAX_RANK, Array, Memo, Node, Tensor
from ..ops.core.operands import INDEX_TYPES
from ..ops.core.registry import Operator, operators
from ..ops.core.sizes import Shape, product, remembered, varies

_MOST_ELEMENTS = 2**31 - 1  # the runtime's kernels count them in an int
# A constant may grow to this many elements by folding. A larger one is computed at each run, or
# a tiny model could take any amount of time and memory just to be looked at.
_MAX_FOLDED_SIZE = 2**20
_MOST_SIZES = 64  # in a tensor that is worked out as Sizes

# Runs our kernels on a node whose inputs are all known. Gives None if a kernel reports a failure.
Evaluate = Callable[[Node], "list[Array] | None"]


def has_kernels(node: Node, operator: Operator) -> bool:
    return node.inputs[operator.typed_input].dtype in operator.types


def value_inputs(node: Node) -> list[Tensor]:
    """The inputs whose values planning reads."""
    operator, inputs = operators()[node.name], node.inputs
    if not has_kernels(node, operator):
        return inputs
    return [inputs[at] for at in operator.value_inputs if at < len(inputs)]


def needed_values(nodes: list[Node]) -> set[Tensor]:
    """The tensors whose values decide some shape."""
    needed: set[Tensor] = set()
    for node in reversed(nodes):
        needed.update(value_inputs(node))
        if needed.intersection(node.outputs) and not operators()[node.name].reads_only_shapes:
            needed.update(node.inputs)
    return needed


def require_within_limits(tensor: Tensor, shape: Shape) -> None:
    if excess := beyond_limits(shape):
        raise Unsupported(f"tensor {tensor.name!r} has {excess}")


@remembered
def beyond_limits(shape: Shape) -> str:
    if len(shape) > MAX_RANK:
        return f"more than {MAX_RANK} dimensions"
    if any(size < 0 for size in shape):
        return "a negative size"
    return "2**31 elements or more" if product(shape) > _MOST_ELEMENTS else ""


def infer_shapes(node: Node) -> None:
    operator = operators()[node.name]
    for position in operator.fixed_inputs:
        if (tensor := node.optional(position)) and tensor.data is None:
            tensor.shape = tuple(map(int, tensor.shape))
    shapes = operator.shapes(node)
    require(len(shapes) == len(node.outputs), "its outputs are not the expected ones")
    for tensor, shape in zip(node.outputs, shapes):
        require_within_limits(tensor, shape)
        # A plan holds for empty tensors or for others, so no variable dimension is ever 0.
        tensor.shape = tuple([size or 0 for size in shape]) if varies(*shape) else shape


def fold(node: Node, evaluate: Evaluate, needed: bool = False) -> None:
    """Give the outputs their values, if the inputs' are known.

    What follows from variable sizes by anything but integer arithmetic waits for the run, unless
    it is `needed`. Then those sizes are pinned.
    """
    operator = operators()[node.name]
    if not (operator.reads_only_shapes or all(tensor.is_known for tensor in node.inputs)):
        return
    if _fold_sizes(node, operator):
        return
    require(has_kernels(node, operator), "its inputs are too many or too large to be sizes")
    variable = any(t.data is None or varies(*t.shape) for t in node.inputs)
    if variable or any(varies(*tensor.shape) for tensor in node.outputs):
        if not needed:
            return
        for tensor in node.outputs:
            tensor.shape = tuple(map(int, tensor.shape))
        node = replace(node, operands=[t and t.holding(t.value) for t in node.operands])
    given = sum(tensor.size for tensor in set(node.inputs))
    if sum(tensor.size for tensor in node.outputs) <= max(given, _MAX_FOLDED_SIZE):
        for tensor, value in zip(node.outputs, operator.fold(node) or evaluate(node) or ()):
            tensor.data, tensor.memo = value.reshape(tensor.shape), Memo()


def _fold_sizes(node: Node, operator: Operator) -> bool:
    def holds_sizes(tensor: Tensor) -> bool:
        few = not varies(*tensor.shape) and tensor.size <= _MOST_SIZES
        return bool(few and tensor.dtype in (*INDEX_TYPES, BOOL))

    if not (operator.reads_only_shapes or all(map(holds_sizes, node.inputs + node.outputs))):
        return False
    results = [np.array(values, object) for values in operator.fold_sizes(node) or ()]
    for tensor, sizes in zip(node.outputs, results):
        low, high = limits(tensor.dtype)
        if not all(low <= size <= high for size in sizes.flat):
            return False
    for tensor, sizes in zip(node.outputs, results):
        set_sizes(tensor, sizes)
    return bool(results)


def set_sizes(tensor: Tensor, sizes: Array) -> None:
    if varies(*sizes.flat):
        tensor.sizes = sizes.reshape(tensor.shape)
    else:
        tensor.data, tensor.memo = sizes.astype(tensor.dtype).reshape(tensor.shape), Memo()
