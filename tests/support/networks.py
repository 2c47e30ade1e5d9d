"""Whole networks with seeded weights, scaled so that activations stay alive in every layer."""

import math

import numpy as np
from models import ACTIVATIONS, SAME, Model

# Expansion, channels, repeats, first stride.
_BOTTLENECKS = [
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
]


class Network(Model):
    """Layers as a converter would quantize them. Activations have a spread of about 1."""

    def __init__(self, dtype, shape):
        super().__init__()
        self.dtype, self.rng = np.dtype(dtype), np.random.default_rng(0)
        self.image = self.input(shape, dtype, **self.spanning(-1, 1), name="image")

    def spanning(self, low, high):
        if self.dtype.kind == "f":
            return {}
        scale = (high - low) / 256
        return {"scale": scale, "zero_point": np.iinfo(self.dtype).min + round(-low / scale)}

    def parameters(self, source, shape, axis, gain):
        others = tuple(a for a in range(len(shape)) if a != axis)
        values = self.rng.standard_normal(shape, np.float32)
        values *= gain / np.sqrt(np.square(values).sum(others, keepdims=True))
        bias = self.rng.uniform(0, 0.2, shape[axis])
        if self.dtype.kind == "f":
            return self.constant(values), self.constant(bias, "float32")
        per_channel = self.dtype == np.int8 and len(shape) == 4
        scale = np.abs(values).max(others if per_channel else None, keepdims=True) / 127
        zero_point = 0 if self.dtype == np.int8 else 131
        levels = np.minimum(np.rint(values / scale) + zero_point, 255)
        product = scale.ravel() * np.float32(source.scale)
        return (
            self.constant(levels, self.dtype, scale.ravel(), zero_point, axis=axis),
            self.constant(np.rint(bias / product), "int32", product),
        )

    def conv(self, source, channels=None, taps=1, stride=1, relu=True, gain=1.0):
        """Depthwise if `channels` is None."""
        batch, height, width, depth = source.shape
        shape = (batch, math.ceil(height / stride), math.ceil(width / stride), channels or depth)
        output = self.tensor(shape, self.dtype, **self.spanning(0 if relu else -6, 6))
        fields = {"padding": SAME, "strideW": stride, "strideH": stride}
        fields["fusedActivationFunction"] = ACTIVATIONS["relu6" if relu else "none"]
        gain *= math.sqrt(2) if relu else 1
        if channels:
            operands = self.parameters(source, (channels, taps, taps, depth), 0, gain)
            return self.add("CONV_2D", [source, *operands], output, "Conv2D", **fields)
        operands = self.parameters(source, (1, taps, taps, depth), 3, gain)
        fields["depthMultiplier"] = 1
        return self.add(
            "DEPTHWISE_CONV_2D", [source, *operands], output, "DepthwiseConv2D", **fields
        )

    def dense(self, source, units):
        operands = self.parameters(source, (units, source.shape[1]), 0, 2.5)
        output = self.tensor((source.shape[0], units), self.dtype, **self.spanning(-16, 16))
        return self.add("FULLY_CONNECTED", [source, *operands], output, "FullyConnected")

    def bottleneck(self, source, expansion, channels, stride):
        depth = source.shape[3]
        wide = self.conv(source, depth * expansion) if expansion > 1 else source
        wide = self.conv(wide, taps=3, stride=stride)
        if stride > 1 or depth != channels:
            return self.conv(wide, channels, relu=False, gain=1.0)
        narrow = self.conv(wide, channels, relu=False, gain=0.5)
        return self.add("ADD", [source, narrow], self.like(source), "Add")


def mobilenet_v2(dtype="int8", size=224, width=1.0):
    """The outputs are the class probabilities and the logits."""

    def scaled(channels):
        return max(8, round(channels * width / 8) * 8)

    model = Network(dtype, (1, size, size, 3))
    x = model.conv(model.image, scaled(32), taps=3, stride=2, gain=2.5)
    for expansion, channels, repeats, stride in _BOTTLENECKS:
        for repeat in range(repeats):
            x = model.bottleneck(x, expansion, scaled(channels), 1 if repeat else stride)
    x = model.conv(x, scaled(1280))
    axes = model.constant([1, 2], "int32")
    x = model.add("MEAN", [x, axes], model.like(x, (1, x.shape[3])), "Reducer")
    logits = model.dense(x, 1001)
    probabilities = model.like(logits, **model.spanning(0, 1))
    model.add("SOFTMAX", [logits], probabilities, "Softmax", beta=1.0)
    return model.build(probabilities, logits)
