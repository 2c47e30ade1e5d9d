"""The layout of a depthwise convolution's weights.

A Dot that is deeper than one takes words, which interleave `depth` input rows for each column and
channel, so that one dot product covers that many taps of a filter column. A word row starts every
`interleave_step` input rows. An output row that starts inside a word takes weights shifted by that phase.
A pass multiplies one row of words, or of inputs.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...core.buffers import Array
from ...core.elements import INT16, INT64, DType, is_quantized
from ...core.sizes import ceil_div, round_up
from ...core.tensor import Tensor, constant
from ...target.dots import Dot
from ...target.tiers import Tier
from ..weighted.step import Lanes
from ..weighted.weights import Weights, pad_axis


class Layout(NamedTuple):
    dot: Dot
    block: int  # channels in a tile
    interleave_step: int
    k_groups: int


class Filter(NamedTuple):
    """A packed filter, which serves images of any size."""

    lanes: Lanes
    layout: Layout
    packed: Tensor
    term_counts: Tensor | None  # if there are several: how many each block needs


def pack_filter(
    weights: Weights, tier: Tier, source_type: DType, row_step: int, layout: Layout
) -> Filter:
    dot, block, interleave_step, k_groups = layout
    elements = weights.centred(weights.elements[0])
    height, taps, channels = elements.shape
    terms = _byte_terms(elements, dot) if dot.is_bytewise else [elements]
    blocks = ceil_div(channels, block)
    starts = np.minimum(np.arange(blocks) * block, channels - block)
    order = np.minimum(
        starts[:, None] + np.arange(round_up(block, tier.lanes)), channels - 1
    ).ravel()

    # From [layer, row, column, lane] to [layer, block, phase, pass, column, lane, depth].
    stacked = np.stack(terms)[..., order]
    reached = {row * row_step % interleave_step for row in range(interleave_step)}
    shifts = [phase if phase in reached else 0 for phase in range(interleave_step)]
    phases = np.stack([pad_axis(stacked, 1, shift, k_groups * dot.kr) for shift in shifts])
    shape = (interleave_step, len(terms), k_groups, dot.kr, taps, blocks, -1)
    arranged = phases.reshape(shape).transpose(1, 5, 0, 2, 4, 6, 3)

    counts = None
    if len(terms) > 1:  # only the blocks that hold the largest weights need them all
        extra = arranged[1:].reshape(len(terms) - 1, blocks, -1).any(axis=2)
        counts = constant(1 + extra.sum(axis=0), INT64)
    lanes = Lanes(("depthwise", tier, block, dot), dot, order)
    if source_type == INT16:
        lanes = lanes._replace(reach=weights.reach(elements.reshape(-1, channels).T))
    if weights.known and is_quantized(weights.tensor.dtype):
        lanes = lanes._replace(depth=height * taps, sums=elements.sum(axis=(0, 1), dtype=INT64))
    return Filter(lanes, layout, weights.pack(arranged, dot.weight), counts)


def _byte_terms(elements: Array, dot: Dot) -> list[Array]:
    """The filter as a sum of layers that each fit a byte."""
    least = (
        -127 if dot.packing.k_group_multiple > 1 else -128
    )  # two products of -128s overflow 16 bits
    terms = [np.clip(elements, least, 127)]
    while (rest := elements - sum(terms)).any():
        terms.append(np.clip(rest, least, 127))
    return terms
