"""`bench`: the delegate beside the runtime's own kernels."""

from __future__ import annotations

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import click
import numpy as np

from .. import Delegate
from . import flags, machine
from .inputs import noise
from .output import counted, print_json, print_table, say, warn
from .runtime import BUILTIN, RUNTIMES, XNNPACK, Runtime
from .timing import interleaved

OURS = "tflite-accel"
# As in an application, XNNPACK takes the nodes that the delegate declines.
_KERNELS = {OURS: XNNPACK, "xnnpack": XNNPACK, "builtin": BUILTIN}


@click.command()
@flags.models
@flags.thread_counts
@click.option("--rounds", type=click.IntRange(1), default=10, help="Turns for each contender.")
@flags.as_json
@flags.options
@flags.runtime
def bench(
    models: tuple[Path, ...],
    thread_counts: list[int],
    rounds: int,
    as_json: bool,
    options: dict[str, str],
    runtime: Runtime,
) -> None:
    """Time the delegate beside XNNPACK and the builtin kernels."""
    about = machine.describe() | {"runtime": str(runtime)}
    results = []
    for model in models:
        for threads in thread_counts:
            results.append(_measure(runtime, model, threads, options, rounds))
            if not as_json:
                _print_result(results[-1])
    hazards = machine.timing_hazards(max(thread_counts))
    if runtime.name == "tflite-runtime":
        hazards.append("tflite-runtime gives XNNPACK only float operators; LiteRT is faster.")
    if as_json:
        print_json({"machine": about, "warnings": hazards, "results": results})
    else:
        say(f"{about['cpu']}, tier {about['tier']}, {runtime}")
        say("A ratio above 1 means that tflite-accel is faster. Start-up and memory are")
        say("those of a new process, up to its first result, with a warm kernel cache.")
    for hazard in hazards:
        warn(hazard)


def _measure(
    runtime: Runtime, model: Path, threads: int, options: dict[str, str], rounds: int
) -> dict[str, Any]:
    field = {OURS: runtime.load(model, Delegate(options), threads)}
    for name in ("xnnpack", "builtin"):
        try:
            field[name] = runtime.load(model, None, threads, _KERNELS[name])
        except RuntimeError as error:  # such as a custom operator that only XNNPACK has
            warn(f"leaving out {name}, as {' '.join(str(error).split())}")
    times = interleaved(field, noise(field[OURS]), rounds)
    contenders = {
        name: {
            "median_ms": float(np.median(samples)),
            "p90_ms": float(np.percentile(samples, 90)),
            "ratio": float(np.median(samples) / np.median(times[OURS])),
            "runs": len(samples),
            **_start_up(runtime, model, _KERNELS[name], threads, options if name == OURS else None),
        }
        for name, samples in times.items()
    }
    return {"model": str(model), "threads": threads, "contenders": contenders}


def _start_up(
    runtime: Runtime, model: Path, kernels: str, threads: int, options: dict[str, str] | None
) -> dict[str, float]:
    job = json.dumps([RUNTIMES[runtime.name], str(model), kernels, threads, options])
    command = [sys.executable, str(Path(__file__).with_name("first_result.py")), job]
    start = time.perf_counter()
    child = subprocess.run(command, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if child.returncode:
        cause = child.stderr.strip().rpartition("\n")[2]
        raise RuntimeError(f"{model} fails in a new process, status {child.returncode}: {cause}")
    return {"startup_s": seconds, "peak_mib": int(child.stdout.split()[-1]) / 1024}


def _print_result(result: dict[str, Any]) -> None:
    say(f"{Path(result['model']).name}, {counted(result['threads'], 'thread')}", "bold")
    columns = {
        ">Median ms": "{median_ms:.3f}",
        ">p90 ms": "{p90_ms:.3f}",
        ">Ratio": "{ratio:.2f}x",
        ">Start-up s": "{startup_s:.2f}",
        ">Peak MiB": "{peak_mib:.0f}",
    }
    rows = [
        (name, *(cell.format(**figures) for cell in columns.values()))
        for name, figures in result["contenders"].items()
    ]
    print_table(["Kernels", *columns], rows)
    say()
