"""The few uint8 weights that do not fit a signed byte, once their zero point is off.

A tensor's range is set by its extremes, so there are mostly one or two. Panels hold them clipped,
and what remains of each makes a ply of its own.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ...core.buffers import Array
from ...core.elements import INT8, INT32
from ...core.sizes import round_up
from ...core.tensor import Tensor, constant
from ...target.dots import Dot
from .call import OUTLIER_HEADER
from .tiling import Run

LARGEST = 127  # either way, since some Dots cannot take two of -128
_DEPTH_PER_OUTLIER = 16  # with more outliers, a sum of each row costs less


class Outlier(NamedTuple):
    channel: int
    segment: int
    place: int
    rest: int


def find_outliers(chunks: Iterable[Array]) -> list[Outlier] | None:
    """In centred weights as [1, channel, segment, place], unless they are too many or too large."""
    outliers: list[Outlier] = []
    first = 0
    for (chunk,) in chunks:
        indices = np.argwhere(np.abs(chunk) > LARGEST)
        if len(outliers) + len(indices) > max(chunk[0].size // _DEPTH_PER_OUTLIER, 2):
            return None
        for channel, segment, place in indices.tolist():
            weight = int(chunk[channel, segment, place])
            rest = weight - max(min(weight, LARGEST), -LARGEST)
            outliers.append(Outlier(first + channel, segment, place, rest))
        first += len(chunk)
    return outliers if all(abs(outlier.rest) <= LARGEST for outlier in outliers) else None


def pack_outliers(
    outliers: Sequence[Outlier], dot: Dot, runs: Sequence[Run], lanes: int
) -> tuple[Tensor, Tensor]:
    """Their records, and where each panel's start. A last number is where they all end."""
    records, starts, record_depth = bytearray(), [0], dot.kr * dot.packing.k_group_multiple
    for width, panels, first_channel in runs:
        for first in range(first_channel, first_channel + int(panels) * width, width):
            for channel, segment, place, rest in outliers:
                if first <= channel < first + width:
                    header = np.zeros(OUTLIER_HEADER // INT32.itemsize, INT32)
                    header[:2] = segment, place - place % record_depth
                    k_groups = np.zeros(
                        (dot.packing.k_group_multiple, round_up(width, lanes), dot.kr), INT8
                    )
                    k_groups[place % record_depth // dot.kr, channel - first, place % dot.kr] = rest
                    records += header.tobytes() + k_groups.tobytes()
            starts.append(len(records))
    return constant(np.frombuffer(records, INT8)), constant(np.array(starts), INT32)
