"""Fuse pointwise steps into the epilogues of the steps that produce their inputs.

A clamp, a constant factor or a float residual add happens in the producer's registers. Any other
pointwise step becomes an in-place post-op, which runs on each block while that is still in cache.
"""

from __future__ import annotations

from collections import Counter, defaultdict

from ...ops.compute.copy.move import Move
from ...ops.compute.lut.step import Lut
from ...ops.compute.step import Epilogue, Observer, Pointwise, Step, is_moderate
from ...ops.core.elements import Bounds
from ...ops.core.sizes import provably, relying_on
from ...ops.core.tensor import Tensor
from ...ops.numerics.quantization import compose_clamps
from ...ops.numerics.scaling import UNSCALED
from ..ir.schedule import Schedule

_MAX_POST_OPS = 16  # This limit keeps the time that fusion takes linear.


def fuse_epilogues(schedule: Schedule) -> None:
    """Fuse away each value that only one step reads, unless it is external."""
    readers = Counter([tensor for step in schedule.steps for tensor in set(step.reads())])
    readers.update(schedule.external)  # Being external counts as one more reader.
    writers: dict[Tensor, list[Step]] = defaultdict(list)
    position: dict[Step, int] = {}  # The steps that remain are sorted by this at the end.
    for number, step in enumerate(schedule.steps):
        fused = [step]  # These steps do its work.
        if isinstance(step, Observer) and _observe(writers[step.inputs[0]], step):
            # The step that clears the observer's output must now precede the producers, so it goes
            # before all other steps.
            position.update(dict.fromkeys(writers[step.output], -1))
            continue
        if isinstance(step, Move) and _may_redirect(step, writers[step.inputs[0]], readers):
            fused = writers[step.inputs[0]]
            _redirect(fused, step.inputs[0], step.output)
        elif isinstance(step, Pointwise):
            private = [tensor for tensor in step.inputs if readers[tensor] == 1 and writers[tensor]]
            # Try the latest producer first, since its inputs are the likeliest to be in cache.
            for tensor in sorted(private, key=lambda t: -position[writers[t][-1]]):
                if _attach(writers[tensor], step):
                    fused = writers[tensor]
                    break
        # A producer moves to its follower's place, where the follower's other inputs are ready.
        position.update(dict.fromkeys(fused, number))
        for output in step.outputs:
            writers[output] += fused
    schedule.steps = sorted(position, key=position.__getitem__)


def _all_take_post_ops(producers: list[Step]) -> bool:
    return bool(producers) and all(p.takes_post_ops and not p.is_stateful for p in producers)


def _last_op(producer: Step) -> Step:
    """Return the producer's last post-op, or the producer itself if it has none."""
    return [producer, *producer.epilogue.post_ops][-1]


def _observe(producers: list[Step], observer: Observer) -> bool:
    """Try to attach the observer to all the producers of its input."""
    if not (observer.follows_producer and _all_take_post_ops(producers)):
        return False
    for producer in producers:
        producer.epilogue.observers.append(observer)
    return True


def _may_redirect(move: Move, producers: list[Step], readers: Counter[Tensor]) -> bool:
    """Whether the producers can write the copy instead, so that fusion sees through a RESHAPE."""
    source, output = move.inputs[0], move.output
    if readers[source] > 1 or move.is_stateful or not _all_take_post_ops(producers):
        return False
    # A Move's `rows` are the bytes that it copies.
    covers_both = provably(source.nbytes == move.rows) and provably(output.nbytes == move.rows)
    return covers_both and source.dtype == output.dtype


def _redirect(producers: list[Step], value: Tensor, result: Tensor) -> None:
    """Make the producers and their post-ops work in place on `result`, instead of on `value`."""
    for producer in producers:
        for step in (producer, *producer.epilogue.post_ops):
            step.inputs = [result if tensor is value else tensor for tensor in step.inputs]
            step.outputs = [result]


def _attach(producers: list[Step], follower: Pointwise) -> bool:
    """Try to fuse the follower into all the producers of one of its inputs."""
    if follower.is_stateful or not _all_take_post_ops(producers):
        return False
    value, result = producers[0].output, follower.output
    # The follower will work in place, so it must keep the elements' width and their number.
    same_layout = value.dtype.itemsize == result.dtype.itemsize and relying_on(
        value.size == result.size
    )
    if not same_layout or len(producers[0].epilogue.post_ops) == _MAX_POST_OPS:
        return False
    is_absorbed = _absorb(producers, follower)
    for producer in producers:
        if not is_absorbed:
            producer.epilogue.post_ops.append(follower)
        producer.nodes += follower.nodes
    _redirect(producers, value, result)
    return True


def _absorb(producers: list[Step], follower: Pointwise) -> bool:
    """Try each way to do the follower's work without a post-op of its own."""
    # If only some producers take the clamp, the follower then clamps again, which does no harm.
    bounds = follower.as_clamp
    if bounds and all(_clamp(_last_op(producer).epilogue, bounds) for producer in producers):
        return True
    if len(producers) == 1 and (_add(producers[0], follower) or _scale(producers[0], follower)):
        return True
    return _compose(producers, follower)


def _compose(producers: list[Step], follower: Pointwise) -> bool:
    """Try to merge the follower into the producers' last step, which works if both are tables."""
    last, *others = {_last_op(producer) for producer in producers}
    if others or not (isinstance(last, Lut) and isinstance(follower, Lut)):
        return False
    last.append(follower)
    return True


def _clamp(epilogue: Epilogue, bounds: Bounds) -> bool:
    """Narrow the epilogue's last clamp to the bounds, and return whether it has one."""
    if epilogue.addend:
        epilogue.sum_bounds = compose_clamps(epilogue.sum_bounds, bounds)
    elif epilogue.bounds:
        epilogue.bounds = compose_clamps(epilogue.bounds, bounds)
    return epilogue.bounds is not None


def _add(producer: Step, follower: Pointwise) -> bool:
    """Try to make the follower's other input the producer's addend."""
    epilogue = producer.epilogue
    others = [t for t in follower.inputs if t is not producer.output]  # For x + x there is none.
    # An epilogue has one addend, and adds it before any post-op runs.
    free = producer.takes_addend and not (epilogue.addend or epilogue.post_ops)
    if not (free and follower.as_float_sum and len(others) == 1):
        return False
    epilogue.addend, epilogue.sum_bounds = others[0], follower.as_float_sum
    return True


def _scale(producer: Step, follower: Pointwise) -> bool:
    """Try to make the follower the producer's constant factor."""
    epilogue = producer.epilogue
    # The factor is applied first, so the epilogue must hold nothing but an earlier factor.
    only_scales = epilogue == Epilogue(factor=epilogue.factor, bounds=UNSCALED.bounds)
    if not (producer.takes_factor and only_scales and follower.as_factor is not None):
        return False
    factor = follower.as_factor * (epilogue.factor or 1)
    if not is_moderate(factor):
        return False
    epilogue.factor, epilogue.bounds = factor, follower.epilogue.bounds
    return True
