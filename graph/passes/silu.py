"""SiLU on 16 bits, which have too many values for a table."""

from __future__ import annotations

from ...ops.builtins import operator_of
from ...ops.compute.elementwise import int16_formulas
from ...ops.compute.elementwise.step import Formula, map_elements
from ...ops.core.elements import INT16
from ...ops.core.node import Node
from ...ops.core.tensor import Tensor
from ...ops.registry.operator import Internal
from ..ir.patterns import count_readers, prune


def fuse_silu(nodes: list[Node], outputs: list[Tensor]) -> list[Node]:
    """As one node, x * logistic(x) reads x once, and so can be a pass of its producer."""
    gates = {n.output: n for n in nodes if n.name == "LOGISTIC" and n.output.dtype == INT16}
    if not gates:
        return nodes
    readers = count_readers(nodes, outputs)

    def joined(node: Node) -> Node:
        if node.name != "MUL" or node.output.dtype != INT16:
            return node
        for source, gated in node.inputs, node.inputs[::-1]:
            if (gate := gates.get(gated)) and gate.inputs[0] is source and readers[gated] == 1:
                first, then = int16_formulas.logistic(gate), operator_of(node).formula(node)
                arguments, cycles = first.arguments | then.arguments, first.cycles + then.cycles
                formula = Formula("quantized_swish", arguments, cycles)
                return SILU.replacing([gate, node], [source], node.outputs, formula=formula)
        return node

    return prune(list(map(joined, nodes)), outputs)


# It stands for a LOGISTIC, and the MUL of its input by its result.
SILU = Internal(
    "SILU",
    lambda node, target: map_elements(node.options.formula, node.inputs, node.output, target),
)
