"""`profile`: where the time goes."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any

import click

from ...report import Profile
from ..benchmark.costs import Measurement, StepCost, measure
from ..common import flags
from ..common.model import Model
from ..common.output import counted, print_json, print_table, say, shape_text
from ..common.session import Shape

HEADERS = ("Nodes", "Kernel", ">Input", ">Output", ">us", ">Share", ">GMAC/s")


@click.command()
@flags.model
@click.option("--trace", type=flags.NEW_FILE, help="Write a Chrome trace, for Perfetto.")
@click.option("--plot", type=flags.NEW_FILE, help="Write a chart: .png, .svg or .pdf.")
@click.option("--runs", type=click.IntRange(1), default=20, help="Runs to take medians over.")
@flags.as_json
@flags.threads
@flags.options
def profile(
    model: Model,
    trace: Path | None,
    plot: Path | None,
    runs: int,
    as_json: bool,
    threads: int,
    options: dict[str, str],
) -> None:
    """Time each fused step inside the native executor."""
    model.require_real_shapes()
    if plot:
        from ..benchmark import charts

        charts.require_known_format(plot)
    measured = measure(model, threads, options, runs)
    if not (costs := measured.costs):
        raise ValueError(f"The delegate runs no step of {model.path}; `inspect` says why.")
    if trace:
        trace.write_text(json.dumps(_chrome_trace(measured.typical)))
    if plot:
        steps_ms = sum(cost.microseconds for cost in costs) / 1e3
        title = f"{model.path.name}: {steps_ms:.2f} ms in {counted(len(costs), 'step')}"
        charts.plot_steps(plot, title, [(_chart_label(c), c.microseconds, c.share) for c in costs])
    if as_json:
        print_json(_as_json(measured) | model.as_json())
        return
    print_table(HEADERS, map(table_row, costs))
    say()
    _print_totals(measured)
    say()
    say(model.describe())
    say(
        f"An invoke takes {measured.invoke_ms:.3f} ms, "
        f"of which {measured.runtime_share:.1%} is left to the runtime."
    )


def _print_totals(measured: Measurement) -> None:
    rest = f"The runtime: {measured.declined or 'only the call itself'}"
    runtime_us = measured.runtime_share * measured.invoke_ms * 1e3
    rows = [*measured.totals, (rest, "", runtime_us, measured.runtime_share)]
    print_table(
        ["Operators", ">Steps", ">us", ">Of an invoke"],
        [(name, steps, f"{us:.1f}", f"{share:.1%}") for name, steps, us, share in rows],
    )


def _as_json(measured: Measurement) -> dict[str, object]:
    return {
        "invoke_ms": measured.invoke_ms,
        "steps": [
            dataclasses.asdict(cost.step) | {"median_us": cost.microseconds, "share": cost.share}
            for cost in measured.costs
        ],
        "operators": [
            dict(zip(("name", "steps", "median_us", "share"), total)) for total in measured.totals
        ],
        "runtime_share": measured.runtime_share,
    }


def table_row(cost: StepCost) -> tuple[str, ...]:
    step = cost.step
    return (
        cost.nodes,
        step.kind,
        _brief(step.input_shapes[0]) if step.input_shapes else "",
        _brief(step.output_shape),
        f"{cost.microseconds:.1f}",
        f"{cost.share:.1%}",
        f"{cost.gmacs:.1f}" if step.macs else "",
    )


def _chart_label(cost: StepCost) -> str:
    """Return a step's label in the chart."""
    first, _, rest = cost.nodes.partition(",")
    nodes = f"{first},..." if "," in rest else cost.nodes
    return f"{nodes}: {cost.operators}, {_brief(cost.step.output_shape)}"


def _brief(shape: Shape) -> str:
    """Format a shape without a leading batch of one, since the columns are narrow."""
    return shape_text(shape[1:] if len(shape) > 1 and shape[0] == 1 else shape)


def _chrome_trace(run: Profile) -> dict[str, Any]:
    """Return Trace Event Format: an "M" event names each thread, and an "X" event is a task."""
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
