"""Replace each STABLEHLO_COMPOSITE by the nodes of its decomposition subgraph."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from dataclasses import replace

from ..ops.builtins.composite import COMPOSITE
from ..ops.core.errors import Unsupported, require
from ..ops.core.model import Node, Tensor
from . import abi
from .ends import read_ends
from .reader import LoadedModel, acquired, read_nodes, tensor_reader

# Composites that each call the next twice would let a tiny model take any time and memory.
_MOST_NODES, _MOST_NESTED = 1 << 16, 16


class Decompositions:
    """Those of one subgraph's composites, by node index."""

    def __init__(self, context: abi.Context, model: LoadedModel, nodes: list[Node]) -> None:
        self._context, self._model, self._nodes_read = context, model, 0
        # Nodes that bear the composite's index, or else the reason why there are none.
        self.bodies: dict[int, list[Node] | str] = {}
        self.contexts: dict[int, set[int]] = {}  # the addresses of the subgraphs that were read
        for node in nodes:
            if node.name == COMPOSITE.name:
                self.contexts[node.index] = set()
                try:
                    self.bodies[node.index] = list(self._inline(node, ()))
                except Unsupported as reason:
                    self.bodies[node.index] = str(reason)

    def _inline(self, call: Node, callers: tuple[int, ...]) -> Iterator[Node]:
        (number,) = call.options.subgraphs
        require(call.version <= COMPOSITE.max_version, f"version {call.version} is not implemented")
        require(number not in callers, "its decomposition calls itself")
        require(len(callers) < _MOST_NESTED, "its decomposition is nested too deeply")
        require(call.inputs and all(call.operands), "its inputs are not the expected ones")
        require(call.outputs, "its outputs are not the expected ones")
        for node in _connect(call, *self._read(call, number)):
            if node.name == COMPOSITE.name and vars(node.options):  # or else it is a copy
                yield from self._inline(node, (*callers, number))
            else:
                yield node

    def _read(self, call: Node, number: int) -> tuple[list[Node], list[Tensor], list[Tensor]]:
        """Its tensors are fresh for each call, and are our own: the partition cannot bind them."""
        require(self._nodes_read < _MOST_NODES, "the decompositions have too many nodes")
        with acquired(self._context, number) as context:
            if context is None:
                raise Unsupported(f"its decomposition, subgraph {number}, is missing or its caller")
            self.contexts[call.index].add(ctypes.addressof(context))
            tensor_at = tensor_reader(context, self._model)
            nodes = read_nodes(context, tensor_at, undelegated=True)
            ends = read_ends(context, len(call.inputs), len(call.outputs))
            inputs, outputs = ([tensor_at(index) for index in indices] for indices in ends)
        self._nodes_read += len(nodes) + len(outputs)
        return nodes, inputs, outputs


def _connect(
    call: Node, nodes: list[Node], inputs: list[Tensor], outputs: list[Tensor]
) -> list[Node]:
    """The decomposition's nodes, on the caller's tensors where they meet those."""
    given = [(inner, outer) for inner, outer in zip(inputs, call.inputs) if inner.index >= 0]
    taken = list(zip(outputs, call.outputs))
    for inner, outer in (*given, *taken):
        for tensor in (inner, outer):
            require(not tensor.defect, f"tensor {tensor.name!r} {tensor.defect}")
        alike = inner.dtype == outer.dtype and inner.quantization.key == outer.quantization.key
        require(alike, f"its decomposition has another type or scale for {outer.name!r}")
    names = dict(given)
    distinct = len(names) == len(given) and all(inner.data is None for inner in names)
    require(distinct, "an input of its decomposition is repeated or constant")
    results = dict(reversed(taken))

    def read(tensor: Tensor) -> Tensor:
        if tensor not in names:
            is_ready = tensor.data is not None or tensor.defect
            require(is_ready, f"its decomposition reads {tensor.name!r} before writing it")
            names[tensor] = replace(tensor, index=-1)
        return names[tensor]

    def write(tensor: Tensor) -> Tensor:
        is_new = tensor not in names and tensor.data is None
        require(is_new, f"its decomposition overwrites {tensor.name!r}")
        names[tensor] = results.get(tensor) or replace(tensor, index=-1)
        return names[tensor]

    body = []
    for node in nodes:
        operands = [tensor and read(tensor) for tensor in node.operands]
        written = [write(tensor) for tensor in node.outputs]
        body.append(replace(node, index=call.index, operands=operands, outputs=written))
    for inner, outer in taken:
        if read(inner) is not outer:
            body.append(Node(call.index, COMPOSITE.name, 1, [read(inner)], [outer]))
    return body
