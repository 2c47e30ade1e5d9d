"""Keep a constant behind a DEQUANTIZE as it is stored, if all its consumers can read it so."""

from __future__ import annotations

from collections.abc import Callable

from ...ops.builtins import operators
from ...ops.core.node import Node
from ...ops.core.tensor import Dequantized, Memo, Tensor

# A smaller constant is simply folded, since it would save little memory. This is an estimate.
_MIN_ELEMENTS = 1024


def staying_compressed(nodes: list[Node], outputs: Callable[[], set[int]]) -> set[Tensor]:
    """Return the results of the DEQUANTIZE nodes that need not run.

    `outputs` returns the indices of the subgraph's outputs.
    """
    stored = {
        node.output: node.inputs[0]
        for node in nodes
        if node.name == "DEQUANTIZE" and node.outputs and node.inputs
        if node.inputs[0].is_constant and node.inputs[0].size >= _MIN_ELEMENTS
    }
    if not stored:
        return set()
    for node in nodes:
        operator = operators().get(node.name)
        for position, tensor in enumerate(node.inputs):
            if tensor in stored and not (
                operator and operator.reads_compressed(node, position, stored[tensor])
            ):
                del stored[tensor]
    output_indices = outputs() if stored else set()
    return {tensor for tensor in stored if tensor.index not in output_indices}


def keep_compressed(node: Node) -> None:
    """Make the output of a DEQUANTIZE a constant that refers to the stored integers."""
    source, output = node.inputs[0], node.output
    output.content = Dequantized(source, memo=source.once("dequantized", Memo))
