"""The peephole rewrites. Each is a pattern of nodes, and a function that replaces a match."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...ops.builtins import operator_of, traits_of
from ...ops.builtins.padding import Pad
from ...ops.compute.copy.layout import Layout
from ...ops.compute.window import VALID
from ...ops.core.elements import FLOAT32
from ...ops.core.node import Node, Parameters
from ...ops.core.sizes import is_one, varies
from ...ops.core.tensor import Tensor
from ...ops.numerics.quantization import Activation
from ...ops.registry.traits import Trait
from ..ir.graph import Graph
from ..ir.patterns import Pattern, Rewrite, rewrite
from .context import Context
from .dilation import DILATION
from .stft import STFT_REWRITES
from .views import copying

# Shorter pixels are left to the resize operator, which repeats them across a row and then copies
# whole rows. The limit is one cache line, and is an estimate.
_LONG_PIXEL_BYTES = 64
# The reference computes positions in float32, which is safely exact up to this size.
_EXACT_POSITIONS = 1 << 20


def _pads_with_zeros(pad: Node) -> object:
    return operator_of(pad).zero_border(pad) and pad.inputs[0].size


def _pad_into_convolution(convolution: Node, pad: Node) -> list[Node]:
    """Turn a PAD with zeros into padding of the convolution that reads it."""
    border = operator_of(pad).zero_border(pad)
    assert border
    operands, absorbed = (
        [pad.inputs[0], *convolution.operands[1:]],
        (*convolution.absorbed, pad.index),
    )
    return [replace(convolution, operands=operands, border=border, absorbed=absorbed)]


def _is_unpadded_pool(node: Node) -> bool:
    is_pool = Trait.POOL_2D in traits_of(node)
    return is_pool and node.options.padding == VALID and not any(map(any, node.border))


def _pad_into_pool(pool: Node, pad: Node) -> list[Node]:
    """Turn a PAD into a pool's border. Unlike padding, that counts in each maximum and average."""
    operator, source = operator_of(pad), pad.inputs[0]
    assert isinstance(operator, Pad)
    border, fill = operator.border(pad), operator.filling(pad)
    if border is None or fill is None or not source.size:
        return []
    taps = pool.options.window_height, pool.options.window_width
    meets_image = all(max(margins) < count for margins, count in zip(border, taps))
    # A float sum can take in only a border of zeros, since those can be added in any order.
    if not meets_image or (fill and source.dtype == FLOAT32 and pool.name != "MAX_POOL_2D"):
        return []
    options, absorbed = Parameters(**vars(pool.options), fill=fill), (*pool.absorbed, pad.index)
    return [replace(pool, operands=[source], border=border, options=options, absorbed=absorbed)]


def _is_pointwise_float_convolution(node: Node) -> bool:
    if node.name != "CONV_2D" or any(map(any, node.border)):
        return False
    source, weights = node.inputs[:2]
    constant_floats = weights.dtype == FLOAT32 and weights.is_constant
    return constant_floats and weights.shape[1:] == (1, 1, source.shape[3])


def _joins_channels(node: Node) -> bool:
    if node.name != "CONCATENATION" or node.output.rank != 4:
        return False
    return node.options.axis % 4 == 3 and len(node.inputs) > 1 and all(t.size for t in node.inputs)


def _spreads_one_pixel(node: Node) -> bool:
    resizes = Trait.RESIZE in traits_of(node)
    return resizes and all(map(is_one, node.inputs[0].shape[:3]))


def _hoist_uniform_channels(node: Node, join: Node, resize: Node) -> list[Node]:
    """Turn input channels that are the same at every pixel into a bias of the convolution.

    Segmentation heads pool an image to one pixel, spread that over the image again, and concatenate
    it with the other channels. Its share of the next convolution need be computed only once.
    """
    (source, weights), parts, pixel = node.inputs[:2], join.inputs, resize.inputs[0]
    at = parts.index(resize.output)
    start = int(sum(part.shape[3] for part in parts[:at]))
    channels = range(start, start + int(pixel.shape[3]))
    uniform, others = weights.once(
        channels,
        lambda: [
            weights.holding(pick(weights.value, channels, 3)) for pick in (np.take, np.delete)
        ],
    )
    bias = Tensor(FLOAT32, (1, 1, 1, weights.shape[0]))
    unclamped = Parameters(**vars(node.options) | {"activation": Activation.NONE})
    nodes = [
        replace(
            node, operands=[pixel, uniform, node.optional(2)], outputs=[bias], options=unclamped
        )
    ]
    rest = parts[:at] + parts[at + 1 :]
    if len(rest) > 1:
        joined = Tensor(FLOAT32, (*source.shape[:3], others.shape[3]))
        nodes.append(replace(join, operands=[*rest], outputs=[joined]))
        rest = [joined]
    return [*nodes, replace(node, operands=[rest[0], others, bias])]


def _repeat_pixels(resize: Node) -> list[Node]:
    """Turn upsampling by a power of two into one strided copy, which can fill a concatenation."""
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
        axes[axis] += ((factor, 0),)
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
    Rewrite(
        Pattern(
            _is_pointwise_float_convolution,
            Pattern(_joins_channels, any_input=Pattern(_spreads_one_pixel)),
        ),
        _hoist_uniform_channels,
    ),
    Rewrite(Pattern(lambda node: node.name == "RESIZE_NEAREST_NEIGHBOR"), _repeat_pixels),
    DILATION,
    *STFT_REWRITES,
)


def apply_rewrites(graph: Graph, context: Context) -> None:
    rewrite(graph, REWRITES)
