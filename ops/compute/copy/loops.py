"""The loops of a strided copy, and how several of them join into one side of a transpose."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from ...core.algebra import Size
from ...core.sizes import varies
from ...core.tensor import Tensor
from .progression import offset_table

_SHORT_SIDE = 16  # Fewer runs than this leave a tile's vectors or its cache lines partly unused.
_LONGEST_TABLE = 16384  # This limit is an estimate.
_FARTHEST = 1 << 28  # No joined loop spans more bytes, so the sum of a few fits an int32.


class CopyLoop(NamedTuple):
    """One loop of a copy: its count, and its strides in bytes through the source and the target."""

    size: Size = 1
    source: Size = 0
    target: Size = 0


class Side(NamedTuple):
    """One side of a transpose. Its runs are adjacent in one tensor, and far apart in the other."""

    loop: CopyLoop
    spacing: Size  # This divides the distances between at least half of a tile's far runs.
    offsets: Tensor | None = None  # If given, these replace the loop's far stride, which is 0.


def lengthened(loop: CopyLoop, others: list[CopyLoop], far: Literal["source", "target"]) -> Side:
    """Return a side that takes in the loops which continue a short one. They leave `others`.

    The far runs are then no longer evenly spaced.
    """
    near = "target" if far == "source" else "source"

    def is_joinable(each: CopyLoop) -> bool:
        return not varies(*each) and abs(getattr(each, far)) * each.size < _FARTHEST

    size, run, axes = loop.size, getattr(loop, near), [(loop.size, getattr(loop, far))]
    while is_joinable(loop) and size < _SHORT_SIDE:
        joinable = filter(is_joinable, others)
        outer = next((each for each in joinable if getattr(each, near) == size * run), None)
        if outer is None:
            break
        # A loop that would make the table too long gives only some of its iterations.
        fits = size * outer.size <= _LONGEST_TABLE
        count = outer.size if fits else math.gcd(outer.size, _SHORT_SIDE)
        if count == 1:
            break
        rest = CopyLoop(outer.size // count, outer.source * count, outer.target * count)
        at = next(at for at, each in enumerate(others) if each is outer)
        others[at : at + 1] = [] if fits else [rest]
        axes.insert(0, (count, getattr(outer, far)))
        size *= count
    if len(axes) == 1:
        return Side(loop, getattr(loop, far))
    spaced = axes[-1:] if loop.size >= _SHORT_SIDE // 2 else axes
    spacing = math.gcd(*(stride for _, stride in spaced))
    return Side(CopyLoop(size, **{near: run}), spacing, offset_table(axes, []))
