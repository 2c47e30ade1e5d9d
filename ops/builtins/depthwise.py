"""DEPTHWISE_CONV_2D, whose algorithm is chosen from `depthwise/algorithms.py`."""

from __future__ import annotations

from ..compute.depthwise.algorithms import DEPTHWISE_ALGORITHMS, DepthwiseConvolution
from ..compute.quantize.step import is_hybrid, quantized_images
from ..compute.step import Step
from ..compute.weighted.algorithm import choose
from ..compute.weighted.weights import Weights
from ..compute.window import image_axes
from ..core.elements import INT16, INT64
from ..core.errors import require
from ..core.node import Node
from ..core.sizes import Shape
from ..core.tensor import Tensor
from ..numerics.scaling import scaling_of
from ..registry.operands import require_type
from ..registry.operator import Operator, register
from ..registry.traits import FilterLayout, Trait
from ..registry.weight_checks import WEIGHTED_TYPES, is_int4_filter, require_bias
from ..target.tiers import Target
from .convolution import DILATION_OPTIONS, WINDOW_OPTIONS, check_convolution, without_idle_taps


class DepthwiseConv2D(Operator):
    traits = Trait.CONVOLUTION_2D
    filter_layout = FilterLayout(source=0, output_axis=3, input_axis=0, is_depthwise=True)
    types = WEIGHTED_TYPES
    arity = (2, 3)
    fixed_inputs = (1, 2)
    options = (*WINDOW_OPTIONS, ("depth_multiplier", "i4"), ("activation", "i4"), *DILATION_OPTIONS)
    notes = (
        "Takes any depth multiplier, and may be hybrid or int4. The filter and the bias may be"
        " computed at run time"
    )

    def check(self, node: Node) -> None:
        check_convolution(node, node.inputs[0], node.optional(2), channel_axis=3)
        first = node.inputs[1].shape[0]
        require(first == 1, f"its filter's first dimension is {first}, not 1")
        if node.inputs[0].dtype == INT16:
            if bias := node.optional(2):
                require_type(bias, "its bias", INT64)
            require(not node.inputs[1].is_int4, "it has an int16 input and an int4 filter")

    def reads_compressed(self, node: Node, position: int, stored: Tensor) -> bool:
        return is_int4_filter(node, position, stored)

    def accepts_border(self, node: Node) -> bool:
        return True

    def shapes(self, node: Node) -> list[Shape]:
        source, weights = node.inputs[:2]
        height, width = image_axes(node, weights.shape[1:3])
        channels = weights.shape[3]
        require(
            channels and source.shape[3] and channels % int(source.shape[3]) == 0,
            f"its filter's {channels} channels are not a multiple of its input's {source.shape[3]}",
        )
        require_bias(node.optional(2), channels)
        return [(source.shape[0], height.outputs, width.outputs, channels)]

    def lower(self, node: Node, target: Target) -> list[Step]:
        source = node.inputs[0]
        filters = node.inputs[1]
        height, width = image_axes(node, filters.shape[1:3])
        # A wide dilation takes a kernel call for each pixel of a small image, so it pays to drop
        # the taps that read only padding.
        if max(height.dilation, width.dilation) > 1:
            filters, height, width = without_idle_taps(filters, height, width)
        weights = Weights(filters, node.optional(2))
        scaling = scaling_of(source, weights.tensor, node.output, node.options.activation)
        steps: list[Step] = []
        if is_hybrid(source, weights.tensor):
            source = quantized_images(source, symmetric=False, tier=target.tier, steps=steps)
        layer = DepthwiseConvolution(source, node.output, height, width, weights, scaling, target)
        layer = layer.with_column_as_row()
        return steps + choose(DEPTHWISE_ALGORITHMS, layer, target.algorithm).build(layer)


register(DepthwiseConv2D("DEPTHWISE_CONV_2D", code=4, max_version=7))
