"""The partitions that do not pay, in a graph that declined nodes have cut into many.

XNNPACK may well run the nodes between them. Each of ours then splits its graph too, and stands in
the way of what it would have fused or done in place.
"""

from __future__ import annotations

from collections.abc import Mapping

from ...ops.builtins import operator_of
from ...ops.core.elements import FLOAT32
from ...ops.core.node import Node
from ...ops.registry.traits import Trait
from .runtime_updates import Preview

REASON = "it lies between the runtime's nodes, and has too little work to pay for that"
_FEW_PARTITIONS = 4
_LEAST_WORK = 2048  # multiply-adds, which take about as long as entering a partition


def idle_nodes(claimed: Mapping[int, list[Node]], preview: Preview) -> list[int]:
    """`claimed` has what stands for each node, with the shapes of its trial."""
    pieces = [indices for indices, _ in preview([*claimed])] if claimed else []
    idle = []
    for indices in pieces if len(pieces) > _FEW_PARTITIONS else ():
        running = [node for at in indices for node in claimed[at] if not node.output.is_constant]
        if sum(map(_work, running)) < _LEAST_WORK:  # other partitions may need what it folds
            idle += [node.index for node in running]
    return idle


def _work(node: Node) -> int:
    """It is enough for any node that computes in integers, has state, or may grow."""
    operator, output = operator_of(node), node.output
    is_clamp = Trait.CLAMP in operator.traits and output.dtype == FLOAT32
    if is_clamp or Trait.RESHAPE in operator.traits:
        return 0
    varying = [tensor for tensor in (*node.inputs, *node.outputs) if not tensor.is_constant]
    is_fixed_float = all(
        tensor.dtype == FLOAT32 and not tensor.facts.is_resizable for tensor in varying
    )
    if not is_fixed_float or operator.state_inputs or Trait.CONTROL_FLOW in operator.traits:
        return _LEAST_WORK
    weights = max((tensor.size for tensor in node.inputs if tensor.is_constant), default=0)
    channels = max((1, *output.shape[-1:]))
    return int(max(tensor.size for tensor in varying) * max(weights // channels, 1))
