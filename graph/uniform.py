"""A pointwise convolution need not multiply the same values again at every pixel.

Segmentation heads pool an image to one pixel, spread that over the image again, and join it to the
other channels. Its share of the next convolution is a bias, which is computed just once.
"""

from __future__ import annotations

from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from ..ops.core.model import FLOAT32, Node, Tensor
from ..ops.numerics.quantization import Activation


def hoist_uniform_channels(nodes: list[Node]) -> list[Node]:
    """The resize and the concatenation stay only if something else reads them."""
    producers = {tensor: node for node in nodes for tensor in node.outputs}
    return [new for node in nodes for new in _hoisted(node, producers) or [node]]


def _one_pixel(tensor: Tensor, producers: dict[Tensor, Node]) -> Tensor | None:
    resize = producers.get(tensor)
    spreads = resize and resize.name in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
    return (
        resize.inputs[0] if resize and spreads and resize.inputs[0].shape[:3] == (1, 1, 1) else None
    )


def _hoisted(node: Node, producers: dict[Tensor, Node]) -> list[Node]:
    join = producers.get(node.inputs[0])
    if node.name != "CONV_2D" or not join or join.name != "CONCATENATION":
        return []
    (source, weights), parts = node.inputs[:2], join.inputs
    pointwise = weights.shape[1:] == (1, 1, source.shape[3]) and not any(map(any, node.border))
    by_channel = join.options.axis % 4 == 3 and len(parts) > 1 and all(t.size for t in parts)
    if source.dtype != FLOAT32 or weights.data is None or not (pointwise and by_channel):
        return []
    found = [(at, pixel) for at, part in enumerate(parts) if (pixel := _one_pixel(part, producers))]
    if not found:
        return []

    at, pixel = found[0]
    start = sum(part.shape[3] for part in parts[:at])
    channels = slice(start, start + pixel.shape[3])
    own, others = (
        replace(weights, shape=values.shape, data=values, padded=False)
        for values in (weights.data[..., channels], np.delete(weights.data, channels, axis=3))
    )
    bias = Tensor(FLOAT32, (1, 1, 1, weights.shape[0]))
    unclamped = SimpleNamespace(**vars(node.options) | {"activation": Activation.NONE})
    nodes = [
        replace(node, operands=[pixel, own, node.optional(2)], outputs=[bias], options=unclamped)
    ]
    rest = parts[:at] + parts[at + 1 :]
    if len(rest) > 1:
        joined = Tensor(FLOAT32, (*source.shape[:3], others.shape[3]))
        nodes.append(replace(join, operands=[*rest], outputs=[joined]))
        rest = [joined]
    return [*nodes, replace(node, operands=[rest[0], others, bias])]
