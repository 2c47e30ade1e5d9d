"""Weighted layers with seeded weights, whose quantized outputs use their whole range."""

import math

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from models import SAME, random_quantization, random_values


def compressed_constant(model, rng, shape, kind, axis=0, per_channel=True, scale=0.01):
    """Add compressed symmetric weights. `kind` is "int8", "int4", or the length of int4 blocks."""
    if isinstance(kind, int):
        scales = scale * 2 ** rng.uniform(-3, 3, (shape[0], shape[1] // kind))
        scales *= rng.choice([-1, 1], scales.shape)
        return model.int4(rng.integers(-8, 8, shape), scales, block=kind)
    scales = np.float32(scale * 2 ** rng.uniform(-2, 2, shape[axis] if per_channel else 1))
    if kind == "int4":
        return model.int4(rng.integers(-8, 8, shape), 16 * scales, axis)
    return model.constant(rng.integers(-127, 128, shape), "int8", scales, axis=axis)


def weighted(
    model,
    rng,
    source,
    shape,
    axis=0,
    bias=True,
    feed=None,
    per_channel=True,
    gain=1,
    compressed=None,
    dequantized=False,
    bias_type="int64",
):
    """Add and return a filter, a bias and an output tensor.

    With a `feed` list, the filter and the bias are inputs, and their values are appended to it.
    `compressed` is a kind of `compressed_constant`, which a DEQUANTIZE may turn into floats.
    `bias_type` is that of an int16 layer.
    """

    def operand(values, **quantization):
        if feed is None:
            return model.constant(values, **quantization)
        feed.append(values)
        return model.input(values.shape, values.dtype, **quantization)

    channels = shape[axis]
    spread = math.sqrt(math.prod(shape) / channels)
    is_int16 = source.dtype == np.int16
    values = random_values(rng, shape, "int8" if is_int16 else source.dtype)
    if source.dtype.kind == "f":
        if compressed:
            weights = compressed_constant(
                model, rng, shape, compressed, axis, per_channel, 0.01 / spread
            )
        else:
            weights = operand(values / np.float32(spread))
        if dequantized:
            weights = model.add("DEQUANTIZE", [weights], model.tensor(shape, "float32"))
        offsets = operand(random_values(rng, [channels], "float32")) if bias else None
        return weights, offsets, model.like(source)

    scales, zero_point = 0.01 * 2 ** rng.uniform(-1, 1), 0
    if source.dtype == np.uint8:
        zero_point = int(rng.choice([0, 128, 255, *rng.integers(90, 170, 5)]))
    elif per_channel:
        scales = scales * 2 ** rng.uniform(-2, 2, channels)
    scales = np.float32(scales)
    if compressed:
        weights, gain = model.int4(values >> 4, scales, axis), 4 * gain
    else:
        weights = operand(values, scale=scales, zero_point=zero_point, axis=axis)
    sums = rng.integers(-3000, 3000, channels, np.int32)
    sums = sums.astype(bias_type) * 251 if is_int16 else sums
    offsets = operand(sums, scale=np.float32(source.scale) * scales) if bias else None
    scale = source.scale * 0.01 * spread * 150 / gain
    quantization = random_quantization(rng, source.dtype, scale * 256 if is_int16 else scale)
    return weights, offsets, model.tensor(source.shape, source.dtype, **quantization)


def set_filter(model, values, zero_point=None):
    """Replace the filter of the last layer that has a bias."""
    layer = next(each for each in reversed(model.raw.operators) if len(each.inputs) == 3)
    tensor = model.raw.tensors[layer.inputs[1]]
    model.model.buffers[tensor.buffer].data = np.ascontiguousarray(values).view(np.uint8).ravel()
    if zero_point is not None:
        tensor.quantization.zeroPoint = [zero_point]


def _bias_option(bias_type=None, **_):
    return {"quantizedBiasType": getattr(schema.TensorType, bias_type.upper())} if bias_type else {}


def _window(stride, padding, activation, dilation=None):
    fields = {"padding": padding, "fusedActivationFunction": activation}
    fields["strideH"], fields["strideW"] = np.broadcast_to(stride, 2).tolist()
    if dilation is not None:
        fields["dilationHFactor"], fields["dilationWFactor"] = np.broadcast_to(dilation, 2).tolist()
    return fields


def _with_channels(model, output, channels):
    output.shape = (*output.shape[:-1], channels)
    model.raw.tensors[output.index].shape = list(output.shape)
    return output


def conv(
    model,
    rng,
    source,
    channels,
    taps=(1, 1),
    stride=1,
    dilation=1,
    padding=SAME,
    activation=0,
    groups=1,
    **more,
):
    weights, bias, output = weighted(
        model, rng, source, (channels, *taps, source.shape[3] // groups), **more
    )
    output = _with_channels(model, output, channels)
    return model.add(
        "CONV_2D",
        [source, weights, bias],
        output,
        "Conv2D",
        **_window(stride, padding, activation, dilation) | _bias_option(**more),
    )


def depthwise(
    model,
    rng,
    source,
    taps=(3, 3),
    stride=1,
    dilation=1,
    padding=SAME,
    activation=0,
    multiplier=1,
    **more,
):
    channels = source.shape[3] * multiplier
    weights, bias, output = weighted(model, rng, source, (1, *taps, channels), axis=3, **more)
    operands = [source, weights, bias] if bias else [source, weights]
    fields = _window(stride, padding, activation, dilation) | {"depthMultiplier": multiplier}
    output = _with_channels(model, output, channels)
    return model.add("DEPTHWISE_CONV_2D", operands, output, "DepthwiseConv2D", **fields)


def transpose_conv(
    model, rng, source, wanted, channels, taps, stride, padding=SAME, activation=0, **more
):
    """`wanted` is the tensor that holds the output shape."""
    weights, bias, output = weighted(model, rng, source, (channels, *taps, source.shape[3]), **more)
    operands = [wanted, weights, source, bias] if bias else [wanted, weights, source]
    output = _with_channels(model, output, channels)
    fields = _window(stride, padding, activation) | _bias_option(**more)
    version = 5 if "quantizedBiasType" in fields else 1
    return model.add("TRANSPOSE_CONV", operands, output, "TransposeConv", version, **fields)


def fully_connected(
    model, rng, source, units, activation=0, keep_dims=False, asymmetric=False, **more
):
    weights, bias, output = weighted(model, rng, source, (units, source.shape[-1]), **more)
    fields = {"fusedActivationFunction": activation, "keepNumDims": keep_dims}
    fields |= {"asymmetricQuantizeInputs": asymmetric, **_bias_option(**more)}
    output = _with_channels(model, output, units)
    return model.add("FULLY_CONNECTED", [source, weights, bias], output, "FullyConnected", **fields)
