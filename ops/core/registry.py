"""The one registry of operators. It drives dispatch and the table in the docs."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import builtins
from .model import BYTES, FLOAT32, Array, Node, Shape, Tensor, require
from .step import Step
from .tiers import Target

_registered: dict[str, Operator] = {}


class Operator:
    """A builtin operator. `check`, `shapes` and `fold` raise Unsupported with a reason."""

    types: Sequence[np.dtype[Any]] = (FLOAT32, *BYTES)  # of the operand at `typed_input`
    typed_input = 0
    arity = (1, 1)  # operands that must be present, and the most there may be
    several_outputs = False
    # The leading fields of the runtime's parameter struct, as NumPy dtype fields.
    options: Sequence[tuple[Any, ...]] = ()
    # Operands whose values `shapes` and `lower` read. They must follow from constants and shapes.
    value_inputs: tuple[int, ...] = ()
    # Accept value inputs that arrive at run time. A changed value then costs a new plan.
    replans = False
    reads_only_shapes = False
    elementwise = False  # up to broadcasting; chains of these on 8 bits become one table
    notes = ""  # for the docs

    def __init__(self, name: str, code: int, max_version: int) -> None:
        self.name = name
        self.code = code
        self.max_version = max_version

    def check(self, node: Node) -> None:
        """Refuse what no input shape could put right: types, options, quantization."""

    def shapes(self, node: Node) -> list[Shape]:
        """The output shapes. Refuses any input shapes that would take `lower` out of bounds."""
        return [node.inputs[0].shape]

    def fold(self, node: Node) -> list[Array] | None:
        """A shortcut to the outputs when the inputs are constant. Without it the kernels run."""
        return None

    def accepts_border(self, node: Node) -> bool:
        """Whether `node.border` can stand in for a PAD of the first input with zeros."""
        return False

    def zero_border(self, node: Node) -> tuple[tuple[int, int], ...] | None:
        """The border, if all that the node does is to pad height and width with zeros."""
        return None

    def lower(self, node: Node, target: Target) -> list[Step]:
        """The steps that compute the outputs. Not called when every output is empty."""
        raise NotImplementedError


def register(*operators: Operator) -> None:
    _registered.update((operator.name, operator) for operator in operators)


@functools.cache
def operators() -> dict[str, Operator]:
    """Every operator by name. Each module of `builtins` registers its own."""
    for module in pkgutil.iter_modules(builtins.__path__):
        importlib.import_module(f"{builtins.__name__}.{module.name}")
    return dict(sorted(_registered.items()))


def require_same_type(*tensors: Tensor) -> None:
    names = [tensor.dtype.name for tensor in tensors]
    require(len(set(names)) == 1, f"it mixes the types {' and '.join(dict.fromkeys(names))}")
