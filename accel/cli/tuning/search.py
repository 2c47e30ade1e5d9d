"""Find the algorithms that beat the cost models' choices on this machine.

Each algorithm is forced on the whole model in turn, and its steps are timed against those that it
replaces. Each layer's winner goes into one candidate, which must then beat the default as a whole.
All that is done with depth-first groups, and again without them if the model has any.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ...delegate.boards import algorithm_names
from ..common.output import warn
from .trials import Candidate, Layer, PlannedStep, StepTimes, Trial, in_turns

# Of two equal plans, one wins 16 of 20 rounds by chance less than once in a hundred times.
_MIN_SHARE_OF_ROUNDS = 0.8
# Equal plans can differ steadily by where their memory lies. This allowance is an estimate.
_MIN_GAIN = 0.02

Start = Callable[[Candidate, bool], Trial]  # The flag says whether the trial is profiled.


class Outcome(NamedTuple):
    """A candidate that beat the default, with the milliseconds of an inference for both."""

    candidate: Candidate
    default_ms: float
    tuned_ms: float

    @property
    def speedup(self) -> float:
        return self.default_ms / self.tuned_ms


class _Win(NamedTuple):
    saved_ms: float
    algorithm: str
    layers: frozenset[Layer]


def tune(start: Start, default: Trial) -> Outcome | None:
    """Store the fastest choices, and return what they gain, or None if they are the default's."""
    winner, best = default, None
    for candidate in _finalists(start):
        trial = start(candidate, False)
        before, after = in_turns(default, trial, Trial.invoke_time)
        if saved_ms := saving(before, after):
            default_ms = statistics.median(before)
            outcome = Outcome(candidate, default_ms, default_ms - saved_ms)
            if best is None or outcome.speedup > best.speedup:
                winner, best = trial, outcome
    winner.adopt()
    return best


def saving(before: Sequence[float], after: Sequence[float]) -> float:
    """Return the time saved, from a pair of times for each round, or 0 if it may be only noise."""
    ratios = [new / old for old, new in zip(before, after) if old]
    if sum(ratio < 1 for ratio in ratios) < _MIN_SHARE_OF_ROUNDS * len(before):
        return 0
    gain = 1 - statistics.median(ratios)
    return gain * statistics.median(before) if gain >= _MIN_GAIN else 0


def _finalists(start: Start) -> Iterator[Candidate]:
    """Yield the best candidate with depth-first groups and the best without, if they are new."""
    grouped = start(Candidate(), True)
    if (best := _best_by_layer(start, grouped)).algorithms:
        yield best
    ungrouped = start(Candidate(depth_first=False), True)
    if ungrouped.steps != grouped.steps:
        yield _best_by_layer(start, ungrouped)


def _best_by_layer(start: Start, base: Trial) -> Candidate:
    """Return the base's candidate, with each layer given the algorithm that saves it the most."""
    wins = [win for name in algorithm_names() for win in _wins(start, base, name)]
    algorithms: dict[Layer, str] = {}
    for win in sorted(wins, key=lambda win: -win.saved_ms):
        if win.layers.isdisjoint(algorithms):
            algorithms |= dict.fromkeys(win.layers, win.algorithm)
    return base.candidate._replace(algorithms=algorithms)


def _wins(start: Start, base: Trial, algorithm: str) -> Iterator[_Win]:
    """Force an algorithm wherever it applies, and yield the groups of layers that it speeds up."""
    everywhere = {layer: algorithm for step in base.steps for layer in step.layers}
    try:
        trial = start(base.candidate._replace(algorithms=everywhere), True)
    except RuntimeError as error:  # For example, its buffers may pass a limit.
        warn(f"skipping {algorithm}, which failed: {' '.join(str(error).split())}")
        return
    changed = base.steps ^ trial.steps
    if not changed:
        return
    before, after = in_turns(base, trial, Trial.step_times)
    steps = base.steps | trial.steps
    for layers in connected(step.layers for step in steps):
        members = [step for step in steps if step.layers & layers]
        is_changed = not changed.isdisjoint(members)
        if is_changed and (saved_ms := saving(_totals(before, members), _totals(after, members))):
            yield _Win(saved_ms, algorithm, layers)


def connected(sets: Iterable[frozenset[Layer]]) -> set[frozenset[Layer]]:
    """Join the sets that overlap.

    Two plans may fuse nodes differently. Their times can be compared only for a group of nodes that
    no step of either plan crosses.
    """
    groups: dict[Layer, frozenset[Layer]] = {}
    for layers in sets:
        joined = layers.union(*(groups.get(layer, ()) for layer in layers))
        groups |= dict.fromkeys(joined, joined)
    return set(groups.values())


def _totals(rounds: Iterable[StepTimes], steps: Sequence[PlannedStep]) -> list[float]:
    return [sum(times.get(step, 0) for step in steps) for times in rounds]
