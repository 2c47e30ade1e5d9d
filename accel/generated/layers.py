"""Layers as a converter would quantize them. Weights are scaled to keep activations near 1."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .builder import ACTIVATIONS, SAME, Handle, Model

HYBRID = "hybrid"  # The activations are floats, and the weights are int8.


class Network(Model):
    """A model with one input. `arithmetic` is the name of its activations' type, or HYBRID."""

    def __init__(self, arithmetic: str, shape: Sequence[int]) -> None:
        super().__init__()
        self.is_hybrid = arithmetic == HYBRID
        self.rng = np.random.default_rng(0)
        self.dtype = np.dtype("float32" if self.is_hybrid else arithmetic)
        self.image = self.input(shape, self.dtype, **self.spanning(-1, 1), name="image")

    def spanning(self, low: float, high: float) -> dict[str, Any]:
        """Return the scale and zero point, if any, of activations from `low` to `high`."""
        if self.dtype.kind == "f":
            return {}
        if self.dtype == np.int16:
            return {"scale": max(-low, high) / 2**15, "zero_point": 0}
        scale = (high - low) / 256
        return {"scale": scale, "zero_point": np.iinfo(self.dtype.name).min + round(-low / scale)}

    def parameters(
        self, source: Handle, shape: tuple[int, ...], axis: int, gain: float
    ) -> tuple[Handle, Handle]:
        """Return random weights and a bias. Each output channel on `axis` has the norm `gain`."""
        others = tuple(a for a in range(len(shape)) if a != axis)
        values = self.rng.standard_normal(shape, np.float32)
        values *= gain / np.sqrt(np.square(values).sum(others, keepdims=True))
        bias = self.rng.uniform(0, 0.2, shape[axis])
        if self.dtype.kind == "f" and not self.is_hybrid:
            return self.constant(values), self.constant(bias, "float32")
        is_signed = self.dtype != np.uint8
        per_channel = is_signed and len(shape) == 4
        scale = np.abs(values).max(others if per_channel else None, keepdims=True) / 127
        if not is_signed:
            # Before 2.4, LiteRT multiplies uint8 scales in float32. Short ones keep that exact.
            scale = scale.astype(np.float16).astype(np.float32)
        # 131 is an arbitrary zero point near the middle, which makes uint8 weights asymmetric.
        stored, zero_point = ("int8", 0) if is_signed else ("uint8", 131)
        quantized = np.minimum(np.rint(values / scale) + zero_point, 255)
        # XNNPACK refuses a per-tensor scale whose axis is not 0.
        scale_axis = axis if per_channel else 0
        weights = self.constant(quantized, stored, scale.ravel(), zero_point, axis=scale_axis)
        if self.is_hybrid:
            return weights, self.constant(bias, "float32")
        bias_scale = scale.ravel() * np.float32(source.scale)
        bias_type = "int64" if self.dtype == np.int16 else "int32"
        return weights, self.constant(np.rint(bias / bias_scale), bias_type, bias_scale)

    def conv(
        self,
        source: Handle,
        channels: int | None = None,
        taps: int = 1,
        stride: int = 1,
        relu: bool = True,
        gain: float = 1.0,
    ) -> Handle:
        """Add a convolution, which is depthwise if `channels` is None.

        The filter is `taps` by `taps`, and `relu` fuses a RELU6.
        """
        batch, height, width, depth = source.shape
        shape = (batch, math.ceil(height / stride), math.ceil(width / stride), channels or depth)
        output = self.tensor(shape, self.dtype, **self.spanning(0 if relu else -6, 6))
        fields = {"padding": SAME, "strideW": stride, "strideH": stride}
        fields["fusedActivationFunction"] = ACTIVATIONS["relu6" if relu else "none"]
        if relu:  # As in He's initialization, this makes up for the half that a ReLU drops.
            gain *= math.sqrt(2)
        if channels:
            operands = self.parameters(source, (channels, taps, taps, depth), axis=0, gain=gain)
            return self.add("CONV_2D", [source, *operands], output, "Conv2D", **fields)
        operands = self.parameters(source, (1, taps, taps, depth), axis=3, gain=gain)
        fields["depthMultiplier"] = 1
        return self.add(
            "DEPTHWISE_CONV_2D", [source, *operands], output, "DepthwiseConv2D", **fields
        )

    def dense(self, source: Handle, units: int, gain: float = 2.5) -> Handle:
        operands = self.parameters(source, (units, source.shape[1]), axis=0, gain=gain)
        output = self.tensor((source.shape[0], units), self.dtype, **self.spanning(-16, 16))
        return self.add("FULLY_CONNECTED", [source, *operands], output, "FullyConnected")

    def residual(self, source: Handle, change: Handle) -> Handle:
        return self.add("ADD", [source, change], self.like(source), "Add")

    def silu(self, source: Handle) -> Handle:
        gate = self.add("LOGISTIC", [source], self.like(source, **self.spanning(0, 1)))
        return self.add("MUL", [source, gate], self.like(source), "Mul")

    def softmax(self, source: Handle) -> Handle:
        probabilities = self.like(source, **self.spanning(0, 1))
        return self.add("SOFTMAX", [source], probabilities, "Softmax", beta=1.0)

    def matmul(self, left: Handle, right: Handle, adjoint: bool = False) -> Handle:
        output = self.like(left, (left.shape[0], right.shape[0 if adjoint else 1]))
        return self.add("BATCH_MATMUL", [left, right], output, "BatchMatMul", adjY=adjoint)

    def bottleneck(self, source: Handle, expansion: int, channels: int, stride: int) -> Handle:
        """Add MobileNetV2's inverted bottleneck: expand, depthwise, project, and any residual."""
        depth = source.shape[3]
        wide = self.conv(source, depth * expansion) if expansion > 1 else source
        wide = self.conv(wide, taps=3, stride=stride)
        if stride > 1 or depth != channels:
            return self.conv(wide, channels, relu=False, gain=1.0)
        return self.residual(source, self.conv(wide, channels, relu=False, gain=0.5))

    def lstm(self, source: Handle, units: int) -> Handle:
        """Add an LSTM over a sequence of floats. Each of its four gates has weights and a bias."""
        batch, _, depth = source.shape
        weights, biases = zip(
            *(self.parameters(source, (units, depth), axis=0, gain=1) for _ in range(4))
        )
        recurrent = [self.parameters(source, (units, units), axis=0, gain=1)[0] for _ in range(4)]
        state = [self.like(source, (batch, units)) for _ in range(2)]
        for handle in state:
            self.raw.tensors[handle.index].isVariable = True
        peepholes, projection = [None] * 3, [None] * 2
        return self.add(
            "UNIDIRECTIONAL_SEQUENCE_LSTM",
            [source, *weights, *recurrent, *peepholes, *biases, *projection, *state],
            self.like(source, (*source.shape[:2], units)),
            "UnidirectionalSequenceLSTM",
            fusedActivationFunction=ACTIVATIONS["tanh"],
        )
