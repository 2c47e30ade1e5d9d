"""Replace contiguous copies by aliases: one side of the copy is placed inside the other.

The `rows` of a Move are the bytes that it copies. The copy before an update has a pass of its own,
since it may go only if the old value is dead.
"""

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
        """Whether the tensor has no place yet, and the move covers all of it."""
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


def update_in_place(schedule: Schedule) -> None:
    """Drop the copy before an update, if the update may overwrite its operand."""
    if not update_copies(schedule.steps):
        return
    aliases = schedule.aliases
    lifetimes = Lifetimes(schedule)

    def try_alias(copy: CopyForUpdate, position: int) -> bool:
        old, old_offset = aliases.resolve(copy.inputs[0])
        new, new_offset = aliases.resolve(copy.output)
        is_dead = lifetimes.may_overwrite(old, position, only_copies=True)
        # Bytes that this schedule does not place, such as an input's, must keep their value.
        if not (is_dead and schedule.may_place(old)):
            return False
        # Whichever owner the copy covers completely can go inside the other.
        for inner, outer, offset in ((old, new, new_offset), (new, old, old_offset)):
            if schedule.may_place(inner) and relying_on(inner.nbytes == copy.rows):
                aliases.put(inner, outer, offset)
                lifetimes.last[outer] = lifetimes.last[new]
                return True
        return False

    kept = []
    for position, step in enumerate(schedule.steps):
        if isinstance(step, CopyForUpdate) and try_alias(step, position):
            continue
        kept.append(step)
    schedule.steps = kept
