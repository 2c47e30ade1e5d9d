"""Matching patterns of nodes, and replacing what matches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ...ops.core.node import Node
from ...ops.core.tensor import Tensor
from .graph import Graph


def producers_of(nodes: Iterable[Node]) -> dict[Tensor, Node]:
    return {tensor: node for node in nodes for tensor in node.outputs}


class Pattern(NamedTuple):
    """A node, and perhaps the node that produces its first input, or else any one of them."""

    fits: Callable[[Node], object]
    first_input: Pattern | None = None
    any_input: Pattern | None = None
    behind: Callable[[Node], object] | None = None  # any number of such nodes may come after it

    def match(self, node: Node | None, producers: dict[Tensor, Node]) -> list[Node] | None:
        """The nodes, from this one upstream."""
        if node is None:
            return None
        passed = []
        while self.behind and self.behind(node):
            passed.append(node)
            if (node := producers.get(node.inputs[0])) is None:
                return None
        upstream: list[Node] | None = []
        if self.first_input:
            upstream = self.first_input.match(producers.get(node.inputs[0]), producers)
        if upstream is None or not self.fits(node):
            return None
        if self.any_input:
            matches = (self.any_input.match(producers.get(t), producers) for t in node.inputs)
            return next(([*passed, node, *upstream, *match] for match in matches if match), None)
        return [*passed, node, *upstream]


class Rewrite(NamedTuple):
    """`replacement` takes the matched nodes, changes none, and gives nodes that stand in for the
    first, or none to leave it be. The last of them has its outputs. The other matched nodes stay
    if anything reads them."""

    pattern: Pattern
    replacement: Callable[..., list[Node]]
    repeats_work: bool = False  # of the other nodes, so that they must have no further readers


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
                replacements[original] = replacements.get(original, [])[:-1] + replaced
                node = replaced[-1]
                producers.update(dict.fromkeys(node.outputs, node))
    graph.replace(replacements)
