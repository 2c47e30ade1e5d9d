"""Store the new values of state: a variable's after a run, and a loop's after an iteration.

Until this pass state is only read, so steps may be fused and moved as if it were constant. Once
their order is final, a new value is computed in the old one's place wherever that is safe. The
other values are copied there after the last step.
"""

from __future__ import annotations

from ...ops.compute.copy.move import Move
from ...ops.compute.copy.update import CopyForUpdate, WriteBack
from ...ops.core.sizes import provably, relying_on
from ...ops.core.tensor import Tensor
from ..analysis.in_place import Lifetimes
from ..ir.schedule import Aliases, Schedule
from .loops import Loop


def settle_state(schedule: Schedule) -> None:
    stores = [step for step in schedule.steps if isinstance(step, WriteBack)]
    if not stores:
        return
    aliases = schedule.aliases
    steps = schedule.steps = [step for step in schedule.steps if not isinstance(step, WriteBack)]
    stores = [store for store in stores if not _starts_at(aliases, store.inputs[0], store.output)]
    states = {store.output for store in stores}
    for store in stores:
        # If two states swap, or one is shifted, a new value lies in state and needs a temporary.
        if aliases.owner(value := store.inputs[0]) in states:
            store.inputs[0] = value.like(value.shape)
            steps.append(spare := Move(value, store.inputs[0]))
            spare.nodes = store.nodes

    lifetimes = Lifetimes(schedule)
    overread = {
        owner
        for step in steps
        for member in step.members
        if member.overreads or isinstance(member, Loop)
        for owner in schedule.touched(member)
    }

    def compute_in_place(value: Tensor, state: Tensor) -> bool:
        owner = aliases.owner(value)
        if not schedule.may_place(owner) or (state in schedule.without_slack and owner in overread):
            return False
        writer = steps[position := lifetimes.first[owner]]
        only_copies = (
            isinstance(writer, CopyForUpdate)
            and _starts_at(aliases, writer.inputs[0], state)
            and _starts_at(aliases, writer.output, owner)
        )
        if not lifetimes.may_overwrite(state, position, only_copies):
            return False
        if fits := relying_on(owner.nbytes == state.nbytes):
            aliases.put(owner, state)
        return fits

    steps += [store for store in stores if not compute_in_place(store.inputs[0], store.output)]


def _starts_at(aliases: Aliases, tensor: Tensor, other: Tensor) -> bool:
    """Whether the tensor lies at the start of the other's bytes."""
    owner, offset = aliases.resolve(tensor)
    return owner is other and provably(offset == 0)
