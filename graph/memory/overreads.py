"""Give slack, which is readable padding, to each tensor that a kernel loads past the end of."""

from __future__ import annotations

from dataclasses import replace

from ...ops.compute.copy.move import Move
from ...ops.compute.step import Step
from ...ops.core.buffers import Array
from ...ops.core.tensor import Dense, Tensor, constant
from ..ir.schedule import Schedule


def _padded(tensor: Tensor) -> Array:
    return tensor.once("padded", lambda: constant(tensor.value).value)


def pad_overread_inputs(schedule: Schedule) -> None:
    """Pad each over-read constant now, and copy each other input without slack into the arena."""
    steps: list[Step] = []
    copies: dict[Tensor, Tensor] = {}
    for step in schedule.steps:
        if step.overreads:
            for position, tensor in enumerate(step.inputs):
                owner = schedule.aliases.owner(tensor)
                content = owner.content
                if isinstance(content, Dense) and not content.has_slack:
                    padded = _padded(owner)
                    owner.content = replace(content, values=padded, has_slack=True, release=None)
                elif owner in schedule.without_slack:
                    if tensor not in copies:
                        copies[tensor] = tensor.like(tensor.shape)
                        move = Move(tensor, copies[tensor])
                        move.nodes = step.nodes[:1]
                        steps.append(move)
                    step.inputs[position] = copies[tensor]
        steps.append(step)
    schedule.steps = steps
