"""Decide whether we can take over a model's resource variables: in all subgraphs, or in none."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from dataclasses import replace

from ..graph.plan.claim import ResourceVariables
from ..ops.builtins import operators
from ..ops.builtins.variables import ASSIGN, CALL_ONCE, READ, VAR_HANDLE
from ..ops.core.buffers import ALIGNMENT, SLACK
from ..ops.core.errors import Unsupported, require
from ..ops.core.node import Node
from ..ops.core.tensor import Persistent, Tensor
from ..tflite import abi
from ..tflite.contexts import acquired, every_subgraph
from ..tflite.reader.nodes import LoadedModel, read_nodes, tensor_reader
from . import variable_memory

Name = tuple[bytes, bytes]
_OPERATORS = {operator.name for operator in (VAR_HANDLE, CALL_ONCE, READ, ASSIGN)}
# These are the numbers of inputs and of outputs.
_ARITIES = {VAR_HANDLE.name: (0, 1), CALL_ONCE.name: (0, 0), READ.name: (1, 1), ASSIGN.name: (2, 0)}
_MAX_BYTES = 2**31 - 1  # They share one tensor of bytes, whose length is an int32.


class Variables:
    """A model's variables as one subgraph sees them. `fold` evaluates nodes on constants."""

    def __init__(
        self,
        context: abi.Context,
        model: LoadedModel,
        nodes: list[Node],
        fold: Callable[[list[Node]], object],
    ) -> None:
        self._context, self._model = context, model
        self._users = [node for node in nodes if node.name in _OPERATORS]
        self._initializer_nodes: list[Node] = []  # These are the initializing subgraph's nodes.
        self._initial_values: dict[Name, Tensor] = {}  # The variables start with these values.
        self._initializer_number: int | None = None  # It is set if the variables can be ours.
        # This has the nodes that replace each one that uses a variable, or why it is declined.
        self.stand_ins: dict[int, list[Node] | str] = {}
        # This is unset if the outcome may depend on what the interpreter has been through.
        self.follow_from_model = True
        try:
            if self._users:
                self.stand_ins |= self._examine(nodes, fold)
        except Unsupported as reason:
            self.stand_ins |= {node.index: str(reason) for node in self._users}

    def _examine(
        self, nodes: list[Node], fold: Callable[[list[Node]], object]
    ) -> dict[int, list[Node]]:
        """Return the stand-ins, or raise Unsupported if the runtime must keep the variables."""
        number = _initializer(nodes)
        self.follow_from_model = False
        with self._initializing(number) as context:
            self._initializer_nodes = self._read(context)
            self._initial_values = _first_values(self._initializer_nodes, fold)
            memory = variable_memory.find(context)
        require(memory is None or memory.size, "this model's variables are left to the runtime")
        parts = _stand_ins(nodes, self._initial_values)
        if memory is None:  # No earlier subgraph has decided, so this one decides for them all.
            self._require_other_subgraphs(number)
        self._initializer_number = number
        self.follow_from_model = True
        return parts

    def _require_other_subgraphs(self, number: int) -> None:
        """Raise unless we can run every use of a variable outside the initializer, `number`."""
        for other, context in every_subgraph(self._context):
            others = [] if other == number else self._read(context)
            if _variable_users(others):
                require(_initializer(others) == number, "its variables have several initializers")
                _stand_ins(others, self._initial_values)  # This raises if it refuses a node.
                planned = read_nodes(context, tensor_reader(context, self._model))
                is_free = _variable_users(planned) == _variable_users(others)
                require(is_free, "another delegate runs some of its variables' nodes")

    def _read(self, context: abi.Context) -> list[Node]:
        return read_nodes(context, tensor_reader(context, self._model), undelegated=True)

    @contextlib.contextmanager
    def _initializing(self, number: int) -> Iterator[abi.Context]:
        with acquired(self._context, number) as context:
            if context is None:
                raise Unsupported(f"its initializer, subgraph {number}, is missing or recursive")
            yield context

    def record(self) -> ResourceVariables | None:
        """Describe the variables for a claim, if they can be ours."""
        if self._initializer_number is None:
            return None
        values = {name: tensor.value.tobytes() for name, tensor in self._initial_values.items()}
        handles, initializer_handles = (
            tuple(node.output.index for node in nodes if node.name == VAR_HANDLE.name)
            for nodes in (self._users, self._initializer_nodes)
        )
        return ResourceVariables(self._initializer_number, values, handles, initializer_handles)


