"""The graph that node passes work on: nodes in execution order, with use-def chains.

The chains live here and not in the nodes or tensors. That leaves those free of reference cycles,
so that weights are freed as soon as the last node that reads them is.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from ...ops.core.node import Node
from ...ops.core.tensor import Tensor


class Graph:
    """A pass reads the graph, collects its changes, and hands them all to `replace`.

    The chains are built when they are first asked for after a change. So a pass takes linear time
    however many nodes it replaces, and one that replaces nothing costs the next pass nothing.
    """

    def __init__(
        self,
        nodes: Iterable[Node],
        outputs: Iterable[Tensor] = (),
        inputs: Collection[Tensor] | None = None,
    ) -> None:
        """If `inputs` is None, any tensor that no node produces is taken to be an input."""
        self.inputs = inputs
        self.reset(nodes, outputs)

    def reset(self, nodes: Iterable[Node], outputs: Iterable[Tensor]) -> None:
        """Replace all the nodes and outputs."""
        self.nodes: Sequence[Node] = tuple(nodes)
        self.outputs: Sequence[Tensor] = tuple(outputs)
        self._output_counts = Counter(self.outputs)
        self._producers: dict[Tensor, Node] | None = None
        self._consumers: dict[Tensor, list[Node]] | None = None
        self._is_pruned = False

    def replace(self, replacements: Mapping[Node, Sequence[Node]]) -> None:
        """Put any number of new nodes, or none, in the place of each of some nodes."""
        if replacements:
            nodes = [new for node in self.nodes for new in replacements.get(node, (node,))]
            self.reset(nodes, self.outputs)

    def prune(self) -> None:
        """Drop the nodes that were folded, or that no output depends on."""
        if not self._is_pruned:
            live = live_nodes(self.nodes, self.outputs)
            if len(live) < len(self.nodes):
                self.reset(live, self.outputs)
            self._is_pruned = True

    @property
    def producers(self) -> Mapping[Tensor, Node]:
        """The node that computes each tensor. Inputs and constants have none."""
        if self._producers is None:
            self._producers = {tensor: node for node in self.nodes for tensor in node.outputs}
        return self._producers

    def producer(self, tensor: Tensor) -> Node | None:
        return self.producers.get(tensor)

    def consumers(self, tensor: Tensor) -> Sequence[Node]:
        """Return the nodes that read the tensor, in order, and once for each time they read it."""
        if self._consumers is None:
            self._consumers = {}
            for node in self.nodes:
                for operand in node.inputs:
                    self._consumers.setdefault(operand, []).append(node)
        return self._consumers.get(tensor, ())

    def is_output(self, tensor: Tensor) -> bool:
        return tensor in self._output_counts

    def use_count(self, tensor: Tensor) -> int:
        """Return how many times the tensor is an operand of a node or an output of the graph."""
        return len(self.consumers(tensor)) + self._output_counts.get(tensor, 0)

    def sole_consumer(self, tensor: Tensor) -> Node | None:
        """Return the node that reads the tensor, if that is the tensor's only use."""
        consumers = self.consumers(tensor)
        return consumers[0] if len(consumers) == 1 and not self.is_output(tensor) else None


def live_nodes(nodes: Sequence[Node], outputs: Iterable[Tensor]) -> list[Node]:
    """Return the nodes that must run to compute the outputs."""
    needed = set(outputs)
    live = []
    for node in reversed(nodes):
        for tensor in node.outputs:
            if tensor in needed and not tensor.is_known:
                live.append(node)
                needed.update(node.inputs)
                break
    return live[::-1]
