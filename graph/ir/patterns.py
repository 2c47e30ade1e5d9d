"""Test nodes, match patterns of them, and replace what matches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...ops.core.node import Node
from ...ops.core.tensor import Tensor
from .graph import Graph


class Pattern(NamedTuple):
    """A test of a node, and optionally of the producer of its first input or of any input."""

    fits: Callable[[Node], bool] | str  # This is a test, or the name of one operator.
    first_input: Pattern | None = None
    any_input: Pattern | None = None
    # Any number of nodes that pass this test may lie between the matched node and its consumer.
    behind: Callable[[Node], bool] | None = None

    def match(self, node: Node | None, producers: dict[Tensor, Node]) -> list[Node] | None:
        """Return the matched nodes, from this one upstream, or None if there is no match."""
        if node is None:
            return None
        passed = []
        while self.behind and self.behind(node):
            passed.append(node)
            node = producers.get(node.inputs[0])
            if node is None:
                return None
        # A name is tested first, or every node of a long chain would search all that is upstream.
        if isinstance(self.fits, str) and node.name != self.fits:
            return None
        upstream: list[Node] | None = []
        if self.first_input:
            upstream = self.first_input.match(producers.get(node.inputs[0]), producers)
        if upstream is None or (callable(self.fits) and not self.fits(node)):
            return None
        if self.any_input:
            matches = (self.any_input.match(producers.get(t), producers) for t in node.inputs)
            return next(([*passed, node, *upstream, *match] for match in matches if match), None)
        return [*passed, node, *upstream]


class Rewrite(NamedTuple):
    """A pattern, and the function that replaces the first node of a match.

    The function takes the matched nodes and changes none of them. It returns the new nodes, or an
    empty list to decline. The last new node has the first matched node's outputs. The other matched
    nodes stay for as long as anything reads them.
    """

    pattern: Pattern
    replacement: Callable[..., list[Node]]
    # The new nodes redo the other matched nodes' work, so those must have no further consumers.
    repeats_work: bool = False


def has_border(node: Node) -> bool:
    """Whether a convolution or a pool has already absorbed a PAD."""
    return any(before or after for before, after in node.border)


def rewrite(graph: Graph, rewrites: Sequence[Rewrite]) -> None:
    """Try each rewrite in turn on each node. A pattern sees what earlier rewrites have made."""
    producers = dict(graph.producers)
    replacements: dict[Node, list[Node]] = {}
    for original in graph.nodes:
        node = original
        for pattern, replacement, repeats_work in rewrites:
            if not (match := pattern.match(node, producers)):
                continue
            if repeats_work and any(len(graph.consumers(n.output)) > 1 for n in match[1:]):
                continue
            if replaced := replacement(*match):
                # If `node` came from an earlier rewrite, it is the last of that one's nodes.
                earlier = replacements.get(original, [])
                replacements[original] = earlier[:-1] + replaced
                node = replaced[-1]
                producers.update(dict.fromkeys(node.outputs, node))
    graph.replace(replacements)
