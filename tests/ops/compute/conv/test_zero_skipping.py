"""The GEMM that skips zeros agrees with the reference at any density of its input."""

import layers
import numpy as np
import pytest
from models import Model, random_values

from tflite_accel.system import host

SKIPPING = "skipping gemm"
skips_floats = pytest.mark.tiers(where=lambda tier: tier.skipping_floats)
skips_bytes = pytest.mark.tiers(where=lambda tier: tier.skipping_bytes)


def float_model(rng, shape, channels, **more):
    model = Model()
    source = model.input(shape, "float32")
    rectified = model.add("RELU", [source], model.like(source))
    return model, source, layers.conv(model, rng, rectified, channels, (1, 1), **more)


def byte_model(rng, dtype, shape, channels, **more):
    """Build a 1x1 convolution after an identity depthwise layer, which counts as a ReLU."""
    model = Model()
    source = model.input(shape, dtype, 0.02, np.iinfo(dtype).min)
    ones = model.constant(np.ones((1, 1, 1, shape[-1])), dtype, 1.0)
    zeros = model.constant(np.zeros(shape[-1]), "int32", 0.02)
    options = {"strideH": 1, "strideW": 1, "depthMultiplier": 1}
    rectified = model.add(
        "DEPTHWISE_CONV_2D", [source, ones, zeros], model.like(source), "DepthwiseConv2D", **options
    )
    return model, source, layers.conv(model, rng, rectified, channels, (1, 1), **more)


def of_every_density(rng, shape, values):
    """Zero a different share of each pixel's values, from none of them to all."""
    return values * (rng.random(shape) < rng.uniform(-0.3, 1.3, (*shape[:-1], 1)))


def sparse_bytes(rng, source, most=255):
    values = of_every_density(rng, source.shape, rng.integers(1, most + 1, source.shape))
    return (values + np.iinfo(source.dtype).min).astype(source.dtype)


# The cases have one `kc` block, several with an overlapping last panel, and several blocks of rows.
CASES = [((2, 5, 7, 128), 96, 3), ((1, 3, 7, 592), 197, 2), ((1, 31, 23, 320), 96, 1)]


@pytest.mark.parametrize(("shape", "channels", "threads"), CASES)
@skips_floats
def test_floats(compare, shape, channels, threads, rng):
    model, _, output = float_model(rng, shape, channels, activation=3)
    values = of_every_density(rng, shape, np.abs(random_values(rng, shape, "float32")))
    inputs = [values], [values * (rng.random(shape[-1]) < 0.3)], [-values]
    assert compare(model.build(output), *inputs, threads=threads)[-1] == SKIPPING


@pytest.mark.parametrize(("shape", "channels", "threads"), CASES)
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@skips_bytes
def test_bytes(compare, dtype, shape, channels, threads, rng):
    model, source, output = byte_model(rng, dtype, shape, channels, gain=0.5)
    weights = rng.integers(-127, 128, channels * shape[-1])
    layers.set_filter(model, (weights + 128 * (dtype == "uint8")).astype(dtype))
    inputs = ([sparse_bytes(rng, source, most)] for most in (255, 129, 20))
    assert compare(model.build(output), *inputs, threads=threads)[-1] == SKIPPING


@skips_floats
def test_a_residual_sum_happens_in_registers_at_any_size(compare, rng):
    model, source, output = float_model(rng, (1, 6, 6, 192), 192)
    output = model.add("ADD", [output, source], model.like(source), "Add")
    shapes = source.shape, (1, 1, 1, 192), (2, 9, 11, 192), (1, 1, 2, 192)
    inputs = ([random_values(rng, shape, "float32")] for shape in shapes)
    assert compare(model.build(output), *inputs, threads=2)[-1] == SKIPPING


@skips_bytes
def test_post_ops_follow_on_bytes_at_any_size(compare, rng):
    model, source, output = byte_model(rng, "int8", (1, 6, 6, 208), 208)
    layers.set_filter(model, rng.integers(-127, 128, 208 * 208, np.int8))
    output = model.add("ADD", [output, source], model.like(output), "Add")
    shapes = source.shape, (1, 1, 1, 208), (2, 9, 11, 208)
    inputs = ([random_values(rng, shape, "int8")] for shape in shapes)
    *_, kind = compare(model.build(output), *inputs, threads=2)
    assert kind.startswith(f"{SKIPPING} + ")


@pytest.mark.parametrize("extremes", [1, 2])
@skips_bytes
def test_the_largest_products_are_exact(compare, extremes, rng):
    model, source, output = byte_model(rng, "int8", (1, 4, 4, 256), 96, per_channel=False, gain=0.5)
    weights = np.repeat(np.int8([[127], [-127]] * 48), 256, axis=1)
    weights[:, :extremes] = -128
    layers.set_filter(model, weights)
    values = np.full((16, 256), -128, np.int8)
    for row, value in enumerate([0, 1, 126, 127] * 4):
        values[row, : (2, 3, 128, 256)[row // 4]] = value
    kinds = compare(model.build(output), [values.reshape(source.shape)])
    assert (kinds[-1] == SKIPPING) == (extremes == 1)


@skips_floats
def test_a_nan_is_not_skipped(compare, rng):
    model, source, hidden = float_model(rng, (1, 6, 6, 128), 128, activation=1)
    output = layers.conv(model, rng, hidden, 128, (1, 1))
    values = random_values(rng, source.shape, "float32")
    values[0, 2, 3] = 0
    values[0, 2, 3, 77] = np.nan
    assert compare(model.build(output), [values])[-2:] == [SKIPPING] * 2


@skips_floats
def test_an_infinite_weight_meets_every_zero(compare, rng):
    model, source, output = float_model(rng, (1, 6, 6, 128), 96)
    weights = random_values(rng, (96, 128), "float32")
    weights[5, 9] = np.inf
    layers.set_filter(model, weights)
    assert compare(model.build(output), [np.zeros(source.shape, np.float32)])[-1] == "gemm"


@skips_floats
def test_a_core_that_runs_in_order_skips_nothing(compare, monkeypatch, rng):
    monkeypatch.setattr(host, "in_order", lambda: True)
    model, source, output = float_model(rng, *CASES[0][:2])
    inputs = [random_values(rng, source.shape, "float32")]
    assert compare(model.build(output), inputs)[-1] == "gemm"
