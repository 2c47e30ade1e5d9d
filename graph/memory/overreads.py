"""Give readable slack to each tensor that a kernel loads past the end of."""

from __future__ import annotations

from dataclasses import replace

from ...ops.compute.copy.move import Move
from ...ops.compute.step import Step
from ...ops.core.buffers import Array
from ...ops.core.tensor import Dense, Tensor, constant
from .aliases import Aliases


def _padded(tensor: Tensor) -> Array:
    return tensor.once("padded", lambda: constant(tensor.value).value)


def guard_overreads(steps: list[Step], aliases: Aliases, bare: set[Tensor]) -> list[Step]:
    """The runtime's tensors are `bare` of padding, so a step that over-reads gets a copy."""
    guarded: list[Step] = []
    copies: dict[Tensor, Tensor] = {}
    for step in steps:
        for position, tensor in enumerate(step.inputs if step.overreads else ()):
            owner, _ = aliases.resolve(tensor)
            if isinstance(owner.content, Dense) and not owner.content.has_slack:
                padded = _padded(owner)
                owner.content = replace(owner.content, values=padded, has_slack=True, release=None)
            elif owner in bare:
                if tensor not in copies:
                    copies[tensor] = tensor.like(tensor.shape)
                    guarded.append(Move(tensor, copies[tensor]))
                    guarded[-1].nodes = step.nodes[:1]
                step.inputs[position] = copies[tensor]
        guarded.append(step)
    return guarded
