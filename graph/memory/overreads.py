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
    """Pad such a tensor now if it is a constant, and copy it into the arena if it is external."""
    steps: list[Step] = []
    copies: dict[Tensor, Tensor] = {}
    for step in schedule.steps:
        if step.overreads:
            for position, tensor in enumerate(step.inputs):
                owner = schedule.aliases.owner(tensor)
                if isinstance(content := owner.content, Dense) and not content.has_slack:
                    padded = _padded(owner)
                    owner.content = replace(content, values=padded, has_slack=True, release=None)
                elif owner in schedule.without_slack:
                    if tensor not in copies:
                        copies[tensor] = tensor.like(tensor.shape)
                        steps.append(Move(tensor, copies[tensor]))
                        steps[-1].nodes = step.nodes[:1]
                    step.inputs[position] = copies[tensor]
        steps.append(step)
    schedule.steps = steps
