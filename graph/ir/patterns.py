"""Matching patterns of nodes, and replacing what matches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ...ops.core.node import Node
from ...ops.core.tensor import Tensor


def count_readers(nodes: Iterable[Node], outputs: Iterable[Tensor] = ()) -> Counter[Tensor]:
    """Being one of the `outputs` counts too."""
    return Counter([*(tensor for node in nodes for tensor in node.inputs), *outputs])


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


def rewrite(nodes: list[Node], rewrites: Sequence[Rewrite]) -> list[Node]:
    producers: dict[Tensor, Node] = {}
    rewritten: list[Node] = []
    readers = count_readers(nodes)
    for node in nodes:
        for pattern, replacement, repeats_work in rewrites:
            match = pattern.match(node, producers)
            if not match or (repeats_work and any(readers[n.output] > 1 for n in match[1:])):
                continue
            if replaced := replacement(*match):
                *before, node = replaced
                rewritten += before
        rewritten.append(node)
        producers.update(dict.fromkeys(node.outputs, node))
    return rewritten


def prune(nodes: list[Node], outputs: list[Tensor]) -> list[Node]:
    """Drop the nodes that were folded, or whose results nothing reads."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        for tensor in node.outputs:
            if tensor in needed and not tensor.is_known:
                kept.append(node)
                needed.update(node.inputs)
                break
    return kept[::-1]
