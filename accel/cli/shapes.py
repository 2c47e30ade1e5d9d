"""The `--shape` flag: sizes for a model's variable inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import click

from .runtime import Interpreter

Shape = tuple[int, ...]
_LARGEST = 2**31 - 1


class Named(NamedTuple):
    name: str  # empty for a model's only input
    shape: Shape


def parse_shapes(_context: object, _parameter: object, texts: tuple[str, ...]) -> list[Named]:
    found = []
    for text in texts:
        name, _, numbers = text.rpartition("=")
        sizes = [size.strip() for size in numbers.split(",")]
        if not all(size.isdecimal() and len(size) < 11 and int(size) <= _LARGEST for size in sizes):
            raise click.BadParameter(f"{text!r} is not a shape such as 1,128 or NAME=1,128.")
        found.append(Named(name, tuple(map(int, sizes))))
    return found


def stored(interpreter: Interpreter) -> list[Shape]:
    return [tuple(detail["shape"].tolist()) for detail in interpreter.get_input_details()]


def cases(interpreter: Interpreter, given: Sequence[Named]) -> list[list[Shape]]:
    """Shapes for all the inputs. An input's second shape goes with the others' second, or last."""
    by_input: list[list[Shape]] = [[] for _ in interpreter.get_input_details()]
    for name, shape in given:
        by_input[_place(interpreter, name)].append(shape)
    columns = [shapes or [own] for shapes, own in zip(by_input, stored(interpreter))]
    count = max(map(len, by_input), default=0)
    return [[column[min(at, len(column) - 1)] for column in columns] for at in range(count)]


def resize(interpreter: Interpreter, shapes: Sequence[Shape]) -> None:
    for detail, shape in zip(interpreter.get_input_details(), shapes, strict=True):
        if tuple(detail["shape"]) != shape:
            interpreter.resize_tensor_input(detail["index"], shape)
    interpreter.allocate_tensors()


def _place(interpreter: Interpreter, name: str) -> int:
    names = [detail["name"] for detail in interpreter.get_input_details()]
    if not name and len(names) == 1:
        return 0
    # A converter wraps the name that the author gave, as in serving_default_ids:0.
    short = [each.removeprefix("serving_default_").removesuffix(":0") for each in names]
    for known in (names, short):
        if name and name in known:
            return known.index(name)
    problem = f"the model has no input {name!r}" if name else "it needs a name, as in NAME=1,128"
    raise click.UsageError(f"--shape: {problem}. The inputs are {', '.join(map(repr, short))}.")
