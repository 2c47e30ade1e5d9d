"""The peephole rewrites. Each is a pattern of nodes, and a function that replaces a match.

A function returns [] to leave its match alone. A node's `border` is the margins of a PAD that it
has absorbed. They come on top of the SAME or VALID padding in its options.
"""

from __future__ import annotations

from dataclasses import replace

from ...ops.builtins import operator_of, traits_of
from ...ops.builtins.padding import Pad
from ...ops.compute.copy.layout import Layout, Loop
from ...ops.compute.window import VALID
from ...ops.core.elements import FLOAT32
from ...ops.core.node import Node
from ...ops.core.sizes import varies
from ...ops.registry.traits import Trait
from ..ir.graph import Graph
from ..ir.patterns import Pattern, Rewrite, has_border, rewrite
from .context import Context
from .dilation import DILATION
from .resized_channels import RESIZED_CHANNELS
from .stft import STFT_REWRITES
from .views import copying

# Shorter pixels are left to the resize operator, which repeats them across a row and then copies
# whole rows. The limit is one cache line, and is an estimate.
_LONG_PIXEL_BYTES = 64
# The reference computes positions in float32, which is safely exact up to this size.
_EXACT_POSITIONS = 1 << 20


def _pads_with_zeros(node: Node) -> bool:
    """Whether the node only puts zeros around the height and width of a non-empty image."""
    return bool(operator_of(node).zero_border(node) and node.inputs[0].size)


def _pad_into_convolution(convolution: Node, pad: Node) -> list[Node]:
    """Turn a PAD with zeros into the border of the convolution that reads it."""
    border = operator_of(pad).zero_border(pad)
    assert border
    operands = [pad.inputs[0], *convolution.operands[1:]]
    absorbed = (*convolution.absorbed, pad.index)
    return [replace(convolution, operands=operands, border=border, absorbed=absorbed)]


def _is_unpadded_pool(node: Node) -> bool:
    is_pool = Trait.POOL_2D in traits_of(node)
    return is_pool and node.options.padding == VALID and not has_border(node)


def _pad_into_pool(pool: Node, pad: Node) -> list[Node]:
    """Turn a PAD with any constant into the border of the pool that reads it.

    A pool skips its SAME padding, but the PAD's elements count in each maximum and average. The
    `fill` option says so, and gives their value.
    """
    operator, source = operator_of(pad), pad.inputs[0]
    assert isinstance(operator, Pad)
    border, fill = operator.border(pad), operator.filling(pad)
    if border is None or fill is None or not source.size:
        return []
    # The kernel clips each window to the image, and needs at least one pixel to remain.
    taps = pool.options.window_height, pool.options.window_width
    if any(max(margins) >= count for margins, count in zip(border, taps)):
        return []
    # The kernel adds a window's share of the border first, and the reference adds it in its place.
    # A float sum rounds differently in another order, unless what moves is zeros.
    sums_floats = source.dtype == FLOAT32 and pool.name != "MAX_POOL_2D"
    if sums_floats and fill != 0:
        return []
    options = pool.options.updated(fill=fill)
    absorbed = (*pool.absorbed, pad.index)
    return [replace(pool, operands=[source], border=border, options=options, absorbed=absorbed)]


def _repeat_pixels(resize: Node) -> list[Node]:
    """Turn upsampling by a power of two into one strided copy, which can fill a concatenation.

    The reference multiplies each position by inputs / outputs in float32, and rounds down. That
    ratio is exact for a power of two, so every pixel repeats equally often. With `align_corners`
    it is (inputs - 1) / (outputs - 1), and they do not.
    """
    source, output = resize.inputs[0], resize.output
    if varies(*source.shape[1:], *output.shape[1:]) or resize.options.align_corners:
        return []
    if source.shape[3] * source.dtype.itemsize < _LONG_PIXEL_BYTES or source.is_known:
        return []
    axes = list(Layout.of(source).axes)
    for axis in (1, 2):
        factor, rest = divmod(int(output.shape[axis]), int(source.shape[axis]))
        if rest or factor.bit_count() != 1 or output.shape[axis] > _EXACT_POSITIONS:
            return []
        repeats: Loop = (factor, 0)  # An inner loop with a stride of 0 reads each pixel again.
        axes[axis] += (repeats,)
    return [copying([resize], Layout(source, tuple(axes)), output)]


REWRITES = (
    Rewrite(
        Pattern(lambda node: operator_of(node).accepts_border(node), Pattern(_pads_with_zeros)),
        _pad_into_convolution,
    ),
    Rewrite(
        Pattern(_is_unpadded_pool, Pattern(lambda node: isinstance(operator_of(node), Pad))),
        _pad_into_pool,
    ),
    Rewrite(Pattern("RESIZE_NEAREST_NEIGHBOR"), _repeat_pixels),
    DILATION,
    *STFT_REWRITES,
)


def apply_rewrites(graph: Graph, context: Context) -> None:
    rewrite(graph, RESIZED_CHANNELS)  # These come first, since they match resizes as they are.
    rewrite(graph, REWRITES)
