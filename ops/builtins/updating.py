"""DYNAMIC_UPDATE_SLICE, with which language models write to their key-value caches."""

from ..core.errors import require
from ..core.model import Node
from ..core.operands import MOVABLE_TYPES, require_indices
from ..core.registry import Operator, register, require_same_type
from ..core.sizes import Shape, surely
from ..core.step import Step
from ..core.tiers import Target
from ..steps.move import Move
from ..steps.update import Carry, Overwrite


class UpdateSlice(Operator):
    types = MOVABLE_TYPES
    arity = (3, 3)
    notes = "In place, unless the operand is needed again. The start indices are clamped"

    def check(self, node: Node) -> None:
        operand, update, starts = node.inputs
        require_same_type(operand, update, node.output)
        require_indices(starts)

    def shapes(self, node: Node) -> list[Shape]:
        operand, update, starts = node.inputs
        require(starts.shape == (operand.rank,), "it has not one start index for each dimension")
        fits = all(part <= whole for part, whole in zip(update.shape, operand.shape))
        require(update.rank == operand.rank and fits, "its update does not fit in its operand")
        return [operand.shape]

    def lower(self, node: Node, target: Target) -> list[Step]:
        (operand, update, starts), output = node.inputs, node.output
        if not update.size:
            return [Move(operand, output)]
        if all(surely(part == whole) for part, whole in zip(update.shape, operand.shape)):
            return [Move(update, output)]
        return [Carry(operand, output), Overwrite(update, starts, output)]


register(UpdateSlice("DYNAMIC_UPDATE_SLICE", 151, 6))
