"""Fuse SiLU on int16, which has too many values for a lookup table."""

from __future__ import annotations

from ...ops.builtins import operator_of
from ...ops.compute.elementwise import int16_formulas
from ...ops.compute.elementwise.step import Formula, map_elements
from ...ops.core.elements import INT16
from ...ops.core.node import Node
from ...ops.registry.operator import Internal
from ..ir.graph import Graph
from .context import Context


def fuse_silu(graph: Graph, context: Context) -> None:
    """Make x * logistic(x) one node. That reads x once, so it can be a post-op of x's producer."""
    replacements: dict[Node, list[Node]] = {}
    for gate in graph.nodes:
        if gate.name != "LOGISTIC" or gate.output.dtype != INT16:
            continue
        source, multiply = gate.inputs[0], graph.sole_consumer(gate.output)
        if not (multiply and multiply.name == "MUL" and multiply.output.dtype == INT16):
            continue
        if source in multiply.inputs:
            logistic = int16_formulas.logistic(gate)
            product = operator_of(multiply).formula(multiply)
            arguments = logistic.arguments | product.arguments
            formula = Formula("quantized_swish", arguments, logistic.cycles + product.cycles)
            fused = SILU.replacing([gate, multiply], [source], multiply.outputs, formula=formula)
            replacements |= {gate: [], multiply: [fused]}
    graph.replace(replacements)


# A SILU node stands for a LOGISTIC, and the MUL of its input by its result.
SILU = Internal(
    "SILU",
    lambda node, target: map_elements(node.options.formula, node.inputs, node.output, target),
)
