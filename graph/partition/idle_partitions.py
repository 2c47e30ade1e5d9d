"""Find the partitions that do not pay, in a graph that declined nodes have cut into many.

XNNPACK may well run the nodes between them. Each of our partitions then splits its graph too, and
prevents what it would have fused or done in place. Partitions that only reshaped or clamped have
made a program two to five times slower.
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
# So many multiply-adds take about as long as entering a partition. Both limits are estimates.
_MIN_WORK = 2048


def idle_nodes(claimed: Mapping[int, list[Node]], preview: Preview) -> list[int]:
    """Return the indices of the nodes to leave to the runtime after all.

    `claimed` maps each accepted node's index to the nodes that run for it, with their stored
    shapes.
    """
    pieces = [indices for indices, _ in preview([*claimed])] if claimed else []
    if len(pieces) <= _FEW_PARTITIONS:
        return []
    idle = []
    for indices in pieces:
        running = [node for at in indices for node in claimed[at] if not node.output.is_constant]
        # Its folded nodes stay ours, since other partitions may need their constants.
        if sum(map(_work, running)) < _MIN_WORK:
            idle += [node.index for node in running]
    return idle


def _work(node: Node) -> int:
    """Estimate a node's multiply-adds. One that has integers or state, or may grow, always pays."""
    operator, output = operator_of(node), node.output
    is_clamp = Trait.CLAMP in operator.traits and output.dtype == FLOAT32
    if is_clamp or Trait.RESHAPE in operator.traits:
        return 0
    activations = [tensor for tensor in (*node.inputs, *node.outputs) if not tensor.is_constant]
    is_fixed_float = all(
        tensor.dtype == FLOAT32 and not tensor.facts.is_resizable for tensor in activations
    )
    if not is_fixed_float or operator.state_inputs or Trait.CONTROL_FLOW in operator.traits:
        return _MIN_WORK
    weight_count = max((tensor.size for tensor in node.inputs if tensor.is_constant), default=0)
    channels = max((1, *output.shape[-1:]))
    return int(max(tensor.size for tensor in activations) * max(weight_count // channels, 1))
