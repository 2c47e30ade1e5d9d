"""An interpreter, seen through one of its signatures."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ...ops.core.buffers import Array
from .runtime import Interpreter

Shape = tuple[int, ...]
# A Detail is the runtime's own dict, as from `get_input_details`. Its "name" becomes the
# signature's name for the tensor, if there is one, and "tensor_name" keeps the original.
Detail = dict[str, Any]


class Session:
    """An interpreter and the subgraph to run: a signature's, or else the first.

    With no signature named, the inputs keep the subgraph's own order. This class calls the native
    interpreter, since a signature runner cannot allocate or invoke as separate steps.

    A named signature must exist, which `Model.read` checks. An unknown one would have no inputs.
    """

    def __init__(self, interpreter: Interpreter, signature: str | None = None) -> None:
        self.interpreter = interpreter
        native = interpreter._interpreter
        definitions = interpreter._get_full_signature_list()
        self.signatures = {key: native.GetSubgraphIndexFromSignature(key) for key in definitions}
        keys_of_first_subgraph = (key for key, number in self.signatures.items() if number == 0)
        # `signature` stays None if the first subgraph has none, and then no tensor gets a name.
        self.signature = next(keys_of_first_subgraph, None) if signature is None else signature
        self.subgraph: int = self.signatures.get(self.signature, 0)
        named = definitions.get(self.signature, {"inputs": {}, "outputs": {}})
        input_order = native.InputIndices() if signature is None else None
        output_order = native.OutputIndices() if signature is None else None
        self._inputs = _indices_and_names(named["inputs"], input_order)
        self._outputs = _indices_and_names(named["outputs"], output_order)
        self._shapes: list[Shape] | None = None

    @property
    def inputs(self) -> list[Detail]:
        return [self._detail(*pair) for pair in self._inputs]

    @property
    def outputs(self) -> list[Detail]:
        return [self._detail(*pair) for pair in self._outputs]

    def allocate(self, shapes: Sequence[Shape]) -> None:
        native = self.interpreter._interpreter
        for detail, shape in zip(self.inputs, shapes, strict=True):
            if tuple(detail["shape"]) != shape:
                sizes = np.array(shape, np.int32)
                is_strict = False  # A strict resize may change only the axes marked as variable.
                native.ResizeInputTensor(detail["index"], sizes, is_strict, self.subgraph)
        # -1 allocates subgraph 0 as `allocate_tensors` does, which first applies XNNPACK.
        native.AllocateTensors(self.subgraph or -1)
        self._shapes = list(shapes)

    def feed(self, inputs: Sequence[Array]) -> None:
        if (shapes := [value.shape for value in inputs]) != self._shapes:
            self.allocate(shapes)
        for (index, _), value in zip(self._inputs, inputs):
            self.interpreter._interpreter.SetTensor(index, value, self.subgraph)

    def invoke(self) -> None:
        self.interpreter._interpreter.Invoke(self.subgraph)

    def infer(self, inputs: Sequence[Array]) -> list[Array]:
        self.feed(inputs)
        self.invoke()
        return [self.interpreter.get_tensor(index, self.subgraph) for index, _ in self._outputs]

    def _detail(self, index: int, name: str | None) -> Detail:
        detail: Detail = self.interpreter._get_tensor_details(index, self.subgraph)
        return detail | {"name": name or detail["name"], "tensor_name": detail["name"]}


def _indices_and_names(
    named: Mapping[str, int], order: Iterable[int] | None
) -> list[tuple[int, str | None]]:
    """Pair tensors with their names in a signature, in `order` or else sorted by name."""
    if order is None:
        return [(index, name) for name, index in sorted(named.items())]
    names = {index: name for name, index in named.items()}
    return [(int(index), names.get(index)) for index in order]
