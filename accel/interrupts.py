"""Ctrl-C, and other signals that raise, while the runtime has called back into Python."""

from __future__ import annotations

import contextlib
import signal
import sys
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Hold back Ctrl-C. Numba would swallow it in a finalizer, or be left half imported."""
    handler = signal.getsignal(signal.SIGINT)
    arrivals: list[tuple[int, FrameType | None]] = []
    if not (callable(handler) and _diverted(arrivals)):
        yield
        return
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrivals:
            handler(*arrivals[0])


def _diverted(arrivals: list[tuple[int, FrameType | None]]) -> bool:
    try:
        signal.signal(signal.SIGINT, lambda *arguments: arrivals.append(arguments))
    except ValueError:  # only the main thread has signals
        return False
    return True


def raise_on_return(caller: FrameType | None, error: BaseException) -> None:
    """Raise `error` in the frame that called the runtime, in place of its RuntimeError.

    No exception can cross the runtime, but one from a trace function replaces the exception that
    is under way, and ends the tracing. A debugger's trace function is left alone.
    """

    def trace(*_: object) -> None:
        raise error.with_traceback(None)

    if caller is not None and sys.gettrace() is None:
        caller.f_trace = trace
        sys.settrace(_trace_nothing)


def is_pending() -> bool:
    return sys.gettrace() is _trace_nothing


def _trace_nothing(*_: object) -> None:
    return None
