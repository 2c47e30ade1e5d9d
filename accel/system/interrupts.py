"""Deliver Ctrl-C, and other signals' exceptions, while the runtime has called back into Python."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import signal
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from ..tflite import abi

# `signal` wraps these functions to try each handler as an enum, which takes most of their time.
_signal = importlib.import_module("_signal")

_FROM_HANDLER = "_tflite_accel_from_signal_handler"
_SIGACTION_WORDS = 19  # glibc's `struct sigaction` has 152 bytes on x86-64 and on AArch64.
_IN_PYTHON = ctypes.cast(ctypes.pythonapi.Py_IncRef, ctypes.c_void_p).value


class Interrupted(BaseException):
    """Carries a signal handler's exception past our own `except` clauses, as its cause."""


@contextlib.contextmanager
def waiting() -> Iterator[None]:
    """Wrap a wait that cannot fail by itself, so that any exception is a signal handler's."""
    try:
        yield
    except Exception as error:
        vars(error)[_FROM_HANDLER] = True
        raise Interrupted from error


def is_interrupt(error: Exception) -> bool:
    """Whether the error came from a signal, and so must reach the program.

    Under a debugger, Ctrl-C arrives as the text of the runtime's own error.
    """
    return _FROM_HANDLER in vars(error) or "KeyboardInterrupt" in str(error)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Postpone Ctrl-C to the end of the block.

    Numba would swallow it in a finalizer, or be left half imported.
    """
    handler = _signal.getsignal(signal.SIGINT)
    arrivals: list[tuple[int, FrameType | None]] = []
    is_python_handler = callable(handler) and _reaches_python()
    is_deferred = is_python_handler and _replace_handler(lambda *call: arrivals.append(call))
    if not is_deferred:
        yield
        return
    try:
        yield
    finally:
        _replace_handler(handler)
        if arrivals and callable(handler):
            handler(*arrivals[0])


def _sigaction() -> ctypes.Array[ctypes.c_void_p]:
    """Return SIGINT's `struct sigaction`, which starts with the address of its C handler."""
    action = (ctypes.c_void_p * _SIGACTION_WORDS)()
    abi.libc.sigaction(signal.SIGINT, None, action)
    return action


def _reaches_python() -> bool:
    """Whether SIGINT's C handler is Python's.

    `signal.getsignal` does not know when a library, such as ROS 2, has installed its own.
    """
    return abi.library_at(_sigaction()[0]) == abi.library_at(_IN_PYTHON)


def _replace_handler(handler: Any) -> bool:
    """Change SIGINT's Python handler alone, and return whether that was possible.

    `signal.signal` also resets the C handler and its flags, so those are restored.
    """
    action = _sigaction()
    try:
        _signal.signal(signal.SIGINT, handler)
    except ValueError:  # Only the main thread may set a handler.
        return False
    abi.libc.sigaction(signal.SIGINT, action, None)
    return True


def raise_on_return(caller: FrameType | None, error: BaseException) -> None:
    """Raise `error` in the frame that called the runtime, in place of its RuntimeError.

    No exception can cross the runtime, but one from a trace function replaces the exception that
    is under way, and ends the tracing. A debugger's trace function is left alone.
    """
    original = error.__cause__ if isinstance(error, Interrupted) and error.__cause__ else error

    def trace(*_: object) -> None:
        raise original.with_traceback(None)

    if caller is not None and sys.gettrace() is None:
        caller.f_trace = trace
        sys.settrace(_trace_nothing)  # A frame's own trace function runs only while tracing is on.


def is_pending() -> bool:
    """Whether `raise_on_return` has an exception waiting to be raised."""
    return sys.gettrace() is _trace_nothing


def _trace_nothing(*_: object) -> None:
    return None
