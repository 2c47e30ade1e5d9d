"""Copy nodes onto fresh tensors, which shape inference and rewrites are then free to change."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ...ops.builtins import traits_of
from ...ops.compute.copy.move import Move
from ...ops.core.node import Body, Node
from ...ops.core.tensor import Memo, Tensor
from ...ops.registry.operator import Internal
from ...ops.registry.traits import Trait

_IDENTITY = Internal("IDENTITY", lambda node, _: [Move(node.inputs[0], node.output)])


class Copies(dict[Tensor, Tensor]):
    """A map from each tensor to its copy, which is made on demand. Constants are not copied."""

    def __missing__(self, tensor: Tensor) -> Tensor:
        copy = self[tensor] = tensor if tensor.is_constant else tensor.copy()
        return copy

    def of(self, node: Node) -> Node:
        return Node(
            node.index,
            node.name,
            node.version,
            [tensor and self[tensor] for tensor in node.operands],
            [self[tensor] for tensor in node.outputs],
            node.options,
            memo=node.memo,
            intermediates=node.intermediates,
        )


def copy_nodes(nodes: Iterable[Node]) -> tuple[list[Node], Copies]:
    copies = Copies()
    return [*map(copies.of, nodes)], copies


def applied(body: Body, inputs: Sequence[Tensor]) -> Body:
    """Return a copy of a body that reads the given tensors, without the casts that do nothing."""
    copies = Copies(zip(body.inputs, inputs, strict=True))
    nodes = []
    for node in body.nodes:
        if _changes_nothing(node):
            copies[node.output] = copies[node.inputs[0]]
        else:  # The memo is new, since what was derived from other constants would not suit these.
            nodes.append(replace(copies.of(node), memo=Memo()))
    return Body(nodes, [*inputs], [copies[tensor] for tensor in body.outputs])


def _changes_nothing(node: Node) -> bool:
    kinds = {(t.dtype, t.quantization.key, t.defect) for t in node.inputs + node.outputs}
    is_cast = Trait.CAST in traits_of(node) and len(node.inputs) == len(node.outputs) == 1
    return is_cast and len(kinds) == 1


def identity(source: Node, value: Tensor, output: Tensor) -> Node:
    """Return a node that copies the value's bytes. An alias usually makes that free."""
    return _IDENTITY.replacing([source], [value], [output])
