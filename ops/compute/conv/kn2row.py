"""A float convolution as kn2row: a 1x1 convolution for all the taps, and a sum of shifted results.

The input is read once, in order, and is never padded. Only the products are, and there are few of
those if the layer has few output channels.
"""

from __future__ import annotations

import numpy as np

from ...core.elements import FLOAT32
from ...core.sizes import Span
from ...core.tensor import Tensor, constant
from ...numerics.scaling import UNSCALED, Scaling
from ...target.tiers import Target
from ..copy.step import View, copy, fill
from ..gemm.geometry import Geometry
from ..gemm.step import Gemm
from ..step import Step
from ..weighted.weights import Weights
from ..window import Axis


def _padded(image: Tensor, height: Axis, width: Axis) -> tuple[View, list[Step]]:
    """Return all that lies under the windows, with zeros as padding, and the steps that write it.

    No element is written twice, since the memory plan may put the image inside the result.
    """
    images, _, _, channels = image.shape
    spans = height.span(height.outputs), width.span(width.outputs)
    padded = inside = View.of(Tensor(FLOAT32, (images, *spans, channels)))
    source, margins = View.of(image), []
    for at, axis in enumerate((height, width), start=1):
        before, part = axis.overlap(0, axis.outputs)
        stop = before + part.length
        for margin in Span(0, before), Span(stop, inside.shape[at] - stop):
            margins += fill(0, inside.take(margin, axis=at))
        source, inside = source.take(part, axis=at), inside.take(Span(before, part.length), axis=at)
    return padded, [*copy(source, inside), *margins]


def kn2row_steps(
    source: Tensor,
    output: Tensor,
    geometry: Geometry,
    weights: Weights,
    scaling: Scaling,
    target: Target,
) -> list[Step]:
    """Return the steps for a constant filter with one group."""
    images, _, height, width, _, _ = geometry
    filters, taps = weights.tensor, geometry.taps
    channels = int(filters.shape[0])
    count = channels * taps

    # Each tap of each output channel is an output channel of the 1x1 convolution.
    by_tap = Weights(
        filters.once("kn2row", lambda: filters.holding(filters.value.reshape(count, -1))), None
    )
    products = Tensor(FLOAT32, (images, height.size, width.size, count))
    down, across = (Axis(axis.size, axis.size) for axis in (height, width))
    pixels = geometry._replace(height=down, width=across)
    multiply = Gemm(source, products, pixels, by_tap, by_tap.matrices(), UNSCALED, target)

    padded, pad = _padded(products, height, width)

    # From one tap to the next, the view moves on by a dilation's pixels and by one product.
    image, row, pixel, _ = padded.strides
    shifted = View(
        padded.tensor,
        (images, height.outputs, width.outputs, channels, height.taps, width.taps),
        (
            *(image, row * height.stride, pixel * width.stride, taps),
            *(row * height.dilation + width.taps, pixel * width.dilation + 1),
        ),
    )
    terms = Tensor(FLOAT32, (geometry.rows, count))
    ones = Weights(constant(np.ones((channels, taps), FLOAT32)), weights.bias)
    in_groups = Geometry.matrix(geometry.rows, count)._replace(groups=channels)
    add = Gemm(terms, output, in_groups, ones, ones.matrices(channels), scaling, target)
    return [multiply, *pad, *copy(shifted, terms), *ones.steps, add]
