"""A model's flatbuffer, and the variants of it in which `verify` runs nodes on their own."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ...ops.core.buffers import Array
from ..common.session import Session

_Code, _Type = schema.BuiltinOperator, schema.TensorType
# These operators can be hybrid. Each maps to the position of its float input, and the weights are
# always the second input.
_HYBRID_INPUTS = {
    _Code.CONV_2D: 0,
    _Code.DEPTHWISE_CONV_2D: 0,
    _Code.TRANSPOSE_CONV: 2,
    _Code.FULLY_CONNECTED: 0,
    _Code.BATCH_MATMUL: 0,
}
# Each operator's filter has its output channels on this axis.
_CHANNEL_AXES = {_Code.CONV_2D: 0, _Code.DEPTHWISE_CONV_2D: 3, _Code.TRANSPOSE_CONV: 0}
_INTEGER_WEIGHT_TYPES = (_Type.INT8, _Type.UINT8, _Type.INT4)
_INDEX_TYPES = (_Type.INT32, _Type.INT64, _Type.BOOL)
_CALLEE_FIELDS = {
    _Code.WHILE: ("condSubgraphIndex", "bodySubgraphIndex"),
    _Code.IF: ("thenSubgraphIndex", "elseSubgraphIndex"),
    _Code.STABLEHLO_COMPOSITE: ("decompositionSubgraphIndex",),
}


class ModelFile:
    """A parsed model, which must have passed the runtime's checks. `number` names a subgraph."""

    def __init__(self, content: bytes) -> None:
        self._content = content
        self._model = schema.ModelT.InitFromPackedBuf(content)

    @property
    def has_blockwise_weights(self) -> bool:
        return any(
            tensor.quantization
            and tensor.quantization.detailsType == schema.QuantizationDetails.BlockwiseQuantization
            for subgraph in self._model.subgraphs
            for tensor in subgraph.tensors or ()
        )

    def is_hybrid(self, number: int = 0) -> bool:
        """Whether a node of the subgraph, or of one that it calls, rounds floats to 8 bits."""
        pending, seen = [number], set()
        while pending:
            number = pending.pop()
            seen.add(number)
            subgraph = self._model.subgraphs[number]
            for node in subgraph.operators or ():
                if self._is_hybrid_node(subgraph, node):
                    return True
                pending += set(self._callees(node)) - seen
        return False

    def with_scale_for_each_channel(self) -> bytes:
        """Return an equivalent model in which hybrid filters have a scale for each channel.

        Some of the reference's hybrid kernels read that many even from a filter that has just one.
        """
        filters = [
            (subgraph.tensors[node.inputs[1]], axis)
            for subgraph in self._model.subgraphs
            for node in subgraph.operators or ()
            if (axis := self._axis_lacking_scales(subgraph, node)) is not None
        ]
        for weights, axis in filters:
            scaling = weights.quantization
            channels = weights.shape[axis]
            scaling.scale = np.resize(scaling.scale, channels)
            scaling.zeroPoint = np.zeros(channels, np.int64)
            scaling.quantizedDimension = axis
        return self.starting_at(0) if filters else self._content

    def _axis_lacking_scales(self, subgraph: Any, node: Any) -> int | None:
        """Return the channel axis of a hybrid filter that has one scale and needs more, or None."""
        code = self._code(node)
        if code not in _CHANNEL_AXES or not self._is_hybrid_node(subgraph, node):
            return None
        source, weights = (subgraph.tensors[node.inputs[at]] for at in (_HYBRID_INPUTS[code], 1))
        scales = weights.quantization and weights.quantization.scale
        # An ungrouped CONV_2D has a kernel of its own for a single scale, and so stays as it is.
        is_ungrouped = code == _Code.CONV_2D and source.shape[-1] == weights.shape[-1]
        return _CHANNEL_AXES[code] if np.shape(scales) == (1,) and not is_ungrouped else None

    def _is_hybrid_node(self, subgraph: Any, node: Any) -> bool:
        if (position := _HYBRID_INPUTS.get(self._code(node))) is None:
            return False
        source, weights = (subgraph.tensors[node.inputs[at]] for at in (position, 1))
        return bool(source.type == _Type.FLOAT32 and weights.type in _INTEGER_WEIGHT_TYPES)

    def hybrid_calls(self, number: int) -> dict[int, list[int]]:
        """Map each node that calls a hybrid subgraph to all the subgraphs that it calls."""
        calls = enumerate(map(self._callees, self._model.subgraphs[number].operators or ()))
        return {node: callees for node, callees in calls if any(map(self.is_hybrid, callees))}

    def activations(self, number: int) -> list[int]:
        """Return the tensors that pass data between nodes.

        Computed weights and shapes do not count, since a node may be delegated only if those are
        known in advance.
        """
        subgraph = self._model.subgraphs[number]
        calls = self.hybrid_calls(number)
        from_inputs = set(_listed(subgraph.inputs))  # These tensors depend on the inputs.
        activations = []
        for index, node in enumerate(subgraph.operators or ()):
            outputs = _listed(node.outputs)
            if index in calls:
                activations += outputs
            elif from_inputs.intersection(_listed(node.inputs)):
                activations += [
                    at for at in outputs if subgraph.tensors[at].type not in _INDEX_TYPES
                ]
            else:
                continue
            from_inputs.update(outputs)
        return activations

    def starting_at(self, number: int) -> bytes:
        """Return the model with the given subgraph as its first."""
        return self._packed(self._model.subgraphs[number])

    def with_first(self, session: Session) -> bytes:
        """Return the model with the session's subgraph first, its inputs and outputs in order."""
        subgraph = copy.copy(self._model.subgraphs[session.subgraph])
        subgraph.inputs = [detail["index"] for detail in session.inputs]
        subgraph.outputs = [detail["index"] for detail in session.outputs]
        return self._packed(subgraph)

    def cut_apart(self, number: int, values: Mapping[int, Array], outputs: list[int]) -> bytes:
        """Return a model of the subgraph in which nodes read each of `values` from a new input.

        So no node depends on another's result. Nodes and tensors keep their numbers.
        """
        subgraph = copy.deepcopy(self._model.subgraphs[number])
        new_inputs = {}
        for index, value in values.items():
            new_inputs[index] = len(subgraph.tensors)
            subgraph.tensors.append(copy.copy(subgraph.tensors[index]))
            subgraph.tensors[-1].shape, subgraph.tensors[-1].shapeSignature = value.shape, None
        for node in subgraph.operators or ():
            node.inputs = [new_inputs.get(index, index) for index in _listed(node.inputs)]
        subgraph.inputs = [*_listed(subgraph.inputs), *new_inputs.values()]
        subgraph.outputs = outputs
        return self._packed(subgraph)

    def _code(self, node: Any) -> int:
        code = self._model.operatorCodes[node.opcodeIndex]
        # Old files have only the deprecated field, which is a byte and so stops at 127.
        return int(max(code.builtinCode, code.deprecatedBuiltinCode))

    def _callees(self, node: Any) -> list[int]:
        options = node.builtinOptions or node.builtinOptions2
        return [getattr(options, name) for name in _CALLEE_FIELDS.get(self._code(node), ())]

    def _packed(self, first: Any) -> bytes:
        """Serialize the model with `first` in the place of subgraph 0, and with no signatures."""
        model = copy.copy(self._model)
        model.subgraphs = [first, *model.subgraphs[1:]]
        model.signatureDefs = None
        # Metadata may give an order for the nodes of the former first subgraph.
        model.metadata = None
        for buffer in model.buffers or ():
            if buffer.offset > 1:  # The data lies after the flatbuffer.
                buffer.data = np.frombuffer(self._content, np.uint8, buffer.size, buffer.offset)
                buffer.offset = buffer.size = 0
        builder = flatbuffers.Builder(len(self._content))
        builder.Finish(model.Pack(builder), b"TFL3")
        return bytes(builder.Output())


def _listed(indices: Any) -> list[int]:
    return [] if indices is None else [int(index) for index in indices]
