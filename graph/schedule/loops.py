"""The step that a scan lowers to: a body of other steps, which the executor runs repeatedly."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from ...ops.compute.copy.move import Move
from ...ops.compute.copy.update import CopyForUpdate, WriteBack
from ...ops.compute.step import Step
from ...ops.core.algebra import Size
from ...ops.core.tensor import Tensor
from ...ops.registry.scan import Scan
from ..ir.graph import Graph
from ..ir.schedule import Schedule


class LoopView(NamedTuple):
    """A tensor of the body that lies inside a tensor outside the loop."""

    inner: Tensor
    outer: Tensor
    stride: Size  # The view advances by this many bytes after each iteration.


class Loop(Step):
    """To the steps around it, a loop is one step that reads and writes all that its body does."""

    def __init__(self, scan: Scan, steps: list[Step], views: list[LoopView]) -> None:
        internal = {tensor for step in steps for tensor in step.outputs}
        internal.update(view.inner for view in views)
        read = [tensor for step in steps for tensor in step.reads() if tensor not in internal]
        read += [rows.whole for rows in scan.read] + [value.last for value in scan.carried]
        read += [scan.test.flag] if scan.test else []
        super().__init__([*dict.fromkeys(read)], *scan.outputs)
        self.iterations = scan.iterations
        self.test = scan.test
        self.steps = steps
        self.views = views
        counted = 1 if scan.iterations is None else scan.iterations
        self.macs = sum(step.macs for step in steps) * counted

    @property
    def fused_kind(self) -> str:
        kinds = (member.fused_kind for step in self.steps for member in step.members)
        name = "branch" if self.test and self.iterations else "loop"
        return f"{name} ({', '.join(dict.fromkeys(kinds))})"


def lower_scan(scan: Scan, lower_body: Callable[[Graph], list[Step]]) -> list[Step]:
    """Return the steps that set up the loop-carried values, and then the loop.

    Each such value lives in its `last` tensor throughout, and the body sees that through a view.
    """
    inputs = scan.inputs
    # Later steps must not reuse a quantized copy that the body makes. It does not outlast its
    # iteration, and a branch may not run at all.
    copies = {t: t.quantized_copies and dict(t.quantized_copies) for t in inputs}
    steps = lower_body(Graph(scan.body, scan.results, inputs + scan.arguments))
    for tensor, earlier in copies.items():
        tensor.quantized_copies = earlier

    views = [LoopView(value.before, value.last, stride=0) for value in scan.carried]
    views += [LoopView(row, whole, row.nbytes) for whole, row in scan.read]
    for whole, row in scan.written:
        views.append(LoopView(row.like(row.shape), whole, row.nbytes))
        steps.append(Move(row, views[-1].inner))
    steps += [WriteBack(value.after, value.before) for value in scan.carried]
    return [
        *(CopyForUpdate(value.first, value.last) for value in scan.carried),
        Loop(scan, steps, views),
    ]


def loop_bodies(schedule: Schedule) -> Iterator[tuple[Loop, Schedule]]:
    """Yield each loop of a finished schedule, with a schedule of its own for its body."""
    for loop in schedule.steps:
        if not isinstance(loop, Loop):
            continue
        owners = {t: schedule.aliases.owner(t) for t in (*loop.inputs, *loop.outputs)}
        external = {*owners, *owners.values(), *(view.inner for view in loop.views)}
        # No padding follows a view if none follows the outer tensor, which a constant may lack too.
        without_slack = schedule.without_slack.union(
            view.inner
            for view in loop.views
            if owners[view.outer] in schedule.without_slack or owners[view.outer].is_known
        )
        body = replace(schedule, steps=loop.steps, external=external, without_slack=without_slack)
        yield loop, replace(body, inputs=external, outputs=())
