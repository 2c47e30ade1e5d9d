"""What each step and each operator costs, by the native executor's own clock."""

from __future__ import annotations

import collections
import statistics
import time
from collections.abc import Iterable
from typing import NamedTuple

from ...delegate.api import Delegate
from ...report import FusedStep, Profile, Report
from ..common.model import Model
from ..common.output import ranges_text
from ..media.inputs import noise

# A step that has one of these goes by its name, whatever else is fused into it.
_MAIN_OPERATORS = (
    "CONV",
    "FULLY_CONNECTED",
    "MATMUL",
    "LSTM",
    "RFFT2D",
    "WHILE",
    "POOL",
    "SOFTMAX",
)
_MAX_NAMES = 3


class StepCost(NamedTuple):
    step: FusedStep
    microseconds: float  # the median
    share: float  # of all the steps

    @property
    def gmacs(self) -> float:
        return self.step.macs / self.microseconds / 1e3 if self.microseconds else 0.0

    @property
    def nodes(self) -> str:
        return ranges_text(node.index for node in self.step.nodes)

    @property
    def operators(self) -> str:
        names = [node.name for node in self.step.nodes]
        leading = [name for name in names if any(part in name for part in _MAIN_OPERATORS)]
        return _join_some(sorted(leading) or names, " + ") or f"({self.step.kind})"


class Total(NamedTuple):
    operators: str
    steps: int
    microseconds: float
    share: float  # of an invoke


class Measurement(NamedTuple):
    costs: list[StepCost]
    typical: Profile  # the run of median length
    invoke_ms: float
    runtime_share: float  # of an invoke: declined nodes, and the call itself
    report: Report

    @property
    def totals(self) -> list[Total]:
        """The largest first."""
        groups = collections.defaultdict(list)
        for cost in self.costs:
            groups[cost.operators].append(cost)
        totals = (
            Total(
                name,
                len(costs),
                sum(cost.microseconds for cost in costs),
                sum(cost.share for cost in costs) * (1 - self.runtime_share),
            )
            for name, costs in groups.items()
        )
        return sorted(totals, key=lambda total: -total.microseconds)

    @property
    def declined(self) -> str:
        """The operators, the commonest first."""
        counts = collections.Counter(item.node.name for item in self.report.declined)
        return _join_some((name for name, _ in counts.most_common()), ", ")


def measure(model: Model, threads: int, options: dict[str, str], runs: int) -> Measurement:
    delegate = Delegate(options, enable_internal_profiling=True)
    session, inputs = model.load(delegate, threads), noise(model.inputs)
    profiles, invokes = [], []
    for _ in range(runs):
        session.infer(inputs)  # wakes the threads that slept while the last profile was read
        session.feed(inputs)
        start = time.perf_counter_ns()
        session.invoke()
        invokes.append(time.perf_counter_ns() - start)
        profiles.append(delegate.profile())
    typical = sorted(profiles, key=lambda run: run.duration_ns)[runs // 2]
    steps = [timed.step for timed in typical.steps]
    # A model with control flow may take other steps in other runs.
    alike = [run.steps for run in profiles if [timed.step for timed in run.steps] == steps]
    medians = [statistics.median(t.duration_ns for t in times) / 1e3 for times in zip(*alike)]
    total = sum(medians) or 1
    costs = [StepCost(step, median, median / total) for step, median in zip(steps, medians)]
    runtime_share = statistics.median(
        1 - run.duration_ns / invoke_ns for run, invoke_ns in zip(profiles, invokes)
    )
    invoke_ms = statistics.median(invokes) / 1e6
    return Measurement(costs, typical, invoke_ms, max(runtime_share, 0), delegate.report())


def _join_some(names: Iterable[str], separator: str) -> str:
    distinct = [*dict.fromkeys(names)]
    more = len(distinct) - _MAX_NAMES
    return separator.join(distinct[:_MAX_NAMES]) + f" and {more} more" * (more > 0)
