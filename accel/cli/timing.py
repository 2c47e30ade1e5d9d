"""Time several interpreters fairly on a machine whose speed drifts."""

from __future__ import annotations

import time
from collections.abc import Mapping

from tqdm import trange

from ..ops.core.model import Array
from .runtime import Interpreter, feed, infer

_BURST_SECONDS = 0.1
_PAUSE_SECONDS = 0.03  # lets the last contender's threads stop spinning


def interleaved(
    field: Mapping[str, Interpreter], inputs: list[Array], rounds: int
) -> dict[str, list[float]]:
    """Milliseconds for each inference. In a round, each contender runs for a short burst."""
    times: dict[str, list[float]] = {name: [] for name in field}
    for _ in trange(rounds, desc="Timing", unit="round", leave=False, disable=None):
        for name, interpreter in field.items():
            time.sleep(_PAUSE_SECONDS)
            infer(interpreter, inputs)  # wakes the threads and fills the caches
            end = time.perf_counter() + _BURST_SECONDS
            stop = 0.0
            while stop < end:
                feed(interpreter, inputs)  # the runtime reuses the inputs' memory
                start = time.perf_counter()
                interpreter.invoke()
                stop = time.perf_counter()
                times[name].append((stop - start) * 1e3)
    return times
