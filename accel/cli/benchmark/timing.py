"""Time several interpreters fairly on a machine whose speed drifts."""

from __future__ import annotations

import time
from collections.abc import Mapping

from tqdm import trange

from ...delegate.api import Delegate
from ..common.model import Model
from ..common.output import warn
from ..common.runtime import BUILTIN, XNNPACK
from ..common.session import Session
from ..media.inputs import Case

# The contenders are the delegate, OURS, and its peers. PEERS gives each peer's name in prose.
OURS = "tflite-accel"
HALF = "ours in fp16"  # `bench` adds this one where half precision applies.
PEERS = {"xnnpack": "XNNPACK", "builtin": "the builtin kernels"}
# As in an application, XNNPACK takes the nodes that the delegate declines.
KERNELS = {OURS: XNNPACK, HALF: XNNPACK, "xnnpack": XNNPACK, "builtin": BUILTIN}
_PAUSE_SECONDS = 0.03  # This lets the previous contender's threads stop spinning.


def contenders(model: Model, delegate: Delegate, threads: int) -> dict[str, Session]:
    """Return a session with the delegate, and one for each peer that can run the model."""
    sessions = {OURS: model.load(delegate, threads)}
    for name in PEERS:
        try:
            sessions[name] = model.load(None, threads, KERNELS[name])
        except RuntimeError as error:  # For example, only XNNPACK may have some custom operator.
            warn(f"skipping {name}, which failed: {' '.join(str(error).split())}")
    return sessions


def interleaved(
    sessions: Mapping[str, Session], inputs: Case, rounds: int, burst_seconds: float = 0.1
) -> dict[str, list[float]]:
    """Return each session's milliseconds for every inference.

    In each round, the sessions run one after another for `burst_seconds` each.
    """
    times: dict[str, list[float]] = {name: [] for name in sessions}
    for _ in trange(rounds, desc="Timing", unit="round", leave=False, disable=None):
        for name, session in sessions.items():
            time.sleep(_PAUSE_SECONDS)
            times[name] += burst(session, inputs, burst_seconds)
    return times


def burst(session: Session, inputs: Case, seconds: float) -> list[float]:
    """Run a session for some seconds, and return the milliseconds of each inference."""
    session.infer(inputs)  # This wakes the threads and fills the caches.
    times = []
    end = time.perf_counter() + seconds
    stop = 0.0
    while stop < end:
        session.feed(inputs)  # The runtime may have overwritten the inputs' memory.
        start = time.perf_counter()
        session.invoke()
        stop = time.perf_counter()
        times.append((stop - start) * 1e3)
    return times
