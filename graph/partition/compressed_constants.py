"""Constants behind a DEQUANTIZE, which stay as they are stored if all their readers can do that."""

from __future__ import annotations

from collections.abc import Callable

from ...ops.builtins import operators
from ...ops.core.node import Node
from ...ops.core.tensor import Dequantized, Memo, Tensor

_FEWEST_ELEMENTS = 1024  # a smaller one is simply folded


def staying_compressed(nodes: list[Node], outputs: Callable[[], set[int]]) -> set[Tensor]:
    """The results of the DEQUANTIZE nodes that need not run. `outputs` gives the subgraph's."""
    stored = {
        node.output: node.inputs[0]
        for node in nodes
        if node.name == "DEQUANTIZE" and node.outputs and node.inputs
        if node.inputs[0].is_constant and node.inputs[0].size >= _FEWEST_ELEMENTS
    }
    for node in nodes if stored else ():
        operator = operators().get(node.name)
        for position, tensor in enumerate(node.inputs):
            if tensor in stored and not (
                operator and operator.reads_compressed(node, position, stored[tensor])
            ):
                del stored[tensor]
    output_indices = outputs() if stored else set()
    return {tensor for tensor in stored if tensor.index not in output_indices}


def keep_compressed(node: Node) -> None:
    source, output = node.inputs[0], node.output
    output.content = Dequantized(source, memo=source.once("dequantized", Memo))
