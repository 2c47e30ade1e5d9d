"""A builder of float graphs that infers shapes, and a transformer's parts as converted."""

import math

import layers
import numpy as np
from models import Model, random_values

_OPTIONS = {"ADD": "Add", "SUB": "Sub", "MUL": "Mul", "DIV": "Div"}


class Graph(Model):
    def __init__(self, rng):
        super().__init__()
        self.rng = rng

    def floats(self, *shape):
        return self.input(shape, "float32")

    def weights(self, *shape):
        return self.constant(random_values(self.rng, shape, "float32"))

    def _node(self, name, source, indices, shape, options=None, **fields):
        operands = [source, *(self.constant(each, "int32") for each in indices)]
        return self.add(name, operands, self.like(source, shape), options, **fields)

    def apply(self, name, *operands, **fields):
        """Add an elementwise node. Numbers become constants."""
        inputs = [x if hasattr(x, "shape") else self.constant(x, "float32") for x in operands]
        output = self.like(inputs[0], np.broadcast_shapes(*(x.shape for x in inputs)))
        return self.add(name, inputs, output, _OPTIONS.get(name), **fields)

    def reshape(self, source, *shape):
        return self._node("RESHAPE", source, [shape], np.empty(source.shape).reshape(shape).shape)

    def transpose(self, source, *order):
        return self._node("TRANSPOSE", source, [order], [source.shape[axis] for axis in order])

    def broadcast(self, source, *shape):
        return self._node("BROADCAST_TO", source, [shape], shape, version=2)

    def slice(self, source, starts, shape):
        return self._node("SLICE", source, [starts, shape], shape)

    def reduce(self, name, source, axes=(-1,), keep=True):
        shape = np.zeros(source.shape).sum(tuple(axes), keepdims=keep).shape
        return self._node(name, source, [axes], shape, "Reducer", keepDims=keep)

    def softmax(self, source):
        return self._node("SOFTMAX", source, [], source.shape, "Softmax", beta=1.0)

    def matmul(self, left, right, adjoint=False, **quantization):
        columns = right.shape[-2 if adjoint else -1]
        shape = (*np.broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], columns)
        output = self.like(left, shape, **quantization)
        return self.add("BATCH_MATMUL", [left, right], output, "BatchMatMul", adjY=adjoint)

    def dense(self, source, units, **more):
        return layers.fully_connected(self, self.rng, source, units, keep_dims=True, **more)


def _inverse_deviation(graph, variance):
    return graph.apply("RSQRT", graph.apply("ADD", variance, 1e-5))


def torch_layer_norm(graph, x):
    """Add PyTorch's layer normalization of `x`, which is [1, rows, width]."""
    width = x.shape[2]
    mean = graph.reduce("MEAN", x, (0, 2), keep=False)
    squares = graph.apply("SQUARED_DIFFERENCE", x, graph.reshape(mean, 1, -1, 1))
    inverse = _inverse_deviation(graph, graph.reduce("MEAN", squares, (0, 2), keep=False))
    offset = graph.apply("SUB", 0.0, graph.apply("MUL", inverse, mean))
    scaled = graph.apply("MUL", x, graph.reshape(inverse, 1, -1, 1))
    normal = graph.apply("ADD", scaled, graph.reshape(offset, 1, -1, 1))
    return graph.apply(
        "ADD", graph.apply("MUL", normal, graph.weights(width)), graph.weights(width)
    )


def keras_layer_norm(graph, x):
    mean = graph.reduce("MEAN", x)
    variance = graph.reduce("MEAN", graph.apply("SQUARED_DIFFERENCE", x, mean))
    gain = graph.apply("MUL", _inverse_deviation(graph, variance), graph.weights(x.shape[-1]))
    offset = graph.apply("SUB", graph.weights(x.shape[-1]), graph.apply("MUL", mean, gain))
    return graph.apply("ADD", graph.apply("MUL", x, gain), offset)


def rms_norm(graph, x):
    total = graph.reduce("SUM", graph.apply("MUL", x, x), keep=False)
    inverse = _inverse_deviation(graph, graph.apply("DIV", total, float(x.shape[-1])))
    normal = graph.apply("MUL", x, graph.reshape(inverse, 1, -1, 1))
    return graph.apply("MUL", normal, graph.weights(x.shape[-1]))


def tanh_gelu(graph, x):
    inner = graph.apply("ADD", x, graph.apply("MUL", graph.apply("POW", x, 3.0), 0.044715))
    gate = graph.apply("ADD", graph.apply("TANH", graph.apply("MUL", inner, 0.79788456)), 1.0)
    return graph.apply("MUL", graph.apply("MUL", x, 0.5), gate)


def silu(graph, x):
    return graph.apply("MUL", x, graph.apply("LOGISTIC", x))


def torch_attention(graph, x, heads, size, mask=None):
    """Add PyTorch's attention on `x`, which is [batch, length, width]. The length may vary."""
    batch = x.shape[0]

    def split(*order):
        heads_apart = graph.reshape(graph.dense(x, heads * size), batch, -1, heads, size)
        return graph.transpose(heads_apart, *order)

    queries = graph.reshape(split(0, 2, 1, 3), batch * heads, -1, size)
    keys = graph.reshape(split(0, 2, 3, 1), batch * heads, size, -1)
    scores = graph.apply("MUL", graph.matmul(queries, keys), 1 / math.sqrt(size))
    shares = graph.softmax(graph.apply("ADD", scores, mask) if mask else scores)
    mixed = graph.matmul(shares, graph.reshape(split(0, 2, 1, 3), batch * heads, -1, size))
    joined = graph.transpose(graph.reshape(mixed, batch, heads, -1, size), 0, 2, 1, 3)
    return graph.dense(graph.reshape(joined, batch, -1, heads * size), x.shape[-1])


def encoder_layer(graph, x, heads=3, size=8):
    x = torch_layer_norm(graph, graph.apply("ADD", x, torch_attention(graph, x, heads, size)))
    gated = graph.apply("MUL", silu(graph, graph.dense(x, 37)), graph.dense(x, 37))
    return rms_norm(graph, graph.apply("ADD", x, graph.dense(gated, x.shape[-1])))
