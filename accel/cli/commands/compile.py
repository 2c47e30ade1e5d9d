"""`compile`: fill the cache ahead of time, for this machine or for another."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import click

from ...cache import storage, toolchain
from ...delegate import boards, library
from ...delegate.api import Delegate
from ...delegate.options import Options, configure
from ..common import flags
from ..common.model import Model
from ..common.output import say, size_text
from ..common.runtime import Runtime
from ..common.shapes import Named
from ..media.inputs import noise


class _Ahead(Delegate):
    """It stores all that it plans, or else all that the board would."""

    def __init__(self, options: Mapping[str, str], board: boards.Board | None) -> None:
        self._board = board
        super().__init__(options)

    def _configure(self, given: list[tuple[str, object]]) -> Options:
        if not (board := self._board):
            return configure(given)._replace(ahead=True)
        own, theirs = configure(given), configure(given, board=board)
        target = boards.make_target(theirs.tier, 1, own.fuse, own.fast_math, board)
        return own._replace(ahead=True, board=target)


@click.command("compile")
@click.argument("paths", metavar="MODEL...", type=flags.EXISTING_FILE, nargs=-1, required=True)
@click.option("--target", type=click.Choice(list(boards.BOARDS)), help="Compile for that machine.")
@flags.shapes
@flags.signature
@flags.thread_counts
@flags.options
@flags.runtime
def compile_models(
    paths: tuple[Path, ...],
    target: str | None,
    given_shapes: list[Named],
    signature: str | None,
    thread_counts: list[int],
    options: dict[str, str],
    runtime: Runtime,
) -> None:
    """Fill the cache ahead of time, for this machine or another.

    Give the thread counts, options and input shapes that the application will use.
    """
    if hindrance := toolchain.why_no_compiler():
        raise RuntimeError(f"nothing can be compiled here: {hindrance}. Use --target elsewhere.")
    if not storage.is_writable():
        raise RuntimeError(
            f"{storage.folder()} cannot be written: {storage.refusal() or 'read-only'}."
        )
    board = boards.BOARDS[target] if target else None
    models = [Model.read(path, runtime, signature) for path in paths]
    for model, cases in [(model, model.at_each(given_shapes)) for model in models]:
        start = time.perf_counter()
        for threads in thread_counts:
            _plan_all(model, cases, _Ahead(options, board), threads)
        say(f"{model.path.name}: ready in {time.perf_counter() - start:.1f} s")
        for case in cases:
            say(f"  {case.describe()}")
            case.warn_of_placeholders()
    # The library lives beside the kernels, since the folder may be read-only later.
    if target:
        library.write_to_cache(boards.BOARDS[target].tier().architecture)
        boards.mark(target)
    else:
        library.library_path()
    say(f"{storage.folder()} holds {size_text(storage.size())} of kernels and plans.")
    if target:
        say("Copy it to ~/.cache/tflite-accel there, or name it in TFLITE_ACCEL_CACHE_DIR.")


def _plan_all(stored: Model, cases: Sequence[Model], delegate: Delegate, threads: int) -> None:
    """Each case as an interpreter's first shapes, and then as later ones, which are variable."""
    for case in cases:
        session = case.load(delegate, threads)
        if hindrance := delegate._claims.reason_declined:
            raise RuntimeError(hindrance)
        if not all(partition.steps for partition in delegate.report().partitions):
            session.infer(noise(case.inputs))  # its shapes are known only as it runs
        del session
    if others := [case for case in cases if case.shapes != stored.shapes]:
        session = stored.create(delegate, threads)
        with contextlib.suppress(RuntimeError):  # the stored shapes may be mere placeholders
            session.infer(noise(stored.inputs))
        # A plan holds for sizes up to some times its own, so the largest serves the rest.
        for case in sorted(others, key=lambda each: -sum(map(math.prod, each.shapes))):
            session.infer(noise(case.inputs))
