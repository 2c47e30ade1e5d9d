"""Spellings of upsampling, dilation and short-time Fourier transforms run as what they mean."""

import layers
import numpy as np
import pytest
from models import VALID, Model, random_quantization, random_values
from oracle import RUNTIME_NAME, accelerated, assert_same, check, reference, run, steps_of

pytestmark = pytest.mark.native
needs_transforms = pytest.mark.skipif(
    RUNTIME_NAME == "tflite_runtime", reason="its reference kernels lack RFFT2D"
)


def moved(model, name, source, *operands, shape=None, options=None):
    constants = [model.constant(operand, "int32") for operand in operands]
    return model.add(name, [source, *constants], model.like(source, shape), options)


def kinds(model):
    return [step.kind for step in steps_of(model)]


def test_upsampling_by_tiles_is_one_copy():
    model = Model()
    value = moved(model, "RESHAPE", model.input((2, 5, 7, 24), "float32"), [2, 5, 1, 7, 24])
    value = moved(model, "RESHAPE", moved(model, "TILE", value, [1, 1, 2, 1, 1]), [2, 10, 7, 24])
    value = moved(model, "TILE", moved(model, "EXPAND_DIMS", value, 3), [1, 1, 1, 3, 1])
    value = moved(model, "RESHAPE", value, [2, 10, 21, 24])
    built = model.build(model.add("NEG", [value], model.like(value)))
    check(built)
    assert kinds(built) == ["copy", "negate"]


def test_a_reversal_joins_a_transpose():
    model = Model()
    value = moved(model, "REVERSE_V2", model.input((2, 21, 19), "float32"), [2])
    built = model.build(moved(model, "TRANSPOSE", value, [0, 2, 1]))
    check(built)
    (step,) = steps_of(built)
    assert "transpose" in str(step.kernels)


