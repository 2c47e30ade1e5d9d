"""STABLEHLO_COMPOSITE. The reader replaces it with the nodes of its decomposition.

A node of this name remains only for each output that is a plain copy of another tensor.
"""

from ..compute.copy.move import Move
from ..compute.step import Step
from ..core.buffers import Array
from ..core.node import Node
from ..registry.operands import MOVABLE_TYPES
from ..registry.operator import Operator, register
from ..registry.traits import Trait
from ..target.tiers import Target


class Composite(Operator):
    traits = Trait.CALLS_SUBGRAPHS | Trait.CAST
    types = MOVABLE_TYPES
    options = (("name_address", "u8"), ("subgraphs", "i4", (1,)))
    notes = "Runs as its decomposition, if every node of that does"

    def fold(self, node: Node) -> list[Array] | None:
        return [node.inputs[0].known]

    fold_sizes = fold

    def lower(self, node: Node, target: Target) -> list[Step]:
        return [Move(node.inputs[0], node.output)]


COMPOSITE = Composite("STABLEHLO_COMPOSITE", 206, 1)
register(COMPOSITE)
