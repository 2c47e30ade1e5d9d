"""Run a model with and without the delegate, and compare it with the reference kernels."""

import statistics
import sys
from pathlib import Path

import click
from common import model_or_generated

from tflite_accel import Delegate
from tflite_accel.cli import flags, machine
from tflite_accel.cli.inputs import noise
from tflite_accel.cli.runtime import REFERENCE, find_runtime, infer
from tflite_accel.cli.timing import interleaved
from tflite_accel.cli.verification import error


@click.command(help=__doc__)
@click.argument("model", type=flags.EXISTING_FILE, required=False)
def main(model: Path | None) -> None:
    print(f"Model: {model}" if model else "To run a real model: make demo MODEL=file.tflite")
    model, runtime, delegate = model_or_generated(model), find_runtime("litert"), Delegate()
    field = {"stock": runtime.load(model), "ours": runtime.load(model, delegate)}
    report, inputs = delegate.report(), noise(field["stock"])
    taken = sum(len(partition.nodes) for partition in report.partitions)
    times = interleaved(field, inputs, rounds=10)
    stock, ours = (statistics.median(times[name]) for name in field)
    print(f"CPU: {machine.cpu_name()}; tier {report.tier}; one thread")
    print(f"Delegated: {taken} of {taken + len(report.declined)} nodes")
    print(f"Without the delegate: {stock:8.2f} ms  ({runtime}, XNNPACK)")
    print(f"With the delegate:    {ours:8.2f} ms  ({stock / ours:.2f} times the speed)")

    want = infer(runtime.load(model, kernels=REFERENCE), inputs)
    got = infer(runtime.load(model, Delegate(), kernels=REFERENCE), inputs)
    worst = max(map(error, got, want))
    verdict = f"no, off by {worst:.1e} of the largest value" if worst else "yes, bit for bit"
    print(f"Outputs equal the reference kernels': {verdict}")
    if worst:
        print("Floats may round differently; `tflite-accel verify` tells rounding from a fault.")


if __name__ == "__main__":
    try:
        main()
    except (ValueError, RuntimeError) as problem:
        sys.exit(f"Error: {problem}")
