"""Decide when a set of input shapes has come often enough to be worth an optional plan.

A plan is optional if the shapes can run without it: on a plan with variable sizes, or on the
runtime's kernels once a partition has all the plans that it may keep. The rules count runs and not
seconds, so a program gets the same plans at the same points each time. Their figures are estimates.
"""

from __future__ import annotations

import math

from ..graph.plan.format import Plan, Register, Summary
from ..runtime.linker import Program

# The first optional plan waits for this many runs, and more for each node that it must plan.
_FIRST_RUNS, _RUNS_PER_NODE = 16, 2
# Kernels for variable sizes are chosen for many rows. They lose much only where each weight meets
# fewer rows than this. Other shapes gain little from a plan of their own, and so wait longer.
_FEW_ROWS = 256
_SMALL_GAIN_WAIT = 64
# On fewer pixels than this, Winograd spends its time on its enlarged filter, and loses to a GEMM.
# Such shapes wait only until their losses add up to the cost of a plan.
_FEW_PIXELS = 32
_WEIGHTS_PER_PLANNED_NODE = 500_000  # One run's loss on so many weights pays for planning a node.
_PACKING_RUNS = 3  # The losses of so many runs pay for packing the weights again.
# A run with this many multiply-adds for each node takes about as long as making its plan.
_MACS_PER_PLANNED_NODE = 10_000_000


class Recurrence:
    """The runs that an optional plan needs. They double with each, so such plans soon grow rare."""

    def __init__(self, node_count: int) -> None:
        self._node_count = node_count
        self._factor = 1

    @property
    def runs(self) -> int:
        return self._factor * (_FIRST_RUNS + _RUNS_PER_NODE * self._node_count)

    def note_plan(self) -> None:
        self._factor *= 2

    def fewest_runs(self, plan: Plan) -> int:
        """Return a lower bound on `runs_to_replace`, for any shapes that a plan serves."""
        has_winograd = any(map(_is_winograd, plan.summaries))
        return self._factor * (_PACKING_RUNS + 1) if has_winograd else self.runs

    def runs_to_replace(self, program: Program) -> int:
        """Return the runs after which the shapes that a program is sized for get a fixed plan."""
        macs = weights = losing_weights = 0.0
        for summary in program.plan.summaries:
            rows = math.prod(map(program.size, summary.output_shape[:-1]))
            own_weights = program.size(summary.macs) / max(rows, 1)
            macs, weights = macs + program.size(summary.macs), weights + own_weights
            if _is_winograd(summary) and rows < _FEW_PIXELS:
                losing_weights += own_weights
        runs = self.runs * (1 if macs < _FEW_ROWS * weights else _SMALL_GAIN_WAIT)
        if not losing_weights:
            return runs
        planning = math.ceil(_WEIGHTS_PER_PLANNED_NODE * self._node_count / losing_weights)
        return min(runs, self._factor * (_PACKING_RUNS + planning))

    def repays_planning(self, plan: Plan) -> bool:
        """Whether making a plan like this one costs less than one run on the runtime's kernels."""
        counts = (summary.macs for summary in plan.summaries)
        macs = sum(plan.registers[n.number] if isinstance(n, Register) else n for n in counts)
        return macs >= _MACS_PER_PLANNED_NODE * self._node_count


def _is_winograd(summary: Summary) -> bool:
    return "winograd" in summary.kind
