"""Updates that the runtime makes in place, and that we could make only on a copy.

It gives an update's result the bytes of the operand if that has no other reader, unless the operand
is an input of the subgraph or the result an output. It sees through reshapes in the same way. A
partition cannot ask for that, nor tell whether an input's bytes are also another tensor's.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from ...ops.builtins import traits_of
from ...ops.core.node import Node
from ...ops.core.tensor import Tensor
from ...ops.registry.traits import Trait
from ..ir.patterns import count_readers, producers_of

REASON = "the runtime updates this tensor in place, where we would have to copy it"

# The nodes and the outputs of each partition that claiming some nodes would make.
Preview = Callable[[list[int]], Sequence[tuple[Sequence[int], Sequence[int]]]]


def better_in_runtime(
    nodes: list[Node], declined: Collection[int], outputs: Callable[[], set[int]], preview: Preview
) -> set[int]:
    """The further nodes to decline. That can split a partition, so it goes on until none does."""
    left: set[int] = set()
    while True:
        claimed = [n for n in nodes if n.index not in declined and n.index not in left]
        if not any(Trait.UPDATE in traits_of(node) for node in claimed):
            return left
        partitions = preview([node.index for node in claimed])
        homes = {index: home for home, (indices, _) in enumerate(partitions) for index in indices}
        if not (found := _crossing(nodes, homes, outputs())):
            return left
        left |= found


def _crossing(nodes: list[Node], homes: dict[int, int], outputs: set[int]) -> set[int]:
    """The updates whose operand comes into their partition, with the reshapes on its way."""
    producers, readers = producers_of(nodes), count_readers(nodes)

    def sole_source(node: Node) -> Node | None:
        operand = node.inputs[0]
        is_private = readers[operand] == 1 and operand.index not in outputs
        return producers.get(operand) if is_private else None

    sharing = [
        node
        for node in nodes
        if node.index in homes and traits_of(node) & (Trait.UPDATE | Trait.RESHAPE)
    ]
    copied_anyway: set[Tensor] = set()  # by the runtime too, on their way to an output
    for node in reversed(sharing):
        if node.output.index in outputs or node.output in copied_anyway:
            copied_anyway.add(node.output)
            if (source := sole_source(node)) and homes.get(source.index) == homes[node.index]:
                copied_anyway.add(node.inputs[0])

    found: set[int] = set()
    for node in sharing:
        if Trait.UPDATE not in traits_of(node) or node.output in copied_anyway:
            continue
        path = [node]
        while source := sole_source(path[-1]):
            if source.index in found or homes.get(source.index) != homes[node.index]:
                found.update(each.index for each in path)
                break
            if Trait.RESHAPE not in traits_of(source):
                break
            path.append(source)
    return found