def _variable_users(nodes: list[Node]) -> list[int]:
    return [node.index for node in nodes if node.name in _OPERATORS]


def _initializer(nodes: list[Node]) -> int:
    """Return the number of the subgraph that is called before any variable is touched."""
    calls = [node for node in nodes if node.name in _OPERATORS and node.name != VAR_HANDLE.name]
    numbers = {node.options.subgraphs[0] for node in calls if node.name == CALL_ONCE.name}
    is_first = len(numbers) == 1 and calls[0].name == CALL_ONCE.name
    require(is_first, "a subgraph uses variables without first calling their one initializer")
    return int(*numbers)


def _accesses(nodes: list[Node]) -> Iterator[tuple[Node, Name]]:
    """Yield each read and assignment, with its variable."""
    names: dict[Tensor, Name] = {}
    for node in nodes:
        if node.name in _OPERATORS:
            is_known = node.version <= operators()[node.name].max_version
            require(is_known, f"version {node.version} of {node.name} is not implemented")
            counts = len(node.operands), len(node.outputs)
            require(counts == _ARITIES[node.name] and all(node.operands), f"{node} is malformed")
        is_access = node.name in (READ.name, ASSIGN.name)
        data_inputs = node.inputs[1:] if is_access else node.inputs  # An access takes a handle.
        escapes = any(tensor in names for tensor in data_inputs)
        require(not escapes, f"the handle of a variable goes to {node.name}")
        if node.name == VAR_HANDLE.name:
            addresses = node.options.container_address, node.options.name_address
            container, name = (ctypes.string_at(at) if at else b"" for at in addresses)
            require("type resource" in node.output.defect, f"{node} gives no resource")
            names[node.output] = container, name
        elif is_access:
            require(node.inputs[0] in names, "the handle of a variable comes from elsewhere")
            yield node, names[node.inputs[0]]


def _first_values(nodes: list[Node], fold: Callable[[list[Node]], object]) -> dict[Name, Tensor]:
    others = [node for node in nodes if node.name not in (VAR_HANDLE.name, ASSIGN.name)]
    fold(others)
    values = {name: node.inputs[-1] for node, name in _accesses(nodes)}
    is_folded = all(node.outputs and node.output.is_constant for node in others)
    are_plain = all(t.is_constant and not (t.defect or t.is_compressed) for t in values.values())
    require(is_folded and are_plain, "its initializer does more than assign constants to variables")
    nbytes = sum(value.nbytes + ALIGNMENT for value in values.values())
    require(nbytes + ALIGNMENT + SLACK <= _MAX_BYTES, "its variables take 2 GiB or more")
    return values


def _stand_ins(nodes: list[Node], first: dict[Name, Tensor]) -> dict[int, list[Node]]:
    """Give each access a persistent tensor in place of its handle, and drop the other users."""
    variables = {
        name: replace(t.like(t.shape), state=Persistent(name)) for name, t in first.items()
    }
    parts: dict[int, list[Node]] = {index: [] for index in _variable_users(nodes)}
    for node, name in _accesses(nodes):
        require(name in variables, "a variable has no initial value")
        variable = variables[name]
        value = node.inputs[1] if node.name == ASSIGN.name else node.outputs[0]
        is_plain = not (value.defect or value.is_variable or value.is_compressed)
        is_alike = (value.dtype, value.shape) == (variable.dtype, variable.shape)
        is_sound = is_plain and is_alike and (node.name == ASSIGN.name or not value.is_constant)
        require(is_sound and value.dtype in READ.types, "a variable changes its type or shape")
        outputs = node.outputs or [variable.like(variable.shape)]
        parts[node.index] = [replace(node, operands=[variable, *node.inputs[1:]], outputs=outputs)]
    return parts
