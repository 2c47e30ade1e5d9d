"""`run`: one inference on the user's own files."""

from __future__ import annotations

import math
from pathlib import Path

import click
import numpy as np

from .. import Delegate
from ..ops.core.model import Array
from . import flags
from .inputs import Normalization, read_inputs
from .labels import read_labels
from .output import print_table, say, shape_text
from .runtime import Detail, Runtime, infer


def _numbers(_context: object, flag: click.Parameter, text: str | None) -> tuple[float, ...] | None:
    if text is None:
        return None
    numbers = tuple(click.FLOAT(part) for part in text.split(","))
    if not all(map(math.isfinite, numbers)) or (flag.name == "scale" and 0 in numbers):
        raise click.BadParameter(f"pixels cannot be normalized with {text}.")
    return numbers


@click.command()
@flags.model
@click.argument("inputs", metavar="INPUT...", type=flags.EXISTING_FILE, nargs=-1, required=True)
@click.option("--labels", type=flags.EXISTING_FILE, help="Class names, one on each line.")
@click.option("--top", type=click.IntRange(1), default=5, help="How many classes to print.")
@click.option("--mean", metavar="X[,X,X]", callback=_numbers, help="Subtracted from each pixel.")
@click.option("--scale", metavar="X[,X,X]", callback=_numbers, help="Then divides each pixel.")
@click.option("--save", type=flags.NEW_FILE, help="Write the outputs to this .npz file.")
@flags.threads
@flags.options
@flags.runtime
def run(
    model: Path,
    inputs: tuple[Path, ...],
    labels: Path | None,
    top: int,
    mean: tuple[float, ...] | None,
    scale: tuple[float, ...] | None,
    save: Path | None,
    threads: int,
    options: dict[str, str],
    runtime: Runtime,
) -> None:
    """Run a model on pictures or .npy files.

    Give one file for each of the model's inputs. --mean and --scale default to 127.5. With
    neither, an 8-bit input takes the pixels over its whole range.
    """
    interpreter = runtime.load(model, Delegate(options), threads)
    outputs = infer(interpreter, read_inputs(inputs, interpreter, Normalization(mean, scale)))
    details = interpreter.get_output_details()
    if save:
        with save.open("wb") as file:
            np.savez(file, *outputs)
    real = [_dequantized(values, detail) for values, detail in zip(outputs, details)]
    if real and 1 < real[0].size == max(real[0].shape):
        _print_classes(real[0].ravel(), labels, top)
    elif labels:
        shape = shape_text(real[0].shape) if real else "missing"
        raise ValueError(f"--labels needs a list of class scores, but the first output is {shape}.")
    else:
        _print_summary(real, details)
    if save:
        say(f"Saved the outputs in {save}.")


def _dequantized(values: Array, detail: Detail) -> Array:
    scale, zero_point = detail["quantization"]
    return (values.astype(float) - zero_point) * scale if scale else values.astype(float)


def _print_classes(scores: Array, labels: Path | None, top: int) -> None:
    best = np.argsort(-scores, kind="stable")[:top].tolist()
    if labels:
        names = read_labels(labels, len(scores))
        rows = [(f"{scores[index]:.4f}", index, names.get(index, "")) for index in best]
        print_table([">Score", ">Class", "Label"], rows)
    else:
        print_table([">Score", ">Class"], [(f"{scores[index]:.4f}", index) for index in best])


def _print_summary(outputs: list[Array], details: list[Detail]) -> None:
    rows = []
    for values, detail in zip(outputs, details):
        extremes = [f"{values.min():.4g}", f"{values.max():.4g}"] if values.size else ["", ""]
        kind = np.dtype(detail["dtype"]).name
        rows.append((detail["name"], shape_text(values.shape), kind, *extremes))
    print_table(["Output", ">Shape", ">Type", ">Least", ">Greatest"], rows)
