"""QUANTIZE, DEQUANTIZE and CAST."""

from __future__ import annotations

import numpy as np

from ..compute.copy.move import Move
from ..compute.elementwise.step import Formula, map_elements
from ..compute.fft.call import REAL
from ..compute.fft.step import ExtractPart
from ..compute.lut.step import look_up
from ..compute.step import Step
from ..core.buffers import Array
from ..core.elements import (
    BOOL,
    BYTES,
    COMPLEX64,
    FLOAT16,
    FLOAT32,
    INT8,
    INT16,
    INT32,
    INT64,
    QUANTIZED_TYPES,
    UINT8,
    DType,
    Scheme,
    limits,
)
from ..core.errors import require
from ..core.node import Node
from ..core.tensor import Tensor
from ..numerics.fixed_point import Factor, centred, every_byte, factor, stored
from ..numerics.nibbles import unpacked_value
from ..numerics.quantization import (
    require_one_scale,
    require_symmetric,
    require_usable_scales,
    same_quantization,
    zero_points,
)
from ..numerics.reciprocals import split_inverse
from ..registry.operands import INDEX_TYPES, as_sizes, require_type
from ..registry.operator import Operator, register
from ..registry.traits import Trait
from ..target.tiers import Target

_QUANTIZES_TO: dict[DType, tuple[DType, ...]] = {
    FLOAT32: QUANTIZED_TYPES,
    UINT8: QUANTIZED_TYPES,
    INT8: QUANTIZED_TYPES,
    INT16: (INT8, INT16, INT32),
    INT32: (INT8, INT16),
}


def _scale_ratio(node: Node) -> Factor:
    return factor(node.inputs[0].scale, over=node.output.scale)


def _requantized(node: Node, values: Array) -> Array:
    return stored(_scale_ratio(node).times(centred(values, node.inputs[0])), node.output)


def _scale_arguments(output: Tensor, target: Target) -> dict[str, float]:
    """Return the arguments that divide by the output's scale.

    A division takes several times as long as two multiplies, so those replace it where they round
    alike. They need a fused multiply-add, which the portable tier may lack.
    """
    multiplies = output.dtype in BYTES and target.tier.name != "portable"
    if multiplies and (parts := split_inverse(output.scale)):
        return {"inverse": parts[0], "inverse_rest": parts[1]}
    return {"scale": float(output.scale)}


class Quantize(Operator):
    traits = Trait.ELEMENTWISE | Trait.OUTPUT_ACTIVATION
    types = tuple(_QUANTIZES_TO)
    notes = (
        "The output is uint8, int8 or int16, with one scale. An int16 input may also give int32,"
        " and neither int16 nor int32 gives uint8"
    )

    def check(self, node: Node) -> None:
        source, output = node.inputs[0], node.output
        is_supported = output.dtype in _QUANTIZES_TO[source.dtype]
        require(is_supported, f"quantizing {source.dtype} to {output.dtype} is not implemented")
        require_one_scale(output)
        if source.dtype == output.dtype:
            require_symmetric(source, output)
        if source.dtype != FLOAT32:
            require_one_scale(source)
            _scale_ratio(node)  # A ratio that is too large raises here.

    def fold(self, node: Node) -> list[Array] | None:
        source = node.inputs[0]
        return [_requantized(node, source.value)] if source.dtype in BYTES else None

    def lower(self, node: Node, target: Target) -> list[Step]:
        source, output = node.inputs[0], node.output
        if source.dtype in BYTES and output.dtype in BYTES:
            table = _requantized(node, every_byte(source.dtype))
            return [look_up(source, output, table, target.tier)]
        if source.dtype == output.dtype and same_quantization(source, output):
            return [Move(source, output)]
        low, high = limits(output.dtype)
        arguments = {"low": low, "high": high, **zero_points(zero_point=output)}
        if source.dtype == FLOAT32:
            if not output.zero_point:  # Adding it takes a twelfth of the instructions on x86.
                arguments.pop("zero_point", None)
            cycles = 12 if target.costs.in_order else 6  # It stalls on each link of the chain.
            formula = Formula("quantize", arguments | _scale_arguments(output, target), cycles)
        else:
            ratio = _scale_ratio(node)
            # An int32 may be beyond the 2**30 that `last_arguments` needs.
            arguments |= ratio.arguments() if source.dtype == INT32 else ratio.last_arguments()
            formula = Formula("requantize", arguments | zero_points(first_zero=source), cycles=4)
        return map_elements(formula, [source], output, target)


