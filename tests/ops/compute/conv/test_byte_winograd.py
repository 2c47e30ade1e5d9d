"""Byte Winograd is exact, however many of its transformed inputs and weights overflow a byte."""

import layers
import numpy as np
import pytest
from guard_pages import guarded, guarded_workspace
from models import VALID, Model
from oracle import accelerated, assert_same, reference, run
from processes import own_process

BYTE_WINOGRAD = "byte winograd"
# These shares of extreme inputs go from no overflows to the direct GEMM in every band.
SHARES = 0, 0.002, 0.01, 1

pytestmark = pytest.mark.tiers("dotprod")


def convolution(model, rng, source, channels, spread=12, extremes=6, **more):
    """Add a layer with small weights, but for a few columns whose transform needs up to 3 bytes."""
    dtype, offset = source.dtype, np.iinfo(source.dtype).min + 128
    output = layers.conv(model, rng, source, channels, (3, 3), gain=8, **more)
    weights = rng.normal(0, spread, (channels, 3, 3 * source.shape[-1])).round().clip(-127, 127)
    for _ in range(extremes):
        channel, depth_index = rng.integers(weights.shape[::2])
        weights[channel, :, depth_index] = rng.choice([-127, 127], 3)
    layers.set_filter(model, (weights.ravel() + offset).astype(dtype), offset or None)
    return output


def activations(rng, source, share, shape=None):
    """Return inputs near the zero point, but for a `share` of them that may have any value."""
    low, high = np.iinfo(source.dtype).min, np.iinfo(source.dtype).max
    shape = shape or source.shape
    near = (source.zero_point + rng.integers(-60, 60, shape)).clip(low, high)
    extreme = rng.choice([low, high, *rng.integers(low, high, 4)], shape)
    return [np.where(rng.random(shape) < share, extreme, near).astype(source.dtype)]


@pytest.mark.parametrize(
    ("dtype", "shape", "channels", "zero_point", "threads", "more"),
    [
        ("int8", (1, 16, 18, 64), 32, -120, 1, {}),
        ("int8", (2, 21, 29, 48), 48, 5, 3, {"activation": 1}),
        ("uint8", (1, 9, 150, 64), 32, 0, 2, {"padding": VALID}),
        ("uint8", (3, 48, 5, 96), 64, 255, 4, {"extremes": 0, "spread": 8}),
    ],
)
def test_any_number_of_transformed_inputs_may_overflow(
    compare, dtype, shape, channels, zero_point, threads, more, rng
):
    model = Model()
    source = model.input(shape, dtype, 0.02, zero_point)
    output = convolution(model, rng, source, channels, **more)
    inputs = (activations(rng, source, share) for share in SHARES)
    assert compare(model.build(output), *inputs, threads=threads) == [BYTE_WINOGRAD]


def test_large_weights_take_the_direct_gemm(compare, rng):
    model = Model()
    source = model.input((1, 16, 18, 64), "int8", 0.02, 0)
    output = convolution(model, rng, source, 32, spread=60)
    assert compare(model.build(output), activations(rng, source, 0)) == ["im2col gemm"]


def test_a_pad_before_it_and_a_sum_after_it_are_fused(compare, rng):
    model = Model()
    source = model.input((1, 15, 18, 48), "int8", 0.02, -7)
    margins = model.constant([[0, 0], [2, 0], [0, 2], [0, 0]], "int32")
    padded = model.add("PAD", [source, margins], model.tensor((1, 17, 20, 48), "int8", 0.02, -7))
    change = convolution(model, rng, padded, 48, padding=VALID)
    output = model.add("ADD", [change, source], model.like(source), "Add")
    inputs = (activations(rng, source, share) for share in SHARES)
    (kind,) = compare(model.build(output), *inputs, threads=2)
    assert kind.startswith(BYTE_WINOGRAD + " + ")


def test_it_reads_and_writes_parts_of_a_concatenation(compare, rng):
    model = Model()
    source = model.input((1, 14, 16, 48), "int8", 0.02, 3)
    window = {"strideW": 1, "strideH": 1, "filterWidth": 1, "filterHeight": 2}
    pooled = model.add(
        "MAX_POOL_2D", [source], model.tensor(source.shape, "int8", 0.02, 3), "Pool2D", **window
    )
    convolved = convolution(model, rng, pooled, 32)
    quantization = model.raw.tensors[convolved.index].quantization
    quantization.scale, quantization.zeroPoint = [0.02], [3]
    joined = model.tensor((1, 14, 16, 80), "int8", 0.02, 3)
    joined = model.add("CONCATENATION", [pooled, convolved], joined, "Concatenation", axis=3)
    inputs = (activations(rng, source, share) for share in SHARES)
    kinds = compare(model.build(layers.conv(model, rng, joined, 16)), *inputs)
    assert BYTE_WINOGRAD in kinds
    assert "copy" not in kinds[1:]


def test_any_batch(compare, rng):
    model = Model()
    source = model.input((1, 13, 18, 64), "int8", 0.02, 0)
    built = model.build(convolution(model, rng, source, 32))
    inputs = (activations(rng, source, 0.002, (images, 13, 18, 64)) for images in (1, 3, 2, 4))
    assert compare(built, *inputs, threads=2) == [BYTE_WINOGRAD]


@own_process
def test_the_overflow_list_stays_within_the_scratch():
    model, rng = Model(), np.random.default_rng(0)
    source = model.input((1, 13, 18, 64), "int8", 0.02, 0)
    built = model.build(convolution(model, rng, source, 32))
    for at_end in (False, True):
        with guarded(at_end) as guard, guarded_workspace(at_end):
            interpreter = accelerated(built)
            interpreter.allocate_tensors()
            for share in SHARES:
                inputs = activations(rng, source, share)
                assert_same(guard.run(interpreter, inputs), run(reference(built), inputs))
