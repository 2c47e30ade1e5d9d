"""The `tflite-accel` command. Nothing in the delegate imports this package."""

from __future__ import annotations

import io
import sys

import click

from .commands import group
from .common.output import printable


def main(arguments: list[str] | None = None) -> None:
    """Run a command. The exit status is 1 if a check finds a difference, and 2 on an error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(group.main(arguments, "tflite-accel", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.Abort:
        sys.exit(130)
    except click.ClickException as error:
        cause = error.format_message()
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}." if error.filename else str(error)
    # The runtime and our own code raise these for bad input.
    except (ValueError, RuntimeError, MemoryError) as error:
        cause = str(error) or type(error).__name__
    click.echo(f"Error: {printable(' '.join(cause.split()))}", err=True)
    sys.exit(2)
