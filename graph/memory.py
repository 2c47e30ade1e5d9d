"""The memory plan: which tensors share bytes, and where each lies in the arena."""

from __future__ import annotations

import bisect
from collections import defaultdict
from dataclasses import replace

from ..ops.core.model import ALIGNMENT, Tensor, constant
from ..ops.core.step import Step, round_up
from ..ops.steps.move import Move


class Aliases:
    """Tensors that lie inside others."""

    def __init__(self) -> None:
        self._parents: dict[Tensor, tuple[Tensor, int]] = {}

    def resolve(self, tensor: Tensor) -> tuple[Tensor, int]:
        """The tensor that owns the bytes, and the offset in it."""
        path = []
        while tensor in self._parents:
            path.append(tensor)
            tensor = self._parents[tensor][0]
        offset = 0
        for child in reversed(path):  # shorten the path, or long chains would take square time
            offset += self._parents[child][1]
            self._parents[child] = tensor, offset
        return tensor, offset

    def elide_moves(self, steps: list[Step], external: set[Tensor]) -> list[Step]:
        """Drop each copy whose one side can simply lie inside the other."""

        def is_free(tensor: Tensor, move: Move) -> bool:
            fixed = tensor in external or tensor.data is not None or tensor in self._parents
            return tensor.nbytes == move.rows and not fixed

        kept = []
        for step in steps:
            if isinstance(step, Move) and is_free(step.inputs[0], step):
                self._parents[step.inputs[0]] = step.output, step.output_offset
            elif isinstance(step, Move) and is_free(step.output, step):
                self._parents[step.output] = step.inputs[0], step.source_offset
            else:
                kept.append(step)
        return kept


def guard_overreads(steps: list[Step], aliases: Aliases, external: set[Tensor]) -> list[Step]:
    """The runtime's tensors have no padding, so a step that over-reads gets a copy."""
    guarded: list[Step] = []
    copies: dict[Tensor, Tensor] = {}
    for step in steps:
        for position, tensor in enumerate(step.inputs if step.overreads else ()):
            owner, _ = aliases.resolve(tensor)
            if owner.data is not None and not owner.padded:
                owner.data, owner.padded = constant(owner.data).data, True
            elif owner in external:
                if tensor not in copies:
                    copies[tensor] = replace(tensor, index=-1)
                    guarded.append(Move(tensor, copies[tensor]))
                    guarded[-1].nodes = step.nodes[:1]
                step.inputs[position] = copies[tensor]
        guarded.append(step)
    return guarded


def place(uses: list[set[Tensor]]) -> tuple[dict[Tensor, int], int]:
    """Arena offsets and the arena's size, given the tensors that each stage touches."""
    last_use = {tensor: stage for stage, tensors in enumerate(uses) for tensor in tensors}
    offsets: dict[Tensor, int] = {}
    live: list[tuple[int, int]] = []  # sorted (start, stop)
    expiring: dict[int, list[tuple[int, int]]] = defaultdict(list)
    size = 0
    for stage, tensors in enumerate(uses):
        for tensor in sorted((t for t in tensors if t not in offsets), key=lambda t: -t.nbytes):
            length, start = round_up(max(tensor.nbytes, 1), ALIGNMENT), 0
            for taken_start, taken_stop in live:  # the first gap that fits
                if taken_start - start >= length:
                    break
                start = taken_stop
            offsets[tensor], size = start, max(size, start + length)
            bisect.insort(live, (start, start + length))
            expiring[last_use[tensor]].append((start, start + length))
        for span in expiring.pop(stage, ()):
            live.remove(span)
    return offsets, size
