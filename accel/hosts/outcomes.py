"""Say what became of each model under `install` or `exec`. A host is an API that runs models."""

from __future__ import annotations

import contextlib
import functools
import mmap
import shutil
import sys
from collections.abc import Sequence

from ..system.logs import logger

# A program that is linked with a runtime, statically or not, has one of these among its strings.
_SIGNS_OF_A_RUNTIME = b"TfLiteInterpreter", b"libtensorflowlite", b"libLiteRt", b"TfLiteXNNPack"


def reached(host: str, model: str) -> None:
    logger.info("%s gets the delegate", model)  # The delegate's own messages cannot name it.
    _note(True, f"{model} ({host})")


def left_alone(host: str, model: str, reason: str) -> None:
    logger.info("%s is left alone: %s", model, reason)
    _note(False, f"{model} ({host}) was left alone, since {reason}")


@functools.lru_cache(maxsize=64)  # A server may make an interpreter for each request.
def failed(host: str, model: str, cause: str) -> None:
    logger.warning("the runtime runs %s without the delegate: %s", model, " ".join(cause.split()))
    _note(False, f"the delegate failed on {model} ({host})")


def warn_of_native_host(command: Sequence[str]) -> None:
    """Warn if `exec` is about to become a C program, in which no Python would say anything."""
    with (
        contextlib.suppress(OSError, ValueError),  # The file may be missing, unreadable or empty.
        open(shutil.which(command[0]) or "", "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        if content[:4] == b"\x7fELF" and any(content.find(s) >= 0 for s in _SIGNS_OF_A_RUNTIME):
            logger.warning(
                "exec cannot reach the runtime in %r, which is not a Python program. Have it load "
                "the library that `tflite-accel info --json` names as an external delegate.",
                command[0],
            )


def _note(is_reached: bool, text: str) -> None:
    if summary := sys.modules.get("_tflite_accel_summary"):  # Only `exec` imports it.
        summary.note(is_reached, text)
