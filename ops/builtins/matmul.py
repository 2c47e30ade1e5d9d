"""FULLY_CONNECTED and BATCH_MATMUL."""

from __future__ import annotations

import math

import numpy as np

from ..core.model import FLOAT32, INT8, Array, Node, Shape, Tensor, Unsupported, require
from ..core.registry import Operator, register
from ..core.step import Step
from ..core.tiers import Target
from ..numerics.quantization import Activation, activation_range, require_quantized
from ..numerics.scaling import Scaling
from ..steps.products.batches import BatchedGemm
from ..steps.products.gemm import Gemm
from ..steps.products.patches import Geometry
from ..steps.weights import Repack, Weights, check_weighted, require_bias, scaling_of


class FullyConnected(Operator):
    arity = (2, 3)
    options = (("activation", "i4"), ("weights_format", "i4"), ("keep_num_dims", "?"))
    notes = "Weights per tensor or per channel, constant or computed at run time"

    def check(self, node: Node) -> None:
        source, weights = node.inputs[:2]
        require(node.options.weights_format == 0, "its weights are shuffled")
        require(weights.rank == 2, "its weights are not a matrix")
        check_weighted(source, weights, node.optional(2), node.output, channel_axis=0)
        activation_range(node.options.activation, node.output)

    def shapes(self, node: Node) -> list[Shape]:
        source, weights = node.inputs[:2]
        units, depth = weights.shape
        require(weights.size, "its weights are empty")
        require(source.size % depth == 0, f"its input is not made of rows of {depth}")
        require_bias(node.optional(2), units)
        if not node.options.keep_num_dims:
            return [(source.size // depth, units)]
        require(source.shape[-1:] == (depth,), f"its input's last dimension is not {depth}")
        return [(*source.shape[:-1], units)]

    def lower(self, node: Node, target: Target) -> list[Step]:
        source, weights = node.inputs[0], Weights(node.inputs[1], node.optional(2))
        depth = weights.tensor.shape[1]
        scaling = scaling_of(node, source, weights.tensor)
        scaling.in_float64 = True
        geometry = Geometry.matrix(source.size // depth, depth)
        elements = weights.elements[None]
        product = Gemm(source, node.output, geometry, weights, elements, scaling, target)
        return [*weights.steps, product]


class BatchMatmul(Operator):
    types = (FLOAT32, INT8)
    arity = (2, 2)
    options = (("adjoint_left", "?"), ("adjoint_right", "?"))
    notes = "Batch dimensions broadcast"

    def check(self, node: Node) -> None:
        left, right = node.inputs
        check_weighted(left, right, None, node.output, channel_axis=0)
        require_quantized(right)

    def shapes(self, node: Node) -> list[Shape]:
        left, right = node.inputs
        require(min(left.rank, right.rank) >= 2, "an input is not a matrix")
        rows, depth = left.shape[-2:][:: -1 if node.options.adjoint_left else 1]
        right_depth, columns = right.shape[-2:][:: -1 if node.options.adjoint_right else 1]
        require(depth == right_depth != 0, "the inner dimensions of its matrices differ or are 0")
        try:
            return [(*np.broadcast_shapes(left.shape[:-2], right.shape[:-2]), rows, columns)]
        except ValueError:
            raise Unsupported("its batch dimensions do not broadcast") from None

    def lower(self, node: Node, target: Target) -> list[Step]:
        (left, right), output = node.inputs, node.output
        weights, steps = Weights(right, None), []
        weights.known &= math.prod(right.shape[:-2]) == 1  # else one bias could not serve all
        elements = weights.elements.reshape(-1, *right.shape[-2:])
        elements = elements if node.options.adjoint_right else elements.transpose(0, 2, 1)
        if node.options.adjoint_left:
            matrix = np.arange(1, math.prod(left.shape[-2:]) + 1).reshape(left.shape[-2:])
            transposed = Tensor(
                left.dtype, left.shape, scales=left.scales, zero_points=left.zero_points
            )
            steps.append(Repack(left, transposed, matrix.T))
            left = transposed

        scaling = Scaling((-math.inf, math.inf))
        if output.dtype != FLOAT32:
            real = float(left.scale) * float(right.scale) / float(output.scale)
            bounds = activation_range(Activation.NONE, output)
            scaling = Scaling(bounds, np.full(output.shape[-1], real), output.zero_point)
        geometry = Geometry.matrix(math.prod(output.shape[:-1]), elements.shape[2])
        arguments = left, output, geometry, weights, elements, scaling, target
        if len(elements) == 1:
            product = Gemm(*arguments)
        else:
            product = BatchedGemm(_batches(left, output), _batches(right, output), *arguments)
        return [*steps, *weights.steps, product]


def _batches(operand: Tensor, output: Tensor) -> Array:
    """Which of the operand's matrices goes into each of the output's."""
    numbers = np.arange(math.prod(operand.shape[:-2])).reshape(operand.shape[:-2])
    return np.broadcast_to(numbers, output.shape[:-2]).ravel()


register(FullyConnected("FULLY_CONNECTED", 9, 12), BatchMatmul("BATCH_MATMUL", 126, 4))
