"""Multiply the enlarged channels of a concatenation before they are enlarged.

Feature pyramids and segmentation heads enlarge an image, concatenate it with other channels, and
apply a 1x1 convolution. Resizing is linear, so those channels' share of the convolution can be
computed on the small image. These rewrites take floats only, since a quantized share would round.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...ops.builtins import traits_of
from ...ops.core.elements import FLOAT32
from ...ops.core.node import Node, Parameters
from ...ops.core.sizes import is_one, product, provably
from ...ops.core.tensor import Tensor
from ...ops.numerics.quantization import Activation
from ...ops.registry.traits import Trait
from ..ir.patterns import Pattern, Rewrite, has_border

# Fewer channels would not repay the resizing and the adding of their share. This is an estimate.
_MIN_CHANNELS = 32


def _is_pointwise_float_convolution(node: Node) -> bool:
    if node.name != "CONV_2D" or has_border(node):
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


def _enlarges_many_channels(node: Node) -> bool:
    if Trait.RESIZE not in traits_of(node):
        return False
    source = node.inputs[0]
    is_enlarged = provably(product(node.output.shape[:3]) >= 2 * product(source.shape[:3]))
    return is_enlarged and provably(source.shape[3] >= _MIN_CHANNELS)


class _Split(NamedTuple):
    """A convolution's input and weights, without the resized channels, and the weights of those."""

    joins: list[Node]  # This concatenates the other channels, if they are several tensors.
    others: Tensor
    other_weights: Tensor
    resized_weights: Tensor


def _split(node: Node, join: Node, resize: Node) -> _Split:
    source, weights = node.inputs[:2]
    parts = join.inputs
    at = parts.index(resize.output)
    start = int(sum(part.shape[3] for part in parts[:at]))
    channels = range(start, start + int(resize.output.shape[3]))

    def split_weights() -> tuple[Tensor, Tensor]:
        return (
            weights.holding(np.delete(weights.value, channels, axis=3)),
            weights.holding(np.take(weights.value, channels, axis=3)),
        )

    other_weights, resized_weights = weights.once(channels, split_weights)
    rest = parts[:at] + parts[at + 1 :]
    if len(rest) == 1:
        return _Split([], rest[0], other_weights, resized_weights)
    joined = Tensor(FLOAT32, (*source.shape[:3], other_weights.shape[3]))
    joins = [replace(join, operands=[*rest], outputs=[joined])]
    return _Split(joins, joined, other_weights, resized_weights)


def _unclamped(node: Node, source: Tensor, weights: Tensor, bias: Tensor | None) -> Node:
    """Return the convolution on other operands, with a new output and no activation."""
    output = Tensor(FLOAT32, (*source.shape[:3], weights.shape[0]))
    options = node.options.updated(activation=Activation.NONE)
    return replace(node, operands=[source, weights, bias], outputs=[output], options=options)


def _as_bias(node: Node, join: Node, resize: Node) -> list[Node]:
    """Turn channels that are the same at every pixel into a bias of the convolution."""
    split = _split(node, join, resize)
    bias = _unclamped(node, resize.inputs[0], split.resized_weights, node.optional(2))
    rest = replace(node, operands=[split.others, split.other_weights, bias.output])
    return [bias, *split.joins, rest]


def _as_addend(node: Node, join: Node, resize: Node) -> list[Node]:
    """Convolve the small image, enlarge the result, and add it to that of the other channels."""
    if not (node.options.stride_height == node.options.stride_width == 1):
        return []
    split = _split(node, join, resize)
    small = _unclamped(node, resize.inputs[0], split.resized_weights, bias=None)
    enlarged = node.output.like(node.output.shape)
    resized = replace(resize, operands=[small.output, *resize.operands[1:]], outputs=[enlarged])
    rest = _unclamped(node, split.others, split.other_weights, node.optional(2))
    options = Parameters(activation=node.options.activation)
    total = Node(node.index, "ADD", 1, [rest.output, enlarged], node.outputs, options)
    total.absorbed = (join.index,)
    return [small, resized, *split.joins, rest, total]


def _pattern(resize: Pattern) -> Pattern:
    return Pattern(_is_pointwise_float_convolution, Pattern(_joins_channels, any_input=resize))


RESIZED_CHANNELS = (
    Rewrite(_pattern(Pattern(_spreads_one_pixel)), _as_bias),
    Rewrite(_pattern(Pattern(_enlarges_many_channels)), _as_addend, repeats_work=True),
)
