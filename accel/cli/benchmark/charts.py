"""Bar charts. Importing this loads matplotlib."""

from __future__ import annotations

import contextlib
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from ..common.output import printable

BLUE, ORANGE = "#2a6fb0", "#d9731a"
_MAX_STEPS = 40
_STYLE: Any = {
    "text.parse_math": False,  # A "$" in a name does not start a formula.
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def require_known_format(path: Path) -> None:
    if _format(path) not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--plot cannot write the format {_format(path)!r}; try .png or .svg.")


def _format(path: Path) -> str:
    return path.suffix[1:].lower() or "png"


@contextlib.contextmanager
def bar_chart(
    path: Path, title: str, labels: Sequence[str], row_inches: float = 0.22
) -> Iterator[Any]:
    """Yield axes with a row for each label, top to bottom, and then save the figure in `path`."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure((9, 1.2 + row_inches * len(labels)), dpi=120, layout="constrained")
        figure.suptitle(printable(title))
        axes = figure.subplots()
        shown = [textwrap.shorten(printable(label), 72, placeholder=" ...") for label in labels]
        axes.set_yticks(range(len(labels)), shown)
        axes.set_ylim(len(labels) - 0.4, -0.6)
        axes.margins(x=0.1)
        yield axes
        figure.savefig(path, format=_format(path))


def plot_steps(path: Path, title: str, steps: Sequence[tuple[str, float, float]]) -> None:
    """Chart the longest steps, in running order. Each has a label, microseconds and a share."""
    longest = sorted(range(len(steps)), key=lambda index: -steps[index][1])[:_MAX_STEPS]
    labels, times, shares = zip(*(steps[index] for index in sorted(longest)))
    if len(steps) > _MAX_STEPS:
        title += f"; the longest {_MAX_STEPS}"
    with bar_chart(path, title, labels) as axes:
        bars = axes.barh(range(len(times)), times, color=BLUE)
        axes.bar_label(bars, [f"{share:.1%}" for share in shares], padding=3)
        axes.set_xlabel("Median time (µs)")
        axes.set_ylabel("Nodes, operators and output")
