"""QUANTIZE, DEQUANTIZE and CAST."""

from __future__ import annotations

import numpy as np

from ..core.elements import BOOL, BYTES, FLOAT16, FLOAT32, INT16, INT32, INT64, Scheme
from ..core.errors import require
from ..core.model import Array, Node, Tensor
from ..core.operands import INDEX_TYPES, as_sizes
from ..core.registry import Operator, register
from ..core.step import Step
from ..core.tiers import Target
from ..numerics.fixed_point import centred, factor, stored
from ..numerics.nibbles import whole_value
from ..numerics.quantization import (
    Activation,
    activation_range,
    require_quantized,
    require_usable_scales,
)
from ..steps.lookup import every_value, look_up
from ..steps.mapping import Formula, map_elements
from ..steps.move import Move


class Quantize(Operator):
    elementwise = True
    notes = "To uint8 or int8, per tensor"

    def check(self, node: Node) -> None:
        source, output = node.inputs[0], node.output
        require(output.dtype in BYTES, f"output type {output.dtype.name} is not implemented")
        require_quantized(source, output)
        if source.dtype in BYTES:
            self._requantize(node, every_value(source))

    def _requantize(self, node: Node, values: Array) -> Array:
        source, output = node.inputs[0], node.output
        ratio = factor(source.scale, over=output.scale)
        return stored(ratio.times(centred(values, source)), output)

    def fold(self, node: Node) -> list[Array] | None:
        source = node.inputs[0]
        return [self._requantize(node, source.value)] if source.dtype in BYTES else None

    def lower(self, node: Node, target: Target) -> list[Step]:
        source, output = node.inputs[0], node.output
        if source.dtype in BYTES:
            return [look_up(source, output, self._requantize(node, every_value(source)))]
        low, high = activation_range(Activation.NONE, output)
        arguments = {"scale": float(output.scale), "zero_point": output.zero_point}
        formula = Formula("quantize", arguments | {"low": low, "high": high}, 6)
        return map_elements(formula, [source], output, target)


class Dequantize(Operator):
    types = (FLOAT16, *BYTES)
    elementwise = True
    notes = "Float16, int4 and per-channel inputs must be constant"

    def only_folds(self, node: Node) -> bool:
        source = node.inputs[0]
        per_tensor = source.dtype in BYTES and source.quantization.scheme is Scheme.PER_TENSOR
        return source.is_narrow or not per_tensor

    def reads_narrow(self, node: Node, position: int, stored: Tensor) -> bool:
        return node.inputs[0] is stored

    def check(self, node: Node) -> None:
        source = node.inputs[0]
        require(node.output.dtype == FLOAT32, "its output is not float32")
        if source.dtype == FLOAT16:
            require(source.data is not None, "its float16 input is not constant")
            return
        require_usable_scales(source)
        if source.quantization.scheme is Scheme.PER_CHANNEL:
            require(source.data is not None, "its per-channel input is not constant")
            axis = source.quantization.axis
            require(
                0 <= axis < source.rank and source.shape[axis] == len(source.quantization.scales),
                "its scales do not match its quantized dimension",
            )

    def fold(self, node: Node) -> list[Array] | None:
        source = node.inputs[0]
        values = whole_value(source).astype(FLOAT32)
        if source.dtype != FLOAT16:
            quantization = source.quantization
            along = [-1 if axis == quantization.axis else 1 for axis in range(source.rank)]
            values -= np.array(quantization.zero_points, FLOAT32).reshape(along)
            with np.errstate(over="ignore"):
                values *= np.array(quantization.scales, FLOAT32).reshape(along)
        return [values]

    def lower(self, node: Node, target: Target) -> list[Step]:
        source = node.inputs[0]
        arguments = {"scale": float(source.scale), "first_zero": source.zero_point}
        return map_elements(Formula("dequantize", arguments), [source], node.output, target)


class Cast(Operator):
    types = (FLOAT32, *BYTES, INT16, INT32, INT64, BOOL)
    elementwise = True
    notes = "Between any two of these types"

    def check(self, node: Node) -> None:
        dtype = node.output.dtype
        require(dtype in self.types, f"output type {dtype.name} is not implemented")

    def fold(self, node: Node) -> list[Array] | None:
        source = node.inputs[0]
        return None if source.dtype == FLOAT32 else [source.value.astype(node.output.dtype)]

    def fold_sizes(self, node: Node) -> list[Array] | None:
        return [as_sizes(node.inputs[0])] if node.output.dtype in INDEX_TYPES else None

    def lower(self, node: Node, target: Target) -> list[Step]:
        source, output = node.inputs[0], node.output
        if source.dtype == output.dtype:
            return [Move(source, output)]
        function = "nonzero" if output.dtype == BOOL else "cast"
        return map_elements(Formula(function, {}), [source], output, target)


register(Quantize("QUANTIZE", 114, 3), Dequantize("DEQUANTIZE", 6, 6), Cast("CAST", 53, 5))
