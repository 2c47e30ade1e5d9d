"""Place tensors in the arena, so that those with disjoint lifetimes share bytes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...ops.core.algebra import Size, estimate, larger
from ...ops.core.buffers import ALIGNMENT
from ...ops.core.sizes import greatest, round_up
from ...ops.core.tensor import Tensor
from ..ir.schedule import Schedule
from ..schedule.loops import Loop


def lay_out_arena(schedule: Schedule) -> tuple[dict[Tensor, Size], Size]:
    """Return the offset of each tensor in the arena, and the arena's size."""
    return place([*_uses(schedule)])


def _uses(schedule: Schedule) -> Iterator[list[Tensor]]:
    """Yield, for each stage, the tensors in the arena that it touches."""
    for step in schedule.steps:
        owners = dict.fromkeys(schedule.touched(step))  # A group leaves out its inner tensors.
        used = [*filter(schedule.may_place, owners)]
        yield used
        if isinstance(step, Loop):
            external = schedule.external | {view.inner for view in step.views}
            yield from _uses(replace(schedule, steps=step.steps, external=external))
            yield used  # The loop's operands must last until its next iteration.


def place(uses: list[list[Tensor]]) -> tuple[dict[Tensor, Size], Size]:
    """Return the arena's offsets and size, given the tensors that each stage touches.

    Each tensor takes the first gap that fits, for the sizes' hints. Only the resulting order of the
    tensors is kept, and the offsets are symbolic, so that the layout serves any shapes.
    """
    last_use = {tensor: stage for stage, tensors in enumerate(uses) for tensor in tensors}
    lengths = {tensor: round_up(larger(tensor.nbytes, 1), ALIGNMENT) for tensor in last_use}
    starts: dict[Tensor, int] = {}  # These offsets are for the hints.
    below: dict[Tensor, list[Tensor]] = {}  # Each tensor must start after the ends of these.
    live: list[Tensor] = []  # The live tensors are in the order of their offsets.
    for stage, tensors in enumerate(uses):
        unplaced = [tensor for tensor in tensors if tensor not in starts]
        for tensor in sorted(unplaced, key=lambda t: -estimate(lengths[t])):
            length = estimate(lengths[tensor])
            start = gap = 0  # Gap number n is the one just below `live[n]`.
            while gap < len(live) and starts[live[gap]] - start < length:
                start = starts[live[gap]] + estimate(lengths[live[gap]])
                gap += 1
            starts[tensor] = start
            below[tensor] = [live[gap - 1]] if gap else []
            if gap < len(live):
                below[live[gap]].append(tensor)
            live.insert(gap, tensor)
        for tensor in tensors:
            if last_use[tensor] == stage:
                live.remove(tensor)

    offsets: dict[Tensor, Size] = {}
    size: Size = 0
    for tensor in sorted(starts, key=starts.__getitem__):
        ends = (offsets[lower] + lengths[lower] for lower in below[tensor])
        offsets[tensor] = greatest(ends)
        size = larger(size, offsets[tensor] + lengths[tensor])
    return offsets, size
