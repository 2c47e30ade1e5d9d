"""A GEMM's right operand that is read where it lies. A panel is just some neighbouring channels.

An inner product reads [matrix, channel, depth], which is how models store filters.
`inner_product_kernel.py` has its loops. The ordinary kernel can read floats as [matrix, depth,
channel], which is how attention has its values.
"""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from ...core.buffers import Array
from ...core.elements import INT64
from ...core.sizes import capacity, fixed_or, product
from ...core.tensor import constant
from ...target.dots import Dot
from ...target.tiers import Target
from ..copy.layout import Layout
from ..weighted.step import ChannelLayout
from ..weighted.weights import Weights
from .layout import Panels, lane_channels, lay_out
from .tiling import runs_of, variable_width

_INDEPENDENT_VECTORS = 8  # Two multiplies start in each cycle, and each takes four.


def unpacked_panels(
    target: Target, dot: Dot, matrices: Layout, segments: int, rows: int, groups: int = 1
) -> Panels:
    """Return panels that view `matrices`, whose last two axes are the channels and the depth."""
    *_, channels, depth = matrices.shape
    shape = channels, segments, depth // segments
    layout = lay_out(target, dot, dot.weight, rows, shape, weight_offset=0)
    # With variable channels the last panel is partial, and its kernel reads a whole one's entries.
    entries = channels if isinstance(channels, int) else capacity(channels) + layout.runs[0].width
    channel_layout = ChannelLayout(None, dot, lane_channels(groups, entries, target.tier.lanes))
    return Panels(layout, channel_layout, [matrices.tensor], unpacked=matrices)


def row_major_panels(target: Target, dot: Dot, matrices: Layout, rows: int) -> Panels:
    """Return panels that view `matrices`, whose last two axes are the depth and the channels.

    A panel spans whole cache lines of each row. On x86 a single row takes a wider one, whose
    accumulators hide the latency of the multiplies, if that leaves a panel for each thread.
    """
    tier = target.tier
    *batches, _, channels = matrices.shape
    width, wide = variable_width(tier), _INDEPENDENT_VECTORS * tier.lanes
    columns = fixed_or(product(batches), 1) * int(channels)
    if rows == 1 and not tier.is_arm and columns >= wide * target.threads:
        width = wide
    runs = runs_of(int(channels), width, int(channels) // width)
    panels = unpacked_panels(target, dot, matrices.swapped(), 1, rows)
    layout = panels.layout._replace(runs=runs, panel_count=sum(run.panels for run in runs))
    return panels._replace(layout=layout)


def unpacked_filter(
    target: Target,
    dot: Dot,
    weights: Weights,
    elements: Array,
    shape: tuple[int, int, int],
    key: Hashable,
) -> Panels:
    """Return the panels for `Weights.elements`. `shape` is (groups, segments, rows)."""
    groups, segments, rows = shape
    elements = elements.reshape(*elements.shape[:2], -1)
    tensor = weights.tensor
    if tensor.is_constant:
        tensor = constant(elements)
    elif not np.array_equal(elements.ravel(), weights.elements.ravel()):
        tensor = weights.rearranged(elements)
    matrices = Layout.of(tensor.like(elements.shape))._replace(tensor=tensor)
    panels = unpacked_panels(target, dot, matrices, segments, rows, groups)
    channel_layout = panels.channel_layout._replace(key=key or (dot, groups))
    if weights.known and not dot.is_float:
        centred = weights.centred(elements).reshape(-1, elements.shape[2])
        channel_layout = channel_layout._replace(
            depth=elements.shape[2],
            sums=centred.sum(1, INT64),
            magnitudes=weights.magnitudes(centred),
        )
    return panels._replace(channel_layout=channel_layout)
