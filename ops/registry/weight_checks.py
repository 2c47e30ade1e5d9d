"""The checks that convolutions and matmuls make of their weights and biases."""

from __future__ import annotations

import numpy as np

from ..compute.quantize.step import is_hybrid
from ..compute.weighted.weights import BLOCK_MULTIPLE
from ..core.algebra import Size
from ..core.elements import (
    BYTES,
    FLOAT32,
    INT8,
    INT16,
    INT32,
    INT64,
    BlockQuantization,
    DType,
    Scheme,
    element_type,
    is_quantized,
)
from ..core.errors import Unsupported, require
from ..core.node import Node
from ..core.tensor import Tensor
from ..numerics.quantization import require_quantized, require_usable_scales
from .operands import require_same_type
from .operator import Operator

WEIGHTED_TYPES = (FLOAT32, *BYTES, INT16)


def check_weighted(
    source: Tensor, weights: Tensor, bias: Tensor | None, output: Tensor, channel_axis: int
) -> None:
    """Check the types and the quantization of a convolution's or a matmul's operands.

    `channel_axis` is the weights' axis of output channels. A hybrid node has float inputs and
    quantized weights.
    """
    quantized = is_quantized(source.dtype)
    hybrid = is_hybrid(source, weights)
    if not (quantized or hybrid) and weights.dtype != source.dtype:
        raise Unsupported(f"it has float inputs and {weights.dtype.name} weights")
    is_int16 = source.dtype == INT16
    has_narrower_weights = hybrid or (is_int16 and weights.dtype == INT8)
    if has_narrower_weights:
        require_same_type(source, output)
    else:
        require_same_type(source, output, weights)
    wanted: list[DType] = [INT32, INT64] if is_int16 else [INT32 if quantized else FLOAT32]
    if bias is not None and bias.dtype not in wanted:
        raise Unsupported(f"its bias is not {' or '.join(dtype.name for dtype in wanted)}")
    if is_int16:
        for tensor in (source, weights, output):
            require(not any(tensor.quantization.zero_points), f"{tensor.name!r} has a zero point")
    if hybrid or weights.is_int4:
        constants = weights.is_constant and (bias is None or bias.is_constant)
        require(constants, "its narrow weights or their bias are not constant")
        require(not any(weights.quantization.zero_points), "its narrow weights have zero points")
    if isinstance(weights.quantization, BlockQuantization):
        require(hybrid, "its weights are quantized in blocks, and its input is not float")
        scales = weights.quantization.block_scales
        require(np.isfinite(scales).all(), f"{weights.name!r} has a scale that is not finite")
        block = weights.shape[1] // scales.shape[1]
        require(block % BLOCK_MULTIPLE == 0, f"its blocks are no multiple of {BLOCK_MULTIPLE} long")
    elif quantized or hybrid:
        _check_scales(weights, channel_axis)
    if quantized:
        require_quantized(source, output)
        largest = float(source.scale) * max(weights.quantization.scales) / float(output.scale)
        # The multiplier of a 64-bit accumulator has 15 bits, and must leave something to shift by.
        limit = 2**13 if is_int16 else 2**16
        require(largest < limit, f"its scales give a multiplier of {limit} or more")


def require_byte_weights(weights: Tensor) -> None:
    require(weights.dtype != INT16, "its weights are int16")


def accumulator_type(node: Node, bias: Tensor | None) -> DType:
    """Return the type of the accumulators that the reference uses for int16 inputs."""
    if bias is not None:
        return bias.dtype
    # With no bias, the option `bias_type` may ask for int32. It is 0 where it is not set.
    asked = element_type(getattr(node.options, "bias_type", 0)).dtype
    return INT32 if asked is INT32 else INT64


def require_known_sums(node: Node, operator: Operator) -> None:
    """Refuse a `bias_type` that the node's version does not promise.

    Runtime 2.14 lacks that option, and has other bytes in its place.
    """
    has_bias = len(node.inputs) == operator.arity[1]
    if node.output.dtype == INT16 and not has_bias and accumulator_type(node, None) == INT32:
        is_promised = node.version >= dict(operator.late_options)["bias_type"]
        require(is_promised, "its options ask for 32-bit sums, which its version does not have")


def _check_scales(weights: Tensor, channel_axis: int) -> None:
    require_usable_scales(weights)
    quantization = weights.quantization
    if quantization.scheme is Scheme.PER_CHANNEL:
        require(
            weights.dtype == INT8, f"its {weights.dtype.name} weights are quantized per channel"
        )
        require(not any(quantization.zero_points), "its per-channel weights have zero points")
        require(
            quantization.axis == channel_axis
            and channel_axis < weights.rank
            and weights.shape[channel_axis] == len(quantization.scales),
            "its weights' scales do not match its output channels",
        )


def is_int4_filter(node: Node, position: int, stored: Tensor) -> bool:
    """Whether the operand is the filter itself. This serves as an `Operator.reads_compressed`."""
    return position == 1 and node.inputs[1] is stored


def require_bias(bias: Tensor | None, channels: Size) -> None:
    if bias is not None and bias.size != channels:
        raise Unsupported(f"its bias does not have {channels} elements")
