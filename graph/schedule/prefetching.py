"""Have GEMMs prefetch the weights of later steps, while the memory bus would be idle.

A network's early layers have few weights and many multiplies, and its late layers the reverse. On a
narrow bus those then wait for DRAM. So the fetches are moved forward, as far as the caches can hold
what has been fetched early.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

from ...ops.compute.gemm.step import Gemm
from ...ops.compute.step import Step
from ...ops.compute.weighted.step import WeightedStep
from ...ops.core.algebra import estimate
from ...ops.core.elements import UINT8
from ...ops.core.tensor import Ref, Tensor
from ...ops.target.tiers import Target
from ..ir.schedule import Schedule

# These shares were set against the simulated Pi 5.
_CACHE_SHARE = 0.35  # Weights that are fetched early may fill this much of the caches.
_BUS_SHARE = 0.7  # A step may keep the bus this busy. Beyond that its own loads would wait.
_NEEDY_SHARE = 0.4  # A step's weights are fetched early if they would keep the bus this busy.
# These are a model's weights as a multiple of the caches. A smaller model stays in them from one
# run to the next. In a larger one the bus is seldom idle, and early weights evict the activations.
_SMALLEST_MODEL, _LARGEST_MODEL = 0.6, 2


@dataclass
class _Pending:
    """Weights that a later step needs, of which the first `fetched` bytes are taken care of."""

    position: int
    weights: Tensor
    fetched: int = 0


def prefetch_weights(schedule: Schedule) -> None:
    target = schedule.target
    steps = [member for step in schedule.steps for member in step.members]
    model_share = sum(step.weight_bytes for step in steps) / target.cached_bytes
    if not (target.tier.is_arm and _SMALLEST_MODEL < model_share < _LARGEST_MODEL):
        return
    pending = deque(
        _Pending(position, weights)
        for position, step in enumerate(steps)
        if isinstance(step, WeightedStep) and _is_needy(step, 0, target)
        for weights in step.packed_filter
        if weights.is_constant
    )
    early = [0] * len(steps)  # So many of each step's bytes are fetched before it starts.
    held = 0
    for position, step in enumerate(steps):
        held -= early[position]
        while pending and pending[0].position <= position:
            pending.popleft()
        # A GEMM has one stream of prefetches, which it may need for its own next panels.
        if not (pending and isinstance(step, Gemm)) or _is_needy(step, early[position], target):
            continue
        wanted = pending[0]
        spare = _bus_bytes(step, target) * _BUS_SHARE - (step.weight_bytes - early[position])
        room = target.cached_bytes * _CACHE_SHARE - held
        left = int(wanted.weights.nbytes) - wanted.fetched
        # Data that are fetched too early would be evicted by what the steps between them touch.
        between = sum(_bytes_touched(each) for each in steps[position : wanted.position])
        nbytes = int(min(spare, room, left, step.prefetch_capacity))
        if nbytes >= min(left, spare / 2) > 0 and between < target.cached_bytes:
            step.later_weights = Ref(wanted.weights, wanted.fetched, UINT8), nbytes
            wanted.fetched += nbytes
            early[wanted.position] += nbytes
            held += nbytes
            if nbytes == left:
                pending.popleft()


def _bus_bytes(step: Step, target: Target) -> float:
    """Return what DRAM could supply while the step multiplies."""
    return step.cycles / target.threads / target.dram_cycles(1)


def _is_needy(step: Step, early_bytes: int, target: Target) -> bool:
    return step.weight_bytes - early_bytes > _bus_bytes(step, target) * _NEEDY_SHARE


def _bytes_touched(step: Step) -> int:
    return step.weight_bytes + sum(estimate(tensor.nbytes) for tensor in step.outputs)
