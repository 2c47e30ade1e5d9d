"""Outliers: the few uint8 weights that do not fit an int8 once their zero point is subtracted.

A tensor's quantization range is set by its extremes, so there are usually just one or two. The
panels hold them clipped. What was clipped from each becomes one more k-group, otherwise zero, which
the panel's tiles multiply too. That is cheaper than the general remedy, which adds an offset to all
the weights and then has to sum every row of the input.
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
from .tiling import PanelRun

# Weights are clipped to plus or minus this, since some Dots overflow on two products by -128.
MAX_WEIGHT = 127
# One outlier is allowed for this many elements of the depth. With more, summing each row is
# estimated to cost less.
_DEPTH_PER_OUTLIER = 16


class Outlier(NamedTuple):
    channel: int
    segment: int
    place: int  # The weight has this position within the segment.
    rest: int  # Clipping took this much from the weight.


def find_outliers(chunks: Iterable[Array]) -> list[Outlier] | None:
    """Return the outliers, or None if they are too many or too large.

    Each chunk has some channels' weights, less their zero point, as [1, channel, segment,
    position].
    """
    outliers: list[Outlier] = []
    first = 0
    for (chunk,) in chunks:
        indices = np.argwhere(np.abs(chunk) > MAX_WEIGHT)
        if len(outliers) + len(indices) > max(chunk[0].size // _DEPTH_PER_OUTLIER, 2):
            return None
        for channel, segment, place in indices.tolist():
            weight = int(chunk[channel, segment, place])
            rest = weight - max(min(weight, MAX_WEIGHT), -MAX_WEIGHT)
            outliers.append(Outlier(first + channel, segment, place, rest))
        first += len(chunk)
    return outliers if all(abs(outlier.rest) <= MAX_WEIGHT for outlier in outliers) else None


def pack_outliers(
    outliers: Sequence[Outlier], dot: Dot, runs: Sequence[PanelRun], lanes: int
) -> tuple[Tensor, Tensor]:
    """Return the records, and the byte offset of each panel's first, followed by the total.

    A record is a header, and then the fewest k-groups of a panel that the Dot can multiply.
    """
    records = bytearray()
    starts = [0]
    record_depth = dot.kr * dot.packing.k_group_multiple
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
