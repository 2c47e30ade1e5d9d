"""Packs a Winograd convolution's filter into panels, either transformed or as its nine taps."""

from __future__ import annotations

import numpy as np

from ....core.buffers import Array
from ....core.elements import INT32
from ....core.sizes import ceil_div, round_up
from ....core.tensor import Tensor, zeros
from ....numerics.winograd import TAPS
from ...weighted.step import ChannelLayout
from ...weighted.weights import Weights, pad_axis
from .blocking import WinogradBlocking


def pack_filter(weights: Weights, blocking: WinogradBlocking) -> tuple[Tensor, ChannelLayout]:
    """Return the packed filter and its ChannelLayout. The filter tensor caches both.

    A transformed filter is laid out as [panel, point, element], and any other as [panel, group,
    tap, lane]. Either way, a panel's elements are in the order [k-group, output channel, kr].
    """
    key = (
        "winograd",
        blocking.dot,
        blocking.width,
        blocking.filter_lanes,
        blocking.pretransforms_filter and blocking.transform,  # Plain taps suit any transform.
        blocking.parts,
    )
    return weights.tensor.once(key, lambda: _pack(weights, blocking, key))


def _pack(
    weights: Weights, blocking: WinogradBlocking, key: tuple[object, ...]
) -> tuple[Tensor, ChannelLayout]:
    tensor, dot, width = weights.tensor, blocking.dot, blocking.width
    filters = weights.elements.reshape(int(tensor.shape[0]), TAPS**2, -1)
    channels, _, inputs = filters.shape
    # A last, partial panel is moved back to overlap the one before it.
    first_channels = np.minimum(np.arange(0, channels, width), channels - width)
    elements = round_up(inputs, dot.kr) * width
    groups = ceil_div(elements, blocking.filter_lanes)
    if blocking.pretransforms_filter:
        packed = zeros((len(first_channels), blocking.transform.point_count, elements), dot.weight)
    else:
        dtype = dot.weight if dot.is_float else tensor.dtype
        packed = zeros((len(first_channels), groups, TAPS**2, blocking.filter_lanes), dtype)
    for panel, first in zip(packed.value, first_channels):
        taps = _in_k_groups(weights.centred(filters[first : first + width]), dot.kr)
        if blocking.pretransforms_filter:
            panel[...] = blocking.transform.filter_matrix_2d @ taps
        else:
            taps = pad_axis(taps, 1, 0, groups * blocking.filter_lanes).reshape(TAPS**2, groups, -1)
            panel[...] = taps.swapaxes(0, 1) + tensor.zero_point
    channel_layout = ChannelLayout(key, dot, (first_channels[:, None] + np.arange(width)).ravel())
    if not dot.is_float:
        sums = filters.sum(axis=(1, 2), dtype=INT32) - TAPS**2 * inputs * tensor.zero_point
        channel_layout = channel_layout._replace(depth=TAPS**2 * inputs, sums=sums)
    if blocking.parts > 1:
        channel_layout = channel_layout._replace(
            max_int16_sum=weights.max_int16_sum(weights.centred(filters).reshape(channels, -1))
        )
    tensor.release()
    return packed, channel_layout


def _in_k_groups(filters: Array, kr: int) -> Array:
    """Rearrange [output channel, tap, input channel] as [tap, element], in whole k-groups."""
    channels, taps, inputs = filters.shape
    k_groups = pad_axis(filters, 2, 0, round_up(inputs, kr)).reshape(channels, taps, -1, kr)
    return k_groups.transpose(1, 2, 0, 3).reshape(taps, -1)
