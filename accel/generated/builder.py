"""Build .tflite models in memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ..ops.core.buffers import Array

ACTIVATIONS = {"none": 0, "relu": 1, "relu_n1_to_1": 2, "relu6": 3, "tanh": 4}
SAME, VALID = schema.Padding.SAME, schema.Padding.VALID


@dataclass
class Handle:
    """A tensor of a subgraph that is being built."""

    index: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    scale: Any = None
    zero_point: Any = 0


Outputs = TypeVar("Outputs", Handle, list[Handle])


def _table(kind: str, **fields: Any) -> Any:
    """Return a table of the schema. Up to LiteRT 2.0, their classes take no arguments."""
    table = getattr(schema, f"{kind}T")()
    if unknown := fields.keys() - vars(table).keys():
        raise TypeError(f"{kind} has no field {min(unknown)!r}")
    vars(table).update(fields)
    return table


class Subgraph:
    """A subgraph that is being built. `model` and `raw` are the schema's ModelT and SubGraphT."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.raw = schema.SubGraphT()
        self.raw.tensors, self.raw.operators, self.raw.inputs, self.raw.outputs = [], [], [], []
        model.subgraphs.append(self.raw)

    def tensor(
        self,
        shape: Sequence[int],
        dtype: Any,
        scale: Any = None,
        zero_point: Any = 0,
        axis: int = 0,
        data: Array | None = None,
        name: str | None = None,
    ) -> Handle:
        dtype = np.dtype(dtype)
        tensor = schema.TensorT()
        tensor.shape = [int(size) for size in shape]
        tensor.type = getattr(schema.TensorType, dtype.name.upper())
        tensor.name = name or f"tensor{len(self.raw.tensors)}"
        if scale is not None:
            tensor.quantization = schema.QuantizationParametersT()
            tensor.quantization.scale = np.ravel(scale).tolist()
            tensor.quantization.zeroPoint = np.broadcast_to(zero_point, np.size(scale)).tolist()
            tensor.quantization.quantizedDimension = axis
        if data is not None:
            tensor.buffer = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT())
            self.model.buffers[-1].data = np.frombuffer(data.tobytes(), np.uint8)
        self.raw.tensors.append(tensor)
        return Handle(len(self.raw.tensors) - 1, tuple(tensor.shape), dtype, scale, zero_point)

    def input(self, *arguments: Any, **named: Any) -> Handle:
        """Add an input tensor. The arguments are those of `tensor`."""
        handle = self.tensor(*arguments, **named)
        self.raw.inputs.append(handle.index)
        return handle

    def constant(
        self, values: Any, dtype: Any = None, scale: Any = None, zero_point: Any = 0, **more: Any
    ) -> Handle:
        values = np.asarray(values, dtype)
        return self.tensor(values.shape, values.dtype, scale, zero_point, data=values, **more)

    def int4(self, values: Array, scale: Any, axis: int = 0, block: int | None = None) -> Handle:
        """Add an int4 constant. With a `block` length, `scale` has one for each block of a row."""
        # The first of each pair takes the low nibble. The extra 0 completes an odd count.
        nibbles = np.append(values, 0).astype(np.uint8) & 15
        pairs = nibbles[: values.size : 2] | nibbles[1::2] << 4
        handle = self.tensor(values.shape, "int8", None if block else scale, axis=axis, data=pairs)
        raw = self.raw.tensors[handle.index]
        raw.type = schema.TensorType.INT4
        if block:
            details = schema.BlockwiseQuantizationT()
            details.scales = self.constant(scale, "float16").index
            details.zeroPoints = -1  # There is no tensor of zero points.
            details.blockSize = block
            raw.quantization = schema.QuantizationParametersT()
            raw.quantization.detailsType = schema.QuantizationDetails.BlockwiseQuantization
            raw.quantization.details = details
        return handle

    def like(self, handle: Handle, shape: Sequence[int] | None = None, **changes: Any) -> Handle:
        """Add a tensor of `handle`'s type and quantization, and by default of its shape.

        The stored shape may be wrong, since the runtime and the delegate both infer the real one.
        """
        settings = {"dtype": handle.dtype, "scale": handle.scale, "zero_point": handle.zero_point}
        return self.tensor(handle.shape if shape is None else shape, **settings | changes)

    def add(
        self,
        name: str,
        inputs: Sequence[Handle | None],
        outputs: Outputs,
        options: str | None = None,
        version: int = 1,
        **fields: Any,
    ) -> Outputs:
        """Add a node and return `outputs`. `options` names the schema's table, such as "Conv2D"."""
        code = schema.OperatorCodeT()
        code.builtinCode = getattr(schema.BuiltinOperator, name)
        code.version = version
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)  # This older field is an int8.
        operator = schema.OperatorT()
        operator.opcodeIndex = len(self.model.operatorCodes)
        operator.inputs = [-1 if handle is None else handle.index for handle in inputs]
        operator.outputs = [h.index for h in (outputs if isinstance(outputs, list) else [outputs])]
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = _table(f"{options}Options", **fields)
        self.model.operatorCodes.append(code)
        self.raw.operators.append(operator)
        return outputs

    def add_custom(
        self, name: str, inputs: Sequence[Handle], outputs: Outputs, options: bytes
    ) -> Outputs:
        self.add("CUSTOM", inputs, outputs)
        self.model.operatorCodes[-1].customCode = name
        self.raw.operators[-1].customOptions = np.frombuffer(options, np.uint8)
        return outputs

    def output(self, *handles: Handle) -> None:
        self.raw.outputs += [handle.index for handle in handles]


class Model(Subgraph):
    """A model, which also acts as its own first subgraph."""

    def __init__(self) -> None:
        model = schema.ModelT()
        model.version = 3  # This is the schema's version.
        model.subgraphs, model.operatorCodes = [], []
        model.buffers = [schema.BufferT()]  # Tensors with no data share the empty buffer 0.
        super().__init__(model)

    def subgraph(self) -> Subgraph:
        return Subgraph(self.model)

    def signature(
        self, key: str, graph: Subgraph, inputs: Mapping[str, Handle], outputs: Mapping[str, Handle]
    ) -> None:
        input_maps, output_maps = [
            [
                _table("TensorMap", name=name, tensorIndex=handle.index)
                for name, handle in side.items()
            ]
            for side in (inputs, outputs)
        ]
        number = self.model.subgraphs.index(graph.raw)
        added = _table(
            "SignatureDef",
            inputs=input_maps,
            outputs=output_maps,
            signatureKey=key,
            subgraphIndex=number,
        )
        self.model.signatureDefs = [*(self.model.signatureDefs or ()), added]

    def build(self, *outputs: Handle) -> bytes:
        self.output(*outputs)
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())
