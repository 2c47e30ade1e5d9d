"""Rewrites of a partition's nodes, once their shapes are known."""

from __future__ import annotations

from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple

from ..ops.core.model import BYTES, Array, Node, Tensor
from ..ops.core.registry import Operator, operators
from ..ops.steps.lookup import TABLE, every_value
from .builder import Evaluate


def operator_of(node: Node) -> Operator:
    return TABLE if node.name == TABLE.name else operators()[node.name]


def prune(nodes: list[Node], outputs: list[Tensor]) -> list[Node]:
    """Drop the nodes that were folded to constants, or whose results nothing reads."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if any(tensor in needed and tensor.data is None for tensor in node.outputs):
            kept.append(node)
            needed.update(node.inputs)
    return kept[::-1]


def absorb_borders(nodes: list[Node]) -> None:
    """Let a window read the input of a PAD. The PAD stays if something else reads it."""
    producers = {tensor: node for node in nodes for tensor in node.outputs}
    for node in nodes:
        pad = producers.get(node.inputs[0])
        border = pad and operator_of(pad).zero_border(pad)
        if pad and border and pad.inputs[0].size and operator_of(node).accepts_border(node):
            node.operands = [pad.inputs[0], *node.operands[1:]]
            node.border = border
            node.absorbed += (pad.index,)


class _Function(NamedTuple):
    """A tensor as a function of one 8-bit tensor."""

    root: Tensor
    values: Array  # for `every_value(root)`


def tabulate(nodes: list[Node], outputs: list[Tensor], evaluate: Evaluate) -> list[Node]:
    """Replace by a table each 8-bit result that is an elementwise function of one 8-bit tensor.

    The entries come from running the chain's own kernels, so every rounding on the way is kept.
    """
    functions: dict[Tensor, _Function] = {}
    composed: dict[Tensor, Node] = {}
    rewritten = []
    for node in nodes:
        function = _compose(node, functions, evaluate)
        if function:
            functions[node.output], composed[node.output] = function, node
            if node.output.dtype in BYTES:
                options = SimpleNamespace(table=function.values)
                node = Node(node.index, TABLE.name, 1, [function.root], node.outputs, options)
        rewritten.append(node)

    rewritten = prune(rewritten, outputs)
    for node in rewritten:  # for reports: the first table that needs a pruned node stands for it
        own = composed.pop(node.output, None)
        pending = list(own.inputs) if own and node.name == TABLE.name else []
        absorbed = []
        while pending:
            if source := composed.pop(pending.pop(), None):
                absorbed.append(source.index)
                pending += source.inputs
        node.absorbed += tuple(sorted(absorbed))
    return rewritten


def _compose(
    node: Node, functions: dict[Tensor, _Function], evaluate: Evaluate
) -> _Function | None:
    operator = operator_of(node)
    if not operator.elementwise:
        return None
    operands: list[Tensor | None] = []
    roots = set()
    for tensor in node.inputs:
        if tensor.data is not None and tensor.size == 1:
            operands.append(replace(tensor, shape=(1,), data=tensor.data.reshape(1)))
            continue
        if tensor not in functions and (tensor.dtype not in BYTES or tensor.data is not None):
            return None
        function = functions.get(tensor) or _Function(tensor, every_value(tensor))
        operands.append(replace(tensor, shape=(256,), data=function.values))
        roots.add(function.root)
    if len(roots) != 1:
        return None
    sample = replace(node, operands=operands, outputs=[replace(node.output, shape=(256,))])
    values = operator.fold(sample) or evaluate(sample)
    return _Function(roots.pop(), values[0]) if values else None
