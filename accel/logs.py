"""The package's logger. Importing `logging` would take a twentieth of a warm start, so that waits
until a message could be shown."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import logging


@functools.cache
def logger() -> logging.Logger:
    import logging

    own = logging.getLogger("tflite_accel")

    class Fallback(logging.Handler):
        """Writes to standard error, but only while the program has no handler of its own."""

        def emit(self, record: logging.LogRecord) -> None:
            if own.handlers == [self] and not (own.propagate and logging.root.handlers):
                stream = logging.StreamHandler(sys.stderr)
                stream.setFormatter(logging.Formatter("tflite-accel: %(message)s"))
                stream.emit(record)

    # Python's own last resort would drop everything below a warning.
    own.addHandler(Fallback())
    return own


def info(message: str, *arguments: Any) -> None:
    if "logging" in sys.modules:  # or nothing can have asked for these
        logger().info(message, *arguments, stacklevel=2)


def warning(message: str, *arguments: Any) -> None:
    logger().warning(message, *arguments, stacklevel=2)
