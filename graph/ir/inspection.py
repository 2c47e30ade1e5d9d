"""Verify or print the graph between passes, as two environment variables ask.

TFLITE_ACCEL_VERIFY_PASSES=1 runs the verifier after every pass. The tests set it.
TFLITE_ACCEL_DUMP_PASSES, which is `all` or pass names with commas between them, prints the graph or
the schedule to standard error after those passes. A plan that comes from the cache runs no passes.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from typing import NamedTuple

from .graph import Graph
from .printer import as_text
from .schedule import Schedule
from .verifier import verify

VERIFY_VARIABLE = "TFLITE_ACCEL_VERIFY_PASSES"
DUMP_VARIABLE = "TFLITE_ACCEL_DUMP_PASSES"


class Inspector(NamedTuple):
    """What to do after each pass."""

    verifies: bool
    dumped: frozenset[str] = frozenset()  # The graph is printed after each of these passes.

    @classmethod
    def from_environment(cls, pass_names: tuple[str, ...] = ()) -> Inspector:
        """Read the settings. With no `pass_names` to choose from, nothing is printed."""
        setting = os.environ.get(DUMP_VARIABLE, "") if pass_names else ""
        return cls(os.environ.get(VERIFY_VARIABLE) == "1", _chosen_passes(setting, pass_names))

    def after(self, name: str, ir: Graph | Schedule, in_loop: bool) -> None:
        if name in self.dumped:
            _write(f"after {name}{', in a loop or a branch' if in_loop else ''}:\n{as_text(ir)}")
        if self.verifies:
            verify(ir, name)


@functools.cache  # Caching also keeps a mistaken setting from being reported for every plan.
def _chosen_passes(setting: str, pass_names: tuple[str, ...]) -> frozenset[str]:
    chosen = {name.strip() for name in setting.split(",")} - {""}
    if unknown := sorted(chosen.difference(pass_names, ["all"])):
        _write(
            f"{DUMP_VARIABLE}: there is no pass named {' or '.join(map(repr, unknown))}. "
            f"Use all, or any of {', '.join(pass_names)}.\n"
        )
    return frozenset(pass_names if "all" in chosen else chosen)


def _write(text: str) -> None:
    """Write to standard error, unless the host program has closed it or has none."""
    with contextlib.suppress(OSError, ValueError):
        if sys.stderr:
            sys.stderr.write(f"tflite-accel: {text}")
            sys.stderr.flush()
