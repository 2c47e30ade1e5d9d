"""The shapes of a node's outputs, and the values that those depend on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ...ops.builtins import operators, traits_of
from ...ops.core.elements import BOOL
from ...ops.core.errors import Unsupported, require
from ...ops.core.node import Node
from ...ops.core.sizes import Shape, memoized, product, varies
from ...ops.core.tensor import MAX_RANK, Tensor
from ...ops.registry.operands import INDEX_TYPES
from ...ops.registry.operator import Operator
from ...ops.registry.traits import Trait

_MOST_ELEMENTS = 2**31 - 1  # the runtime's kernels count them in an int
_MOST_SIZES = 64  # in a tensor that is worked out as Sizes
# In the memo of a WHILE or an IF: the positions of the inputs whose values its trial could read.
KNOWN_INPUTS = "known inputs"


def has_kernels(node: Node, operator: Operator) -> bool:
    return node.inputs[operator.typed_input].dtype in operator.types


def holds_sizes(tensor: Tensor) -> bool:
    few = not varies(*tensor.shape) and tensor.size <= _MOST_SIZES
    return bool(few and tensor.dtype in (*INDEX_TYPES, BOOL))


def value_inputs(node: Node) -> list[Tensor]:
    """The inputs whose values planning reads."""
    operator, inputs = operators()[node.name], node.inputs
    if not has_kernels(node, operator):
        return inputs
    if Trait.CONTROL_FLOW in operator.traits:
        positions = node.memo.get(KNOWN_INPUTS, range(len(inputs)))
        return [inputs[at] for at in positions if holds_sizes(inputs[at])]
    return [inputs[at] for at in operator.value_inputs if at < len(inputs)]


def needed_values(nodes: Sequence[Node], wanted: Iterable[Tensor] = ()) -> set[Tensor]:
    """The tensors whose values decide some shape, or one of those that are `wanted`."""
    needed = set(wanted)
    for node in reversed(nodes):
        needed.update(value_inputs(node))
        if needed.intersection(node.outputs) and Trait.READS_ONLY_SHAPES not in traits_of(node):
            needed.update(node.inputs)
    return needed


def require_within_limits(tensor: Tensor, shape: Shape) -> None:
    if excess := beyond_limits(shape):
        raise Unsupported(f"tensor {tensor.name!r} has {excess}")


@memoized
def beyond_limits(shape: Shape) -> str:
    if len(shape) > MAX_RANK:
        return f"more than {MAX_RANK} dimensions"
    if any(size < 0 for size in shape):
        return "a negative size"
    return "2**31 elements or more" if product(shape) > _MOST_ELEMENTS else ""


def infer_shapes(node: Node) -> None:
    operator = operators()[node.name]
    for position in operator.fixed_inputs:
        if (tensor := node.optional(position)) and not tensor.is_constant:
            tensor.shape = tuple(map(int, tensor.shape))
    shapes = operator.shapes(node)
    require(len(shapes) == len(node.outputs), "its outputs are not the expected ones")
    for tensor, shape in zip(node.outputs, shapes):
        require_within_limits(tensor, shape)
        # A plan holds for empty tensors or for others, so no variable dimension is ever 0.
        tensor.shape = tuple([size or 0 for size in shape]) if varies(*shape) else shape
