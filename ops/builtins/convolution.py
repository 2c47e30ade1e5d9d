"""CONV_2D, whose algorithm is chosen from `conv/algorithms.py`, and CONV_3D, which is a GEMM."""

from __future__ import annotations

from ..compute.conv.algorithms import CONV_ALGORITHMS, Convolution
from ..compute.gemm.geometry import Geometry
from ..compute.gemm.step import Gemm
from ..compute.quantize.step import is_hybrid, quantized_images
from ..compute.step import Step
from ..compute.weighted.algorithm import choose
from ..compute.weighted.weights import Weights
from ..compute.window import Axis, image_axes, slide
from ..core.elements import FLOAT32, INT8
from ..core.errors import require
from ..core.node import Node
from ..core.sizes import Shape, memoized
from ..core.tensor import Dense, Tensor
from ..numerics.quantization import activation_range
from ..numerics.scaling import scaling_of
from ..registry.operands import require_rank, require_same_type
from ..registry.operator import Operator, register
from ..registry.traits import FilterLayout, Trait
from ..registry.weight_checks import (
    WEIGHTED_TYPES,
    accumulator_type,
    check_weighted,
    is_int4_filter,
    require_bias,
    require_byte_weights,
)
from ..target.tiers import Target

WINDOW_OPTIONS = [(name, "i4") for name in ("padding", "stride_width", "stride_height")]
DILATION_OPTIONS = [("dilation_width", "i4"), ("dilation_height", "i4")]


def check_convolution(node: Node, source: Tensor, bias: Tensor | None, channel_axis: int) -> None:
    """Make the checks that CONV_2D, DEPTHWISE_CONV_2D and TRANSPOSE_CONV share."""
    weights = node.inputs[1]
    require_rank(weights, "its filter", 4)
    require_byte_weights(weights)
    check_weighted(source, weights, bias, node.output, channel_axis)
    require(
        weights.dtype != INT8 or weights.zero_point == 0, "its int8 filter has a nonzero zero point"
    )
    activation_range(node.options.activation, node.output)  # It raises unless that is a clamp.


def require_filter_fits(source: Tensor, weights: Tensor) -> None:
    """Require a filter that is not empty, and whose axis 3 has all the input's channels."""
    require(weights.size, "its filter is empty")
    channels, wanted = source.shape[-1], weights.shape[3]
    require(channels == wanted, f"its input has {channels} channels, but its filter takes {wanted}")


def without_idle_taps(filters: Tensor, height: Axis, width: Axis) -> tuple[Tensor, Axis, Axis]:
    """Drop the rows and the columns of a constant filter that only ever lie over padding."""
    if not isinstance(filters.content, Dense):
        return filters, height, width
    (rows, height), (columns, width) = height.without_idle_taps(), width.without_idle_taps()
    part = filters.value[:, rows, columns]
    if part.shape == filters.shape:
        return filters, height, width

    def copied() -> Tensor:
        kept = filters.holding(part.copy())
        filters.release()
        return kept

    key = "taps", rows.start, rows.stop, columns.start, columns.stop
    return filters.once(key, copied), height, width


