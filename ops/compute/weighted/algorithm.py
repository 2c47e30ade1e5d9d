"""How one of several algorithms is chosen for a layer.

Each kind of layer has a table of `Algorithm`s: see `algorithms.py` in `conv/`, `depthwise/` and
`gemm/`. The first entry that applies is the layer's default, and a later one takes its place if it
is cheaper by its margin. `Target.algorithm` forces an entry wherever it applies.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Generic, TypeVar

Layer = TypeVar("Layer")
Built = TypeVar("Built")

ALWAYS = math.inf  # With this margin an entry takes the default's place at any finite cost.
# An entry gives this cost where it would work, but is known to be slower. It can still be forced.
UNPROFITABLE = math.inf


class Algorithm(Generic[Layer, Built]):
    """An entry of a table. It wins if its cost is below `margin` times the default's."""

    def __init__(self, name: str, margin: float = 1) -> None:
        self.name = name
        self.margin = margin

    def applies(self, layer: Layer) -> bool:
        """Whether it can compute a layer of these shapes and types correctly, on this tier."""
        return True

    def applies_to_weights(self, layer: Layer) -> bool:
        """Whether it is also correct for the values of the weights.

        This may read them all, so it is asked only of an entry that would otherwise be chosen.
        """
        return True

    def cost(self, layer: Layer) -> float:
        """Return the layer's cycles on one thread, from the figures in `Target.costs`."""
        raise NotImplementedError

    def baseline(self, layer: Layer, default: Algorithm[Layer, Built]) -> float:
        """Return the default's cycles for the same work that `cost` counts."""
        return default.cost(layer)

    def build(self, layer: Layer) -> Built:
        raise NotImplementedError


def choose(
    table: Sequence[Algorithm[Layer, Built]], layer: Layer, forced: str
) -> Algorithm[Layer, Built]:
    """Return the entry that is named `forced` if it applies, and otherwise the cheapest."""
    for entry in table:
        if entry.name == forced and entry.applies(layer) and entry.applies_to_weights(layer):
            return entry
    default, *rivals = (entry for entry in table if entry.applies(layer))
    shares = {}  # This maps each rival within its margin to its cost, as a share of the default's.
    for rival in rivals:
        cost = rival.cost(layer)
        if cost == UNPROFITABLE:
            continue
        if rival.margin == ALWAYS:
            shares[rival] = 1.0
            continue
        baseline = rival.baseline(layer, default)
        if cost < rival.margin * baseline:
            shares[rival] = cost / baseline
    ranked = sorted(shares, key=shares.__getitem__)
    return next((rival for rival in ranked if rival.applies_to_weights(layer)), default)
