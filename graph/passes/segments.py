"""Cut a list of nodes where no rewrite may reach across.

Rewrites put off reading a tensor, which is wrong or costs a copy if it is updated in place first.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator

from ...ops.builtins import traits_of
from ...ops.core.node import Node
from ...ops.core.tensor import Tensor
from ...ops.registry.traits import Trait


def segments(nodes: list[Node], outputs: list[Tensor]) -> Iterator[tuple[list[Node], list[Tensor]]]:
    """Each with the tensors that must outlast it."""
    if not (cuts := list(_updates_after_readers(nodes))):
        yield nodes, outputs
        return
    last_read = {tensor: place for place, node in enumerate(nodes) for tensor in node.inputs}
    last_read |= dict.fromkeys(outputs, len(nodes))
    for start, stop in itertools.pairwise([0, *cuts, len(nodes)]):
        part = nodes[start:stop]
        yield part, [t for node in part for t in node.outputs if last_read.get(t, 0) >= stop]


def _updates_after_readers(nodes: list[Node]) -> Iterator[int]:
    roots: dict[Tensor, Tensor] = {}  # what each reshape comes from
    reshapes: Counter[Tensor] = Counter()  # on the way from there
    readers: Counter[Tensor] = Counter()  # so far, of a root in any of its shapes
    for place, node in enumerate(nodes):
        traits, inputs = traits_of(node), [roots.get(t, t) for t in node.inputs]
        if Trait.RESHAPE in traits:
            roots[node.output], reshapes[node.output] = inputs[0], reshapes[node.inputs[0]] + 1
        elif Trait.UPDATE in traits and readers[inputs[0]] > reshapes[node.inputs[0]]:
            yield place
        readers.update(inputs)
