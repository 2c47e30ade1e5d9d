"""Store the new values of state: a variable's after a run, and a loop's after an iteration.

Until this pass state is only read, so steps may be fused and moved as if it were constant. Once
their order is final, a new value is computed in the old one's place wherever that is safe. The
other values are copied there after the last step.

A tensor's owner is the outermost tensor that it is an alias into, or else itself (see `Aliases`).
Slack is readable padding after a buffer, which a kernel that over-reads needs.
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
    """Replace each WriteBack by an alias if that is safe, and move the others to the end."""
    stores = [step for step in schedule.steps if isinstance(step, WriteBack)]
    if not stores:
        return
    aliases = schedule.aliases
    schedule.steps = [step for step in schedule.steps if not isinstance(step, WriteBack)]
    # A new value that earlier passes have already aliased to its state needs no store.
    stores = [store for store in stores if not _starts_at(aliases, store.inputs[0], store.output)]
    _stage_in_temporaries(schedule, stores)

    lifetimes = Lifetimes(schedule)
    overread = _overread_owners(schedule)
    remaining = []
    for store in stores:
        owner, state = aliases.owner(store.inputs[0]), store.output
        if _may_replace(schedule, owner, state, lifetimes, overread):
            aliases.put(owner, state)
        else:
            remaining.append(store)
    schedule.steps += remaining


def _stage_in_temporaries(schedule: Schedule, stores: list[WriteBack]) -> None:
    """Copy aside each new value that is itself part of some state, which a store could overwrite.

    That happens if two states swap, or if one is shifted.
    """
    states = {store.output for store in stores}
    for store in stores:
        value = store.inputs[0]
        if schedule.aliases.owner(value) in states:
            temporary = value.like(value.shape)
            copy = Move(value, temporary)
            copy.nodes = store.nodes
            schedule.steps.append(copy)
            store.inputs[0] = temporary


def _overread_owners(schedule: Schedule) -> set[Tensor]:
    """Return the owners of the tensors that a kernel may load past the end of."""
    # A Loop's `overreads` says nothing of the steps in its body, so assume that they do.
    return {
        owner
        for step in schedule.steps
        for member in step.members
        if member.overreads or isinstance(member, Loop)
        for owner in schedule.touched(member)
    }


def _may_replace(
    schedule: Schedule, owner: Tensor, state: Tensor, lifetimes: Lifetimes, overread: set[Tensor]
) -> bool:
    """Whether `owner`, which holds the state's new value, may be computed in the state's bytes."""
    if not schedule.may_place(owner):  # Its address is already fixed, as an output's is.
        return False
    if state in schedule.without_slack and owner in overread:  # It would lose the arena's slack.
        return False
    position = lifetimes.first[owner]
    writer = schedule.steps[position]
    only_copies = (
        isinstance(writer, CopyForUpdate)
        and _starts_at(schedule.aliases, writer.inputs[0], state)
        and _starts_at(schedule.aliases, writer.output, owner)
    )
    if not lifetimes.may_overwrite(state, position, only_copies):
        return False
    return relying_on(owner.nbytes == state.nbytes)  # The value may be only a part of its owner.


def _starts_at(aliases: Aliases, tensor: Tensor, other: Tensor) -> bool:
    """Whether `other` is the tensor's owner, and both start at the same byte."""
    owner, offset = aliases.resolve(tensor)
    return owner is other and provably(offset == 0)
