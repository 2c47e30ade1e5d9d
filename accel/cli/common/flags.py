"""The arguments and options that several commands share."""

from __future__ import annotations

import errno
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ...delegate.options import MAX_THREADS
from .model import Model
from .runtime import RUNTIMES, Runtime, find_runtime
from .shapes import Named, parse_shapes

Command = Callable[..., Any]


class _NewFile(click.Path):
    """A path to write. Its folder must exist, so that a mistake shows before the work is done."""

    def convert(self, *arguments: Any) -> Any:  # type: ignore[override]
        path: Any = super().convert(*arguments)
        if not path.parent.is_dir():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        return path


EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
NEW_FILE = _NewFile(dir_okay=False, writable=True, path_type=Path)
THREADS = click.IntRange(1, MAX_THREADS)


def _parse_options(_context: object, _parameter: object, pairs: tuple[str, ...]) -> dict[str, str]:
    for pair in pairs:
        if "=" not in pair:
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE.")
    return dict(pair.split("=", 1) for pair in pairs)


threads = click.option("--threads", type=THREADS, default=1, help="Threads to run on.")
thread_counts = click.option(
    "--threads",
    "thread_counts",
    metavar="N,N...",
    default="1",
    callback=lambda _c, _p, text: [THREADS(count) for count in text.split(",")],
    help="Thread counts, such as 1,4.",
)
runtime = click.option(
    "--runtime",
    type=click.Choice(list(RUNTIMES)),
    callback=lambda _c, _p, name: find_runtime(name),
    help="The runtime to use.  [default: the first that is installed]",
)
options = click.option(
    "--option",
    "-o",
    "options",
    metavar="KEY=VALUE",
    multiple=True,
    callback=_parse_options,
    help="A delegate option. Can be repeated.",
)
shapes = click.option(
    "--shape",
    "given_shapes",
    metavar="[NAME=]N,N...",
    multiple=True,
    callback=parse_shapes,
    help="The shape of an input. Can be repeated.",
)
signature = click.option(
    "--signature", metavar="KEY", help="The signature to run.  [default: the model's first]"
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON and nothing else.")


def model(command: Command) -> Command:
    """Add MODEL and the flags that say how to run it, and pass them on as one `Model`."""

    @click.argument("model", type=EXISTING_FILE)
    @shapes
    @signature
    @runtime
    @functools.wraps(command)
    def with_model(
        model: Path, given_shapes: list[Named], signature: str | None, runtime: Runtime, **rest: Any
    ) -> Any:
        return command(Model.read(model, runtime, signature).at(given_shapes), **rest)

    return with_model
