"""Cut a graph into segments that no rewrite may reach across.

A rewrite can move the read of a tensor later. If an update overwrites the tensor in between, that
gives a wrong result or costs a copy.
"""

from __future__ import annotations

import itertools

from ..analysis.in_place import updates_after_reads
from ..ir.graph import Graph


def segments(graph: Graph) -> list[Graph]:
    """Return the segments in order. If there is only one, it is the graph itself."""
    if not (cuts := list(updates_after_reads(graph))):
        return [graph]
    places = {node: place for place, node in enumerate(graph.nodes)}
    parts = []
    for start, stop in itertools.pairwise([0, *cuts, len(graph.nodes)]):
        nodes = graph.nodes[start:stop]
        outputs = [
            tensor
            for node in nodes
            for tensor in node.outputs
            if graph.is_output(tensor) or any(places[n] >= stop for n in graph.consumers(tensor))
        ]
        parts.append(Graph(nodes, outputs))
    return parts
