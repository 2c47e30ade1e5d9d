"""The base classes of the elementwise operators on two tensors that broadcast."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..compute.elementwise.step import Formula, RangeCheck, map_elements
from ..compute.step import Step
from ..core.algebra import Size, larger, smaller
from ..core.broadcasting import broadcast_shape
from ..core.buffers import Array
from ..core.elements import (
    FLOAT32,
    INT32,
    INT64,
    QUANTIZED_TYPES,
    Bounds,
    DType,
)
from ..core.errors import require
from ..core.node import Node
from ..core.sizes import Shape
from ..core.tensor import Tensor
from ..numerics.quantization import (
    Activation,
    activation_range,
    holds_quantized_values,
    require_quantized,
    zero_points,
)
from ..registry.operands import as_sizes, require_same_type
from ..registry.operator import Operator
from ..registry.traits import Trait
from ..target.tiers import Target


def _nonzero(size: Size) -> Size:
    require(size != 0, "its divisor contains a zero")
    return size


def _truncating_divide(dividend: Size, divisor: Size) -> Size:
    same_signs = bool(dividend >= 0) == bool(_nonzero(divisor) > 0)
    return dividend // divisor if same_signs else -(-dividend // divisor)


# These compute the functions on symbolic sizes, for `fold_sizes`.
_ON_SIZES: dict[str, Callable[[Size, Size], Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": _truncating_divide,
    "floor_divide": lambda dividend, divisor: dividend // _nonzero(divisor),
    "floor_mod": lambda dividend, divisor: dividend % _nonzero(divisor),
    "maximum": larger,
    "minimum": smaller,
    "squared_difference": lambda first, second: (first - second) * (first - second),
    # Each function below adds a guard, since its result must be a plain bool.
    "equal": lambda first, second: bool(first == second),
    "not_equal": lambda first, second: bool(first != second),
    "less": lambda first, second: bool(first < second),
    "less_equal": lambda first, second: bool(first <= second),
    "greater": lambda first, second: bool(first > second),
    "greater_equal": lambda first, second: bool(first >= second),
    "logical_and": lambda first, second: bool(first and second),
    "logical_or": lambda first, second: bool(first or second),
}


class Binary(Operator):
    """An elementwise operator on two tensors. By default it ignores quantization."""

    traits = Trait.ELEMENTWISE | Trait.HAS_FORMULA
    types: Sequence[DType] = (FLOAT32, *QUANTIZED_TYPES, INT32, INT64)
    arity = (2, 2)
    cycles = 1  # This is an estimate, for one register of elements.
    notes = "Supports broadcasting"

    def __init__(self, name: str, code: int, max_version: int, function: str) -> None:
        super().__init__(name, code, max_version)
        self.function = function  # It names a function of the elementwise kernel.

    def check(self, node: Node) -> None:
        require_same_type(*node.inputs, node.output)
        self.formula(node)  # It raises for unsupported scales and activations.

    def shapes(self, node: Node) -> list[Shape]:
        return [broadcast_shape(*(tensor.shape for tensor in node.inputs))]

    def formula(self, node: Node) -> Formula:
        arguments = clamp_arguments(node) if self.options else {}
        return Formula(self.function, arguments, self.cycles)

    def fold_sizes(self, node: Node) -> list[Array] | None:
        if self.function not in _ON_SIZES:
            return None
        on_arrays = np.frompyfunc(_ON_SIZES[self.function], nin=2, nout=1)
        result = on_arrays(*map(as_sizes, node.inputs))
        if getattr(node.options, "activation", Activation.NONE) != Activation.NONE:
            low, high = map(int, activation_bounds(node))
            clamp = np.frompyfunc(lambda size: smaller(larger(size, low), high), nin=1, nout=1)
            result = clamp(result)
        return [np.array(result, object)]

    def lower(self, node: Node, target: Target) -> list[Step]:
        return map_elements(self.formula(node), self.operands(node), node.output, target)


class QuantizedBinary(Binary):
    """An operator that, on quantized tensors, computes on the real values that they stand for."""

    takes_plain_int16 = False  # If set, int16 tensors with no scale are plain integers.

    def formula(self, node: Node) -> Formula:
        tensors = *node.inputs, node.output
        is_plain = self.takes_plain_int16 and not any(map(holds_quantized_values, tensors))
        if node.output.dtype not in QUANTIZED_TYPES or is_plain:
            return super().formula(node)
        require_quantized(*node.inputs, node.output)
        first, second = self.operands(node)
        function, arguments, cycles = self.quantized(node, first, second)
        zeros = zero_points(first_zero=first, second_zero=second, zero_point=node.output)
        return Formula(function, zeros | arguments | clamp_arguments(node), cycles)

    def quantized(self, node: Node, first: Tensor, second: Tensor) -> Formula:
        """Return the quantized function, without the zero points and the clamp as arguments."""
        raise NotImplementedError


def activation_bounds(node: Node) -> Bounds:
    """Return the stored values that the fused activation, or else the output's type, clamps to."""
    return activation_range(getattr(node.options, "activation", Activation.NONE), node.output)


def clamp_arguments(node: Node) -> dict[str, float]:
    return dict(zip(("low", "high"), activation_bounds(node)))


class CheckedBinary(Binary):
    """An operator that fails on some values of its second input, such as a divisor of zero.

    A constant is checked at load, and any other input in each run.
    """

    failure: str  # This is the error's message.

    def forbidden(self, operand: Tensor) -> Bounds | None:
        """Return the range of stored values on which the runtime fails, if there is one."""
        raise NotImplementedError

    def _possible_failures(self, operand: Tensor) -> Bounds | None:
        """Return the forbidden range, unless the operand is a constant that lies outside it."""
        bounds = self.forbidden(operand)
        if bounds and operand.is_constant:
            low, high = bounds
            return bounds if np.any((low <= operand.value) & (operand.value <= high)) else None
        return bounds

    def check(self, node: Node) -> None:
        super().check(node)
        operand = node.inputs[1]
        always_fails = operand.is_constant and self._possible_failures(operand)
        require(not always_fails, f"its constant input would make every run fail: {self.failure}")

    def lower(self, node: Node, target: Target) -> list[Step]:
        steps = super().lower(node, target)
        operand = node.inputs[1]
        if bounds := self._possible_failures(operand):
            return [RangeCheck(operand, *bounds, self.failure), *steps]
        return steps
