"""Lower nodes to steps, by asking each node's operator, and add the steps that end a partition.

Those store what no node's own steps do: the outputs that were folded, and the new values of state.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from ...ops.builtins import operator_of
from ...ops.compute.copy.move import Move
from ...ops.compute.copy.update import WriteBack
from ...ops.compute.step import Step
from ...ops.core.node import Node
from ...ops.core.tensor import Tensor
from ...ops.registry.scan import SCAN
from ...ops.target.tiers import Target
from ..ir.graph import Graph
from ..schedule.loops import lower_scan
from .context import Blaming, Context, VariableUpdate


def lower_graph(
    graph: Graph, context: Context, lower_body: Callable[[Graph], list[Step]]
) -> list[Step]:
    """Return the steps of all nodes. `lower_body` takes a loop's body through the same passes."""
    steps = []
    for node in graph.nodes:
        if node.name == SCAN.name:
            for scan in node.options.scans:  # A loop has one scan, and an IF one for each branch.
                steps += _attributed(lower_scan(scan, lower_body), node)
        else:
            # A node that multiplies in 16-bit floats has a target with that Dot.
            target = context.node_targets.get(node, context.target)
            # An algorithm that is forced everywhere outranks a tuned one.
            if node.index in context.algorithms and not target.algorithm:
                target = target._replace(algorithm=context.algorithms[node.index])
            steps += lower(node, target)
    return steps


def lower(node: Node, target: Target) -> list[Step]:
    """Return the steps that compute one node's outputs."""
    if not any(tensor.size for tensor in node.outputs):
        return []
    with Blaming(node):
        return _attributed(operator_of(node).lower(node, target), node)


def store_results(
    outputs: Sequence[Tensor], updates: Sequence[VariableUpdate]
) -> tuple[list[Step], list[Tensor]]:
    """Return the steps that end a partition, and the tensors that are the runtime's outputs.

    The steps copy each folded output into the runtime's memory, and store each variable's value.
    """
    steps: list[Step] = []
    results = []
    for output in outputs:
        if output.is_known:
            # A folded output is a constant. The runtime's buffer for it needs a tensor that has the
            # same index and no value, so that a step can write it.
            buffer = replace(output, content=None)
            steps.append(Move(output, buffer))
            results.append(buffer)
        else:
            results.append(output)
    for variable, value, node in updates:
        steps += _attributed([WriteBack(value, variable)], node)
    return steps, results


def _attributed(steps: list[Step], node: Node) -> list[Step]:
    """Record in each step which of the model's nodes it stands for, for reports and errors."""
    for step in steps:
        step.nodes = [*node.absorbed, node.index]
    return steps
