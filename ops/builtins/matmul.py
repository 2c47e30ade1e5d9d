"""FULLY_CONNECTED and BATCH_MATMUL."""

from __future__ import annotations

from ..core.elements import FLOAT32, INT8, Scheme, is_quantized
from ..core.errors import require
from ..core.model import Array, Node, Tensor
from ..core.registry import Operator, register
from ..core.sizes import Shape, Span, is_one, product, round_up, varies
from ..core.step import Step
from ..core.tiers import Target
from ..numerics.quantization import Activation, activation_range, require_quantized
from ..numerics.scaling import UNSCALED, scaling_of
from ..steps.dynamic import is_hybrid, quantized_rows
from ..steps.mapping import broadcast_shape
from ..steps.products.batches import BatchedGemm
from ..steps.products.gemm import Gemm
from ..steps.products.panels import Matrices
from ..steps.products.patches import Geometry
from ..steps.products.tiling import variable_width
from ..steps.strided import View, copy, fill
from ..steps.weights import Weights, check_weighted, is_int4_filter, require_bias


class FullyConnected(Operator):
    arity = (2, 3)
    fixed_inputs = (1, 2)
    options = (
        ("activation", "i4"),
        ("weights_format", "i4"),
        ("keep_num_dims", "?"),
        ("asymmetric", "?"),
    )
    notes = "Weights per tensor, channel or block; hybrid, int4, or computed at run time"

    def reads_narrow(self, node: Node, position: int, stored: Tensor) -> bool:
        quantization = stored.quantization
        by_channel = quantization.scheme is Scheme.PER_TENSOR or quantization.axis == 0
        symmetric = stored.dtype == INT8 and not any(quantization.zero_points)
        return is_int4_filter(node, position, stored) or (
            position == 1 and symmetric and by_channel
        )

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
        scaling = scaling_of(source, weights.tensor, node.output, node.options.activation)
        scaling = scaling._replace(in_float64=True)
        geometry = Geometry.matrix(source.size // depth, depth)
        if is_hybrid(source, node.inputs[1]):
            in_blocks = weights.tensor.quantization.scheme is Scheme.IN_BLOCKS
            symmetric = not (node.options.asymmetric or in_blocks)
            source = quantized_rows(source, depth, symmetric, target.tier, weights.steps)
        elements = weights.matrices()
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
        require(depth == right_depth, "the inner dimensions of its matrices differ")
        return [(*broadcast_shape(left.shape[:-2], right.shape[:-2]), rows, columns)]

    def lower(self, node: Node, target: Target) -> list[Step]:
        (left, right), output, options = node.inputs, node.output, node.options
        if not left.size:
            return fill(output.zero_point if is_quantized(output.dtype) else 0, View.of(output))
        steps: list[Step] = []
        left = _transposed(left, steps) if options.adjoint_left else left
        (*batches, rows, columns), matrices = output.shape, product(right.shape[:-2])
        weights = Weights(right, None)
        weights.known &= is_one(matrices)  # else one bias could not serve all
        elements: Array | Matrices
        if right.data is None:
            right = _transposed(right, steps) if options.adjoint_right else right
            # A kernel's last panel has a fixed width, so a variable one is padded, and then cut.
            if varies(columns):
                padded = round_up(columns, variable_width(target.tier))
                output = output.like((*batches, rows, padded))
            elements = Matrices(right, (matrices, output.shape[-1], right.shape[-2]))
            depth = right.shape[-2]
        else:
            elements = right.data.reshape(-1, *right.data.shape[-2:])
            elements = elements if options.adjoint_right else elements.swapaxes(1, 2)
            depth = elements.shape[2]

        scaling = UNSCALED
        if is_quantized(output.dtype):
            scaling = scaling_of(left, right, output, Activation.NONE)
        geometry = Geometry.matrix(product(output.shape[:-1]), depth)
        arguments = left, output, geometry, weights, elements, scaling, target
        if is_one(matrices):
            step = Gemm(*arguments)
        else:
            step = BatchedGemm(
                [left.shape[:-2], right.shape[:-2], tuple(batches)], rows, *arguments
            )
        steps += [*weights.steps, step]
        if output is not node.output:
            steps += copy(View.of(output).take(Span(0, columns), axis=output.rank - 1), node.output)
        return steps


def _transposed(matrices: Tensor, steps: list[Step]) -> Tensor:
    rank = matrices.rank
    view = View.of(matrices).transposed([*range(rank - 2), rank - 1, rank - 2])
    result = matrices.like(view.shape)
    steps += copy(view, result)
    return result


register(FullyConnected("FULLY_CONNECTED", 9, 12), BatchMatmul("BATCH_MATMUL", 126, 4))
