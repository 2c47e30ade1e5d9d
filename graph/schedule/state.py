"""Storing the new values of state: of variables after a run, and of a loop's after a turn.

Until then state is only read, so steps may be fused and moved as if it were constant. Once their
order is final, a new value is computed in the old one's place wherever that is safe.
"""

from __future__ import annotations

from ...ops.compute.copy.move import Move
from ...ops.compute.copy.update import Carry, WriteBack
from ...ops.compute.step import Step
from ...ops.core.sizes import provably, relying_on
from ...ops.core.tensor import Tensor
from ..memory.aliases import Aliases, is_ours
from .depth_first import DepthFirstGroup
from .loops import Loop, steps_of


def settle_state(
    units: list[Step | DepthFirstGroup], aliases: Aliases, external: set[Tensor], bare: set[Tensor]
) -> list[Step | DepthFirstGroup]:
    """The `bare` tensors have no slack after them."""
    pending = [unit for unit in units if isinstance(unit, WriteBack)]
    if not pending:
        return units
    units = [unit for unit in units if not isinstance(unit, WriteBack)]
    pending = [each for each in pending if not _lies_on(aliases, each.inputs[0], each.output)]
    states = {each.output for each in pending}
    for each in pending:  # as when two swap, or one is shifted
        if aliases.resolve(value := each.inputs[0])[0] in states:
            each.inputs[0] = value.like(value.shape)
            units.append(spare := Move(value, each.inputs[0]))
            spare.nodes = each.nodes

    first: dict[Tensor, int] = {}
    last: dict[Tensor, int] = {}
    overread: set[Tensor] = set()
    for place, unit in enumerate(units):
        for step in steps_of(unit):
            for tensor in (*step.reads(), *step.outputs):
                first.setdefault(owner := aliases.resolve(tensor)[0], place)
                last[owner] = place
                overread.update([owner] if step.overreads or isinstance(step, Loop) else ())

    def joins(value: Tensor, state: Tensor) -> bool:
        owner = aliases.resolve(value)[0]
        if not is_ours(owner, external) or (state in bare and owner in overread):
            return False
        writer = units[first[owner]]
        is_update = isinstance(writer, Carry) and _lies_on(aliases, writer.inputs[0], state)
        is_update = is_update and _lies_on(aliases, steps_of(writer)[0].output, owner)
        if last.get(state, -1) >= first[owner] + is_update:
            return False
        if fits := relying_on(owner.nbytes == state.nbytes):
            aliases.put(owner, state)
        return fits

    return units + [each for each in pending if not joins(each.inputs[0], each.output)]


def _lies_on(aliases: Aliases, tensor: Tensor, other: Tensor) -> bool:
    owner, offset = aliases.resolve(tensor)
    return owner is other and provably(offset == 0)
