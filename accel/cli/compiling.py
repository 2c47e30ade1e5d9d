"""`compile`: fill the cache ahead of time, for this machine or for another."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import click

from .. import Delegate, boards, library
from ..jit import cache, toolchain
from ..ops.core.tiers import Target
from ..options import Options, configure
from . import flags, shapes
from .inputs import noise
from .output import say, size_text
from .runtime import XNNPACK, Interpreter, Runtime, infer
from .shapes import Shape


class _Ahead(Delegate):
    """It stores all that it plans, or else all that the board would."""

    def __init__(self, options: Mapping[str, str], board: boards.Board | None) -> None:
        self._board = board
        super().__init__(options)

    def _configure(self, given: list[tuple[str, object]]) -> Options:
        if not (board := self._board):
            return replace(configure(given), ahead=True)
        own, theirs = configure(given), configure(given, board=board)
        target = Target(theirs.tier, fuse=own.fuse, fast_math=own.fast_math, **board.cache_sizes)
        return replace(own, ahead=True, board=target)


@click.command("compile")
@flags.models
@click.option("--target", type=click.Choice(list(boards.BOARDS)), help="Compile for that machine.")
@flags.shapes
@flags.thread_counts
@flags.options
@flags.runtime
def compile_models(
    models: tuple[Path, ...],
    target: str | None,
    given_shapes: list[shapes.Named],
    thread_counts: list[int],
    options: dict[str, str],
    runtime: Runtime,
) -> None:
    """Fill the cache ahead of time, for this machine or another.

    Give the thread counts, options and input shapes that the application will use.
    """
    if hindrance := toolchain.hindrance():
        raise RuntimeError(f"nothing can be compiled here: {hindrance}. Use --target elsewhere.")
    if not cache.is_writable():
        raise RuntimeError(f"{cache.folder()} cannot be written: {cache.refusal() or 'read-only'}.")
    board = boards.BOARDS[target] if target else None
    for model in models:
        start, content = time.perf_counter(), runtime.read(model)
        for threads in thread_counts:
            delegate = _Ahead(options, board)
            fresh = functools.partial(runtime.create, content, delegate, threads, XNNPACK)
            with runtime.naming(model):
                _plan_all(fresh, given_shapes, delegate)
        say(f"{model.name}: ready in {time.perf_counter() - start:.1f} s")
    # The library lives beside the kernels, since the folder may be read-only later.
    if target:
        library.write_to_cache(boards.BOARDS[target].tier().architecture)
        boards.mark(target)
    else:
        library.library_path()
    say(f"{cache.folder()} holds {size_text(cache.size())} of kernels and plans.")
    if target:
        say("Copy it to ~/.cache/tflite-accel there, or name it in TFLITE_ACCEL_CACHE_DIR.")


def _plan_all(
    fresh: Callable[[], Interpreter], given: Sequence[shapes.Named], delegate: Delegate
) -> None:
    """Each case as an interpreter's first shapes, and then as later ones, which are variable."""
    interpreter = fresh()
    stored, cases = shapes.stored(interpreter), shapes.cases(interpreter, given)
    if hindrance := delegate._claims.hindrance:
        raise RuntimeError(hindrance)
    for case in cases or [stored]:
        interpreter = fresh()
        shapes.resize(interpreter, case)
        if not all(partition.steps for partition in delegate.report().partitions):
            infer(interpreter, noise(interpreter))  # its shapes are known only as it runs
    if others := [case for case in cases if case != stored]:
        interpreter = fresh()
        with contextlib.suppress(RuntimeError):  # the stored shapes may be mere placeholders
            _run(interpreter, stored)
        # A plan holds for sizes up to some times its own, so the largest serves the rest.
        for case in sorted(others, key=lambda each: -sum(map(math.prod, each))):
            _run(interpreter, case)


def _run(interpreter: Interpreter, case: Sequence[Shape]) -> None:
    shapes.resize(interpreter, case)
    infer(interpreter, noise(interpreter))
