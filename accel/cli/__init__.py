"""The `tflite-accel` command. Nothing in the delegate imports this package."""

from __future__ import annotations

import io
import os
import sys

from . import commands
from .common.output import printable


def main(arguments: list[str] | None = None) -> None:
    """Run a command, and exit.

    The status is 0 on success, 1 if a check fails, 2 on an error, and 130 on Ctrl-C.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(commands.dispatch(sys.argv[1:] if arguments is None else arguments))
    except KeyboardInterrupt:
        sys.exit(130)  # Shells report SIGINT as 128 + 2.
    except BrokenPipeError:  # A reader such as `head` has left, and Python must not flush to it.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}." if error.filename else str(error)
    # Bad input raises these types, in the runtime and in our own code. A bug that raises one of
    # them also gets just a line, with no traceback.
    except (ValueError, RuntimeError, MemoryError) as error:
        cause = str(error) or type(error).__name__
    print(f"Error: {printable(' '.join(cause.split()))}", file=sys.stderr)
    sys.exit(2)
