"""`exec`: become another program, whose Pythons give the delegate to their interpreters."""

from __future__ import annotations

import contextlib
import json
import os
import signal
from pathlib import Path

import click

from ...delegate.api import Delegate
from ...hosts import startup
from ..common import flags

# Python ignores these signals from its start, and the new program would inherit that.
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


@click.command("exec", context_settings={"allow_interspersed_args": False})
@flags.options
@click.argument("command", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
def execute(options: dict[str, str], command: tuple[str, ...]) -> None:
    """Run an unchanged program with the delegate."""
    Delegate(options)  # A bad option should stop this command, and not surface in the program.
    environment = _inherited_environment()
    environment["PYTHONPATH"] = _python_path(environment.get("PYTHONPATH", ""))
    environment[startup.OPTIONS_VARIABLE] = json.dumps(options)
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in _IGNORED_BY_PYTHON}
    try:
        os.execvpe(command[0], command, environment)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise click.ClickException(f"cannot run {command[0]!r}: {cause}.") from None
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _inherited_environment() -> dict[str, str]:
    """Return the environment with LC_CTYPE as this process was given it.

    In the C locale Python sets LC_CTYPE as it starts, but /proc has the value from before.
    """
    environment = dict(os.environ)
    with contextlib.suppress(OSError):  # /proc may not be mounted.
        entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
        environment.pop("LC_CTYPE", None)
        for name, _, value in (entry.partition("=") for entry in entries):
            if name == "LC_CTYPE":
                environment[name] = value
    return environment


def _python_path(inherited: str) -> str:
    folder = os.path.dirname(os.path.abspath(startup.__file__))
    if os.pathsep in folder:
        raise click.ClickException(f"{folder} cannot go on PYTHONPATH, as its name has a colon.")
    others = inherited.split(os.pathsep) if inherited else []
    return os.pathsep.join([folder, *(entry for entry in others if entry != folder)])
