"""`profile`: where the time goes, by the native executor's own clock."""

from __future__ import annotations

import dataclasses
import json
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

import click

from .. import Delegate
from ..report import FusedStep, Profile
from . import flags
from .inputs import noise
from .output import counted, print_json, print_table, ranges_text, say, shape_text
from .runtime import Runtime, feed, infer


class StepCost(NamedTuple):
    step: FusedStep
    microseconds: float  # the median
    share: float

    @property
    def gmacs(self) -> float:
        return self.step.macs / self.microseconds / 1e3 if self.microseconds else 0.0

    @property
    def nodes(self) -> str:
        return ranges_text(node.index for node in self.step.nodes)


class Measurement(NamedTuple):
    costs: list[StepCost]
    typical: Profile  # the run of median length
    invoke_ms: float


def measure(
    runtime: Runtime, model: Path, threads: int, options: dict[str, str], runs: int
) -> Measurement:
    delegate = Delegate(options, enable_internal_profiling=True)
    interpreter = runtime.load(model, delegate, threads)
    inputs = noise(interpreter)
    profiles, invokes = [], []
    for _ in range(runs):
        infer(interpreter, inputs)  # wakes the threads that slept while the last profile was read
        feed(interpreter, inputs)
        start = time.perf_counter()
        interpreter.invoke()
        invokes.append(time.perf_counter() - start)
        profiles.append(delegate.profile())
    typical = sorted(profiles, key=lambda run: run.duration_ns)[runs // 2]
    if not typical.steps:
        raise ValueError(f"The delegate runs no step of {model}; `inspect` says why.")
    steps = [timed.step for timed in typical.steps]
    # A model with control flow may take other steps in other runs.
    alike = [run.steps for run in profiles if [timed.step for timed in run.steps] == steps]
    medians = [statistics.median(t.duration_ns for t in times) / 1e3 for times in zip(*alike)]
    total = sum(medians) or 1
    costs = [StepCost(step, median, median / total) for step, median in zip(steps, medians)]
    return Measurement(costs, typical, statistics.median(invokes) * 1e3)


@click.command()
@flags.model
@click.option("--trace", type=flags.NEW_FILE, help="Write a Chrome trace, for Perfetto.")
@click.option("--plot", type=flags.NEW_FILE, help="Write a chart: .png, .svg or .pdf.")
@click.option("--runs", type=click.IntRange(1), default=20, help="Runs to take medians over.")
@flags.as_json
@flags.threads
@flags.options
@flags.runtime
def profile(
    model: Path,
    trace: Path | None,
    plot: Path | None,
    runs: int,
    as_json: bool,
    threads: int,
    options: dict[str, str],
    runtime: Runtime,
) -> None:
    """Time each fused step inside the native executor."""
    costs, typical, invoke_ms = measure(runtime, model, threads, options, runs)
    steps_ms = sum(cost.microseconds for cost in costs) / 1e3
    if trace:
        trace.write_text(json.dumps(_chrome_trace(typical)))
    if plot:
        from .charts import plot_steps

        bars = [(f"{c.nodes}  {c.step.kind}", c.microseconds, c.share) for c in costs]
        plot_steps(plot, f"{model.name}: {steps_ms:.2f} ms in {counted(len(costs), 'step')}", bars)
    if as_json:
        steps = [
            dataclasses.asdict(c.step) | {"median_us": c.microseconds, "share": c.share}
            for c in costs
        ]
        print_json({"invoke_ms": invoke_ms, "steps": steps})
        return
    print_table(HEADERS, map(table_row, costs))
    say()
    say(f"The steps take {steps_ms:.3f} ms of an invoke's {invoke_ms:.3f} ms.")


HEADERS = ("Nodes", "Kernel", ">Input", ">Output", ">us", ">Share", ">GMAC/s")


def table_row(cost: StepCost) -> tuple[str, ...]:
    step = cost.step
    shapes = (*step.input_shapes[:1], step.output_shape)
    # A batch of one goes without saying, and the columns are narrow.
    texts = [
        shape_text(shape[1:] if shape[:1] == (1,) and shape[1:] else shape) for shape in shapes
    ]
    return (
        cost.nodes,
        step.kind,
        texts[0] if step.input_shapes else "",
        texts[-1],
        f"{cost.microseconds:.1f}",
        f"{cost.share:.1%}",
        f"{cost.gmacs:.1f}" if step.macs else "",
    )


def _chrome_trace(run: Profile) -> dict[str, Any]:
    threads = sorted({task.thread for timed in run.steps for task in timed.tasks})
    names = {thread: f"worker {thread}" if thread else "caller" for thread in threads}
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": thread, "args": {"name": name}}
        for thread, name in names.items()
    ]
    for timed in run.steps:
        about = {
            "nodes": [f"{node}: {node.output}" for node in timed.step.nodes],
            "kernels": timed.step.kernels,
            "output": shape_text(timed.step.output_shape),
        }
        events += (
            {
                "ph": "X",
                "name": timed.step.kind,
                "pid": 1,
                "tid": task.thread,
                "ts": task.start_ns / 1e3,
                "dur": (task.stop_ns - task.start_ns) / 1e3,
                "args": about,
            }
            for task in timed.tasks
        )
    return {"traceEvents": events}