class Dequantize(Operator):
    traits = Trait.ELEMENTWISE | Trait.OUTPUT_ACTIVATION
    types = (FLOAT16, *QUANTIZED_TYPES)
    notes = "Float16, int4 and per-channel inputs must be constant"

    def only_folds(self, node: Node) -> bool:
        source = node.inputs[0]
        per_tensor = source.dtype != FLOAT16 and source.quantization.scheme is Scheme.PER_TENSOR
        return source.is_compressed or not per_tensor

    def reads_compressed(self, node: Node, position: int, compressed: Tensor) -> bool:
        return node.inputs[0] is compressed

    def check(self, node: Node) -> None:
        source = node.inputs[0]
        require_type(node.output, "its output", FLOAT32)
        if source.dtype == FLOAT16:
            require(source.is_constant, "its float16 input is not constant")
            return
        require_usable_scales(source)
        if source.dtype == INT16:
            require_one_scale(source)
            require_symmetric(source)
        if source.quantization.scheme is Scheme.PER_CHANNEL:
            require(source.is_constant, "its per-channel input is not constant")
            axis = source.quantization.axis
            require(
                0 <= axis < source.rank and source.shape[axis] == len(source.quantization.scales),
                f"its input does not have one scale for each index of quantized_dimension {axis}",
            )

    def fold(self, node: Node) -> list[Array] | None:
        source = node.inputs[0]
        values = unpacked_value(source).astype(FLOAT32)
        if source.dtype != FLOAT16:
            quantization = source.quantization
            shape = [-1 if axis == quantization.axis else 1 for axis in range(source.rank)]
            values -= np.array(quantization.zero_points, FLOAT32).reshape(shape)
            with np.errstate(over="ignore"):
                values *= np.array(quantization.scales, FLOAT32).reshape(shape)
        return [values]

    def lower(self, node: Node, target: Target) -> list[Step]:
        source = node.inputs[0]
        arguments = {"scale": float(source.scale), **zero_points(first_zero=source)}
        return map_elements(Formula("dequantize", arguments), [source], node.output, target)


class Cast(Operator):
    traits = Trait.ELEMENTWISE | Trait.CAST | Trait.LINEAR
    types = (FLOAT32, *BYTES, INT16, INT32, INT64, BOOL, COMPLEX64, FLOAT16)
    notes = (
        "The output can be any of these types except complex64 and float16. complex64 gives its"
        " real part. A float16 input must be constant, and gives float32"
    )

    def only_folds(self, node: Node) -> bool:
        return node.inputs[0].dtype == FLOAT16

    def check(self, node: Node) -> None:
        source, dtype = node.inputs[0], node.output.dtype
        require(
            dtype in self.types and dtype not in (COMPLEX64, FLOAT16),
            f"casting to {dtype} is not implemented",
        )
        if source.dtype == FLOAT16:
            require(source.is_constant, "its float16 input is not constant")
            require(dtype == FLOAT32, f"casting float16 to {dtype} is not implemented")

    def fold(self, node: Node) -> list[Array] | None:
        source = node.inputs[0]
        needs_kernel = source.dtype in (FLOAT32, COMPLEX64)
        return None if needs_kernel else [source.value.astype(node.output.dtype)]

    def fold_sizes(self, node: Node) -> list[Array] | None:
        return [as_sizes(node.inputs[0])] if node.output.dtype in INDEX_TYPES else None

    def lower(self, node: Node, target: Target) -> list[Step]:
        return _cast(node.inputs[0], node.output, target)


def _cast(source: Tensor, output: Tensor, target: Target) -> list[Step]:
    if source.dtype == output.dtype:
        return [Move(source, output)]
    if source.dtype == COMPLEX64:
        if output.dtype == FLOAT32:
            return [ExtractPart(source, output, REAL, target.tier)]
        reals = Tensor(FLOAT32, source.shape)
        return [*_cast(source, reals, target), *_cast(reals, output, target)]
    function = "nonzero" if output.dtype == BOOL else "cast"
    return map_elements(Formula(function, {}), [source], output, target)


register(
    Quantize("QUANTIZE", code=114, max_version=3),
    Dequantize("DEQUANTIZE", code=6, max_version=6),
    Cast("CAST", code=53, max_version=5),
)