class Conv2D(Operator):
    traits = Trait.CONVOLUTION_2D
    filter_layout = FilterLayout(source=0, output_axis=0, input_axis=3)
    types = WEIGHTED_TYPES
    arity = (2, 3)
    fixed_inputs = (1, 2)
    options = (*WINDOW_OPTIONS, ("activation", "i4"), *DILATION_OPTIONS)
    notes = "May be grouped, hybrid or int4. The filter and the bias may be computed at run time"

    def check(self, node: Node) -> None:
        check_convolution(node, node.inputs[0], node.optional(2), channel_axis=0)

    def reads_compressed(self, node: Node, position: int, stored: Tensor) -> bool:
        return is_int4_filter(node, position, stored)

    def accepts_border(self, node: Node) -> bool:
        return True

    def geometry(self, node: Node) -> Geometry:
        source, weights = node.inputs[:2]
        return _geometry(source.shape, weights.shape, *image_axes(node, weights.shape[1:3]))

    def shapes(self, node: Node) -> list[Shape]:
        geometry = self.geometry(node)
        channels = node.inputs[1].shape[0]
        require_bias(node.optional(2), channels)
        return [(geometry.images, geometry.height.outputs, geometry.width.outputs, channels)]

    def lower(self, node: Node, target: Target) -> list[Step]:
        source = node.inputs[0]
        geometry = self.geometry(node)
        filters, height, width = without_idle_taps(node.inputs[1], geometry.height, geometry.width)
        geometry = geometry._replace(height=height, width=width)
        weights = Weights(filters, node.optional(2))
        sums = accumulator_type(node, weights.bias)
        scaling = scaling_of(source, weights.tensor, node.output, node.options.activation, sums)
        if is_hybrid(source, weights.tensor):
            # The runtime quantizes the input symmetrically if the filter's scales are all equal,
            # however many there are, and the layer has one group.
            has_one_scale = len(set(weights.tensor.quantization.scales)) == 1
            symmetric = has_one_scale and geometry.groups == 1
            source = quantized_images(source, symmetric, target.tier, weights.steps)
        geometry = geometry.long_row_as_column(source.dtype.itemsize, target.memory.level1_bytes)
        layer = Convolution(source, node.output, geometry, weights, scaling, target)
        step = choose(CONV_ALGORITHMS, layer, target.algorithm).build(layer)
        return [*weights.steps, step]


@memoized
def _geometry(source: Shape, filters: Shape, height: Axis, width: Axis) -> Geometry:
    channels, group_channels = int(source[3]), int(filters[3])
    require(channels and all(filters), "its filter is empty, or its input has no channels")
    require(
        channels % group_channels == 0,
        f"its input has {channels} channels, not a multiple of its filter's {group_channels}",
    )
    groups = channels // group_channels
    require(
        filters[0] % groups == 0,
        f"its {filters[0]} output channels do not split into {groups} equal groups",
    )
    return Geometry(source[0], Axis(), height, width, channels, groups)


class Conv3D(Operator):
    filter_layout = FilterLayout(source=0, output_axis=4, input_axis=3)
    types = (FLOAT32,)
    arity = (2, 3)
    fixed_inputs = (1, 2)
    options = (
        *WINDOW_OPTIONS,
        ("stride_depth", "i4"),
        *DILATION_OPTIONS,
        ("dilation_depth", "i4"),
        ("activation", "i4"),
    )

    def check(self, node: Node) -> None:
        require_same_type(*node.inputs[:2])
        check_weighted(
            node.inputs[0], node.inputs[1], node.optional(2), node.output, channel_axis=4
        )
        activation_range(node.options.activation, node.output)

    def geometry(self, node: Node) -> Geometry:
        source, weights = node.inputs[:2]
        options = node.options
        require_rank(source, "its input", 5)
        require_rank(weights, "its filter", 5)
        require_filter_fits(source, weights)
        strides = options.stride_depth, options.stride_height, options.stride_width
        dilations = options.dilation_depth, options.dilation_height, options.dilation_width
        depth, height, width = (
            slide(options.padding, *values)
            for values in zip(source.shape[1:4], weights.shape, strides, dilations)
        )
        return Geometry(source.shape[0], depth, height, width, weights.shape[3])

    def shapes(self, node: Node) -> list[Shape]:
        geometry = self.geometry(node)
        channels = node.inputs[1].shape[4]
        require_bias(node.optional(2), channels)
        return [(geometry.images, *(axis.outputs for axis in geometry.axes), channels)]

    def lower(self, node: Node, target: Target) -> list[Step]:
        source = node.inputs[0]
        weights = Weights(node.inputs[1], node.optional(2))
        # The filter has its output channels last, but a GEMM takes [matrix, channel, depth].
        elements = weights.elements.reshape(-1, node.output.shape[4]).T[None]
        scaling = scaling_of(source, weights.tensor, node.output, node.options.activation)
        gemm = Gemm(source, node.output, self.geometry(node), weights, elements, scaling, target)
        return [*weights.steps, gemm]


register(Conv2D("CONV_2D", code=3, max_version=8), Conv3D("CONV_3D", code=132, max_version=1))
