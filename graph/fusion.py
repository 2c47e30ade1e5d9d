"""Fuse pointwise steps into the steps that produce their inputs."""

from __future__ import annotations

from collections import Counter, defaultdict

from ..ops.core.model import Tensor
from ..ops.core.step import Pointwise, Step

_LONGEST_EPILOGUE = 16  # keeps the work of fusing linear


def fuse(steps: list[Step], outputs: list[Tensor]) -> list[Step]:
    """A value is fused away only if one step reads it and it is not an output."""
    readers = Counter(tensor for step in steps for tensor in set(step.reads()))
    readers.update(outputs)
    writers: dict[Tensor, list[Step]] = defaultdict(list)
    position: dict[Step, int] = {}
    for place, step in enumerate(steps):
        fused = [step]
        if isinstance(step, Pointwise):
            private = [tensor for tensor in step.inputs if readers[tensor] == 1 and writers[tensor]]
            # The latest producer first: its inputs are the likeliest to be in cache.
            for tensor in sorted(private, key=lambda t: -position[writers[t][-1]]):
                if _attach(writers[tensor], step):
                    fused = writers[tensor]
                    break
        # A producer moves to its follower's place, where the follower's other inputs are ready.
        position.update(dict.fromkeys(fused, place))
        writers[step.output] += fused
    return sorted(position, key=position.__getitem__)


def _attach(producers: list[Step], follower: Pointwise) -> bool:
    value, result = producers[0].output, follower.output
    same_layout = (value.size, value.dtype.itemsize) == (result.size, result.dtype.itemsize)
    if not same_layout or not all(producer.takes_epilogue for producer in producers):
        return False
    if len(producers[0].epilogue) == _LONGEST_EPILOGUE:
        return False
    # Clamping twice does no harm, so it is safe if only some of the producers agree.
    bounds = follower.bounds
    clamped = bounds and all([p, *p.epilogue][-1].clamp(*bounds) for p in producers)
    only = producers[0]
    absorbed = clamped or (len(producers) == 1 and not only.epilogue and only.absorb(follower))
    for producer in producers:
        if not absorbed:
            producer.epilogue.append(follower)
        producer.nodes += follower.nodes
        for step in (producer, *producer.epilogue):  # all now work in place, on the result
            step.inputs = [result if tensor is value else tensor for tensor in step.inputs]
            step.output = result
    return True
