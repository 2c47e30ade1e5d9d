"""The package's logger."""

from __future__ import annotations

import logging
import sys

logger = logging.getLogger("tflite_accel")


class _FallbackHandler(logging.Handler):
    """Writes to standard error, but only while the program has no handler of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if logger.handlers == [self] and not (logger.propagate and logging.root.handlers):
            stream = logging.StreamHandler(sys.stderr)
            stream.setFormatter(logging.Formatter("tflite-accel: %(message)s"))
            stream.emit(record)


# `logging.lastResort` would drop everything below a warning.
logger.addHandler(_FallbackHandler())
