"""Build small .tflite models in memory."""

from dataclasses import dataclass

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

ACTIVATIONS = {"none": 0, "relu": 1, "relu_n1_to_1": 2, "relu6": 3, "tanh": 4}
SAME, VALID = schema.Padding.SAME, schema.Padding.VALID


@dataclass
class Handle:
    index: int
    shape: tuple
    dtype: np.dtype
    scale: object = None
    zero_point: object = 0


class Subgraph:
    def __init__(self, model):
        self.model = model
        self.raw = schema.SubGraphT()
        self.raw.tensors, self.raw.operators, self.raw.inputs, self.raw.outputs = [], [], [], []
        model.subgraphs.append(self.raw)

    def tensor(self, shape, dtype, scale=None, zero_point=0, axis=0, data=None, name=None):
        tensor, dtype = schema.TensorT(), np.dtype(dtype)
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

    def input(self, shape, dtype, scale=None, zero_point=0, **more):
        handle = self.tensor(shape, dtype, scale, zero_point, **more)
        self.raw.inputs.append(handle.index)
        return handle

    def constant(self, values, dtype=None, scale=None, zero_point=0, **more):
        values = np.asarray(values, dtype)
        return self.tensor(values.shape, values.dtype, scale, zero_point, data=values, **more)

    def int4(self, values, scale, axis=0, block=None):
        """A constant. With a `block` length, `scale` has one for each block of each row."""
        nibbles = np.append(values, 0).astype(np.uint8) & 15
        pairs = nibbles[: values.size : 2] | nibbles[1::2] << 4
        handle = self.tensor(values.shape, "int8", None if block else scale, axis=axis, data=pairs)
        raw = self.raw.tensors[handle.index]
        raw.type = schema.TensorType.INT4
        if block:
            details = schema.BlockwiseQuantizationT()
            details.scales = self.constant(scale, "float16").index
            details.zeroPoints, details.blockSize = -1, block
            raw.quantization = schema.QuantizationParametersT()
            raw.quantization.detailsType = schema.QuantizationDetails.BlockwiseQuantization
            raw.quantization.details = details
        return handle

    def like(self, handle, shape=None, **changes):
        """A tensor of the same type. The stored shape may be wrong, as both sides infer it."""
        settings = {"dtype": handle.dtype, "scale": handle.scale, "zero_point": handle.zero_point}
        return self.tensor(handle.shape if shape is None else shape, **settings | changes)

    def add(self, name, inputs, outputs, options=None, version=1, **fields):
        """`options` names the schema's table, such as "Conv2D". Returns `outputs`."""
        code = schema.OperatorCodeT()
        code.builtinCode, code.version = getattr(schema.BuiltinOperator, name), version
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        operator = schema.OperatorT()
        operator.opcodeIndex = len(self.model.operatorCodes)
        operator.inputs = [-1 if handle is None else handle.index for handle in inputs]
        operator.outputs = [h.index for h in (outputs if isinstance(outputs, list) else [outputs])]
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = getattr(schema, f"{options}OptionsT")(**fields)
        self.model.operatorCodes.append(code)
        self.raw.operators.append(operator)
        return outputs

    def add_custom(self, name, inputs, outputs, options):
        """`options` are the bytes of its custom data."""
        self.add("CUSTOM", inputs, outputs)
        self.model.operatorCodes[-1].customCode = name
        self.raw.operators[-1].customOptions = np.frombuffer(options, np.uint8)
        return outputs

    def output(self, *handles):
        self.raw.outputs += [handle.index for handle in handles]


class Model(Subgraph):
    """The first subgraph, and the model around it."""

    def __init__(self):
        model = schema.ModelT()
        model.version, model.subgraphs, model.operatorCodes = 3, [], []
        model.buffers = [schema.BufferT()]
        super().__init__(model)

    def subgraph(self):
        return Subgraph(self.model)

    def signature(self, key, graph, inputs, outputs):
        """The ends are handles by name."""
        ends = [
            [schema.TensorMapT(name, handle.index) for name, handle in side.items()]
            for side in (inputs, outputs)
        ]
        added = schema.SignatureDefT(*ends, key, self.model.subgraphs.index(graph.raw))
        self.model.signatureDefs = [*(self.model.signatureDefs or ()), added]

    def build(self, *outputs):
        self.output(*outputs)
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())


def random_values(rng, shape, dtype):
    """The whole range of 8-bit and 16-bit integers; moderate values of the others."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return np.asarray(rng.standard_normal(shape), dtype)
    low, high = (0, 1) if dtype.kind == "b" else (-1000, 1000)
    if dtype.itemsize <= 2 and dtype.kind != "b":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.asarray(rng.integers(low, high, shape, endpoint=True), dtype)


def random_quantization(rng, dtype, scale=0.05):
    """Keyword arguments for a tensor: a scale near `scale`, and any zero point.

    int16 covers the same reals as a byte would, and has no zero point.
    """
    if np.dtype(dtype) == np.int16:
        return {"scale": float(scale / 256 * 2 ** rng.uniform(-1, 1)), "zero_point": 0}
    if np.dtype(dtype).itemsize > 1:
        return {}
    limits = np.iinfo(dtype)
    zero_point = rng.choice([limits.min, limits.max, *rng.integers(limits.min, limits.max, 6)])
    return {"scale": float(scale * 2 ** rng.uniform(-1, 1)), "zero_point": int(zero_point)}
