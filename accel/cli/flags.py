"""The arguments and options that several commands share."""

from __future__ import annotations

from pathlib import Path

import click

from .runtime import RUNTIMES, find_runtime
from .shapes import parse_shapes

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
NEW_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)
THREADS = click.IntRange(1, 256)


def _options(_context: object, _parameter: object, pairs: tuple[str, ...]) -> dict[str, str]:
    for pair in pairs:
        if "=" not in pair:
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE.")
    return dict(pair.split("=", 1) for pair in pairs)


model = click.argument("model", type=EXISTING_FILE)
models = click.argument("models", metavar="MODEL...", type=EXISTING_FILE, nargs=-1, required=True)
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
    callback=_options,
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
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON and nothing else.")
