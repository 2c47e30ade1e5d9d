"""The `tflite-accel` command. Nothing in the delegate imports this package."""

from __future__ import annotations

import io
import sys

import click

from .commands import group
from .common.output import printable


def main(arguments: list[str] | None = None) -> None:
    """Run a command, and exit.

    The status is 0 on success, 1 if a check finds a difference, 2 on an error, and 130 on Ctrl-C.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(group.main(arguments, "tflite-accel", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.Abort:
        sys.exit(130)  # Shells report SIGINT as 128 + 2.
    except click.ClickException as error:
        cause = error.format_message()
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}." if error.filename else str(error)
    # Bad input raises these types, in the runtime and in our own code. A bug that raises one of
    # them also gets just a line, with no traceback.
    except (ValueError, RuntimeError, MemoryError) as error:
        cause = str(error) or type(error).__name__
    click.echo(f"Error: {printable(' '.join(cause.split()))}", err=True)
    sys.exit(2)