def dilated(rng, dtype, layer, shape, blocks, taps, unit_axis=None, cropped=0, **settings):
    """Build a dilated SAME convolution as TensorFlow writes it, with a bias and an activation."""
    model = Model()
    source = model.input(shape, dtype, **random_quantization(rng, dtype))
    reaches = [(count - 1) * block for count, block in zip(taps, blocks)]
    crops = [[cropped, -(size + n) % b] for size, n, b in zip(shape[1:], reaches, blocks)]
    margins = [[n // 2, n - n // 2 + crop[1]] for n, crop in zip(reaches, crops)]
    value = moved(model, "SPACE_TO_BATCH_ND", source, blocks, margins)
    if unit_axis:
        value = moved(model, "EXPAND_DIMS", value, unit_axis, shape=(1, 1, 1, shape[-1]))
        taps = np.insert(taps, unit_axis - 1, 1).tolist()
    value = layer(model, rng, value, taps=taps, padding=VALID, **settings)
    if unit_axis:
        squeezed = model.like(value, value.shape[1:])
        value = model.add("SQUEEZE", [value], squeezed, "Squeeze", squeezeDims=[unit_axis])
    bias = random_values(rng, value.shape[-1], dtype)
    bias = model.constant(bias, **random_quantization(rng, dtype))
    value = model.add("ADD", [value, bias], model.like(value), "Add")
    value = model.add("RELU", [value], model.like(value))
    return model.build(moved(model, "BATCH_TO_SPACE_ND", value, blocks, crops))


def conv(model, rng, source, **settings):
    return layers.conv(model, rng, source, 5, **settings)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize(
    "case",
    [
        (conv, (2, 9, 11, 9), [2, 3], [3, 2]),
        (layers.depthwise, (1, 9, 11, 16), [3, 3], [3, 3]),
        (conv, (2, 30, 9), [4], [3], 1),
        (conv, (2, 30, 40), [4], [3], 2),
    ],
)
def test_dilation_is_one_convolution(dtype, case, rng):
    model = dilated(rng, dtype, *case)
    check(model)
    assert "copy" not in kinds(model) and len(kinds(model)) <= 2


@pytest.mark.parametrize("settings", [{"cropped": 5}, {"compressed": "int8"}])
def test_other_convolutions_of_phases_are_run_as_written(settings, rng):
    model = dilated(rng, "float32", conv, (2, 9, 11, 9), [2, 3], [3, 2], **settings)
    check(model)
    assert "copy" in kinds(model)


def short_time_transform(rng, names, jitter=0, filters=None):
    model = Model()
    signals = model.input((2, 60, 80), "float32")
    model.raw.tensors[signals.index].shapeSignature = [-1, 60, 80]
    indices = 2 * np.arange(27)[:, None] + np.arange(5)
    indices[3, 2] += jitter
    frames = model.like(signals)
    model.add("GATHER", [signals, model.constant(indices, "int32")], frames, "Gather", axis=1)
    frames = moved(model, "RESHAPE", frames, [-1, 27, 400])
    window = model.constant(random_values(rng, 400, "float32"))
    frames = model.add("MUL", [frames, window], model.like(frames), "Mul")
    frames = moved(model, "EXPAND_DIMS", moved(model, "PAD", frames, [[0, 0], [0, 0], [0, 112]]), 2)
    lengths = model.constant([1, 512], "int32")
    bins = model.add("RFFT2D", [frames, lengths], model.tensor([], "complex64"))
    bins = moved(model, "RESHAPE", bins, [-1, 257])
    parts = [model.add(name, [bins], model.like(frames)) for name in names]
    if filters is not None:
        operands = [parts[0], model.constant(filters)]
        parts[0] = model.add("FULLY_CONNECTED", operands, model.like(frames), "FullyConnected")
    return model.build(*parts)


@needs_transforms
@pytest.mark.parametrize(
    "names, jitter, wanted",
    [
        (["COMPLEX_ABS"], 0, ["fft"]),
        (["CAST"], 0, ["fft"]),
        (["IMAG"], 1, ["gather", "fft"]),
        (["REAL", "IMAG"], 0, ["fft", "real", "imaginary"]),
    ],
)
def test_a_short_time_transform_is_one_step(names, jitter, wanted, rng):
    model = short_time_transform(rng, names, jitter)
    assert kinds(model) == wanted
    ours, theirs = accelerated(model, threads=3), reference(model)
    for batch in (2, 3, 1):
        inputs = [random_values(rng, (batch, 60, 80), "float32")]
        assert_same(run(ours, inputs), run(theirs, inputs))


@needs_transforms
@pytest.mark.parametrize("used, depth", [(slice(9, 70), 61), (slice(1, 250), 257), (slice(0), 257)])
def test_bins_that_no_filter_uses_are_not_multiplied(used, depth, rng):
    filters = np.zeros((16, 257), "float32")
    filters[:, used] = rng.random(filters[:, used].shape)
    model = short_time_transform(rng, ["COMPLEX_ABS"], filters=filters)
    signals = random_values(rng, (2, 60, 80), "float32")
    signals[1, 30, 7] = np.nan
    check(model, inputs=[signals], threads=3)
    assert steps_of(model)[-1].macs == 2 * 27 * 16 * depth


def pyramid(rng, resize, channels, others, factor=2, **settings):
    """Build a 1x1 convolution of an enlarged image, concatenated between some other channels."""
    model = Model()
    small = model.input((2, 5, 6, channels), "float32")
    shape = 2, 5 * factor, 6 * factor
    size = model.constant(shape[1:], "int32")
    options = resize.title().replace("_", "")
    enlarged = model.add(
        resize, [small, size], model.tensor((*shape, channels), "float32"), options
    )
    parts = [model.input((*shape, count), "float32") for count in others]
    parts.insert(len(parts) // 2, enlarged)
    joined = model.tensor((*shape, channels + sum(others)), "float32")
    model.add("CONCATENATION", parts, joined, "Concatenation", axis=3)
    return model.build(layers.conv(model, rng, joined, 24, (1, 1), **settings))


def multiplies(built):
    return sum(step.macs for step in steps_of(built))


@pytest.mark.parametrize("resize", ["RESIZE_NEAREST_NEIGHBOR", "RESIZE_BILINEAR"])
@pytest.mark.parametrize(("others", "factor", "activation"), [((16,), 2, 0), ((5, 9), 3, 1)])
def test_enlarged_channels_are_multiplied_while_small(resize, others, factor, activation, rng):
    built = pyramid(rng, resize, 32, others, factor, activation=activation)
    check(built)
    assert multiplies(built) == 2 * 5 * 6 * 24 * (32 + factor**2 * sum(others))


@pytest.mark.parametrize(("channels", "factor", "stride"), [(8, 2, 1), (32, 1, 1), (32, 2, 2)])
def test_other_resized_channels_are_multiplied_as_written(channels, factor, stride, rng):
    built = pyramid(rng, "RESIZE_BILINEAR", channels, (16,), factor, stride=stride)
    check(built)
    assert multiplies(built) == 2 * 5 * 6 * factor**2 // stride**2 * 24 * (channels + 16)
