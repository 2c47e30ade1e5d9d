"""Replace contiguous copies by aliases: one side of the copy is placed inside the other."""

from __future__ import annotations

from ...ops.compute.copy.move import Move
from ...ops.compute.copy.update import CopyForUpdate
from ...ops.core.sizes import relying_on
from ...ops.core.tensor import Tensor
from ..analysis.in_place import Lifetimes, reads_before_updates, update_copies
from ..ir.schedule import Schedule


def order_updates(schedule: Schedule) -> None:
    """Keep each step that reads a tensor before its update from being delayed or made an alias."""
    for step in reads_before_updates(schedule.steps):
        step.is_stateful = True


def elide_moves(schedule: Schedule) -> None:
    """Drop each copy whose source can lie inside its output, or its output inside its source."""
    aliases = schedule.aliases

    def may_alias(tensor: Tensor, move: Move) -> bool:
        is_unplaced = schedule.may_place(tensor) and aliases.owner(tensor) is tensor
        return is_unplaced and not move.is_stateful and relying_on(tensor.nbytes == move.rows)

    kept = []
    for step in schedule.steps:
        if not isinstance(step, Move) or isinstance(step, CopyForUpdate):
            kept.append(step)
        elif may_alias(step.inputs[0], step):
            aliases.put(step.inputs[0], step.output, step.output_offset)
        elif may_alias(step.output, step):
            aliases.put(step.output, step.inputs[0], step.source_offset)
        else:
            kept.append(step)
    schedule.steps = kept


def elide_carries(schedule: Schedule) -> None:
    """Drop the copy before an update, if the update may overwrite its operand."""
    if not update_copies(schedule.steps):
        return
    aliases, lifetimes = schedule.aliases, Lifetimes(schedule)

    def elide(copy: CopyForUpdate, position: int) -> bool:
        old, new = aliases.resolve(copy.inputs[0]), aliases.resolve(copy.output)
        is_dead = lifetimes.may_overwrite(old[0], position, only_copies=True)
        if not (is_dead and schedule.may_place(old[0])):
            return False
        for (inner, _), (outer, offset) in ((old, new), (new, old)):
            if schedule.may_place(inner) and relying_on(inner.nbytes == copy.rows):
                aliases.put(inner, outer, offset)
                lifetimes.last[outer] = lifetimes.last[new[0]]
                return True
        return False

    schedule.steps = [
        step
        for position, step in enumerate(schedule.steps)
        if not (isinstance(step, CopyForUpdate) and elide(step, position))
    ]
