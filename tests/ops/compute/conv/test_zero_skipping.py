"""The GEMM that skips zeros agrees with the reference at any density of its input."""

import layers
import numpy as np
import pytest
from models import Model, random_values

from tflite_accel.system import host

SKIPPING = "skipping gemm"
pytestmark = pytest.mark.tiers(where=lambda tier: tier.skipping_floats)


def float_model(rng, shape, channels, **more):
    model = Model()
    source = model.input(shape, "float32")
    rectified = model.add("RELU", [source], model.like(source))
    return model, source, layers.conv(model, rng, rectified, channels, (1, 1), **more)


def last_step(kinds):
    """Return the kind of the last step, which may end a depth-first group."""
    return kinds[-1].split(" > ")[-1]


def of_every_density(rng, shape, values):
    """Zero a different share of each pixel's values, from none of them to all."""
    return values * (rng.random(shape) < rng.uniform(-0.3, 1.3, (*shape[:-1], 1)))


# The cases have one `kc` block, several with an overlapping last panel, and several blocks of rows.
CASES = [((2, 5, 7, 128), 96, 3), ((1, 3, 7, 592), 197, 2), ((1, 31, 23, 320), 96, 1)]


@pytest.mark.parametrize(("shape", "channels", "threads"), CASES)
def test_floats(compare, force, shape, channels, threads, rng):
    force("zero_skipping")
    model, _, output = float_model(rng, shape, channels, activation=3)
    values = of_every_density(rng, shape, np.abs(random_values(rng, shape, "float32")))
    inputs = [values], [values * (rng.random(shape[-1]) < 0.3)], [-values]
    assert last_step(compare(model.build(output), *inputs, threads=threads)) == SKIPPING


def test_a_residual_sum_happens_in_registers_at_any_size(compare, rng):
    model, source, output = float_model(rng, (1, 6, 6, 192), 192)
    output = model.add("ADD", [output, source], model.like(source), "Add")
    shapes = source.shape, (1, 1, 1, 192), (2, 9, 11, 192), (1, 1, 2, 192)
    inputs = ([random_values(rng, shape, "float32")] for shape in shapes)
    assert last_step(compare(model.build(output), *inputs, threads=2)) == SKIPPING


def test_post_ops_follow_at_any_size(compare, rng):
    model, source, output = float_model(rng, (1, 6, 6, 192), 192)
    output = model.add("ABS", [output], model.like(output))
    shapes = source.shape, (1, 1, 1, 192), (2, 9, 11, 192)
    inputs = ([random_values(rng, shape, "float32")] for shape in shapes)
    kind = last_step(compare(model.build(output), *inputs, threads=2))
    assert kind.startswith(f"{SKIPPING} + ")


def test_a_nan_is_not_skipped(compare, rng):
    model, source, hidden = float_model(rng, (1, 6, 6, 128), 128, activation=1)
    output = layers.conv(model, rng, hidden, 128, (1, 1))
    values = random_values(rng, source.shape, "float32")
    values[0, 2, 3] = 0
    values[0, 2, 3, 77] = np.nan
    assert compare(model.build(output), [values])[-2:] == [SKIPPING] * 2


def test_an_infinite_weight_meets_every_zero(compare, rng):
    model, source, output = float_model(rng, (1, 6, 6, 128), 96)
    weights = random_values(rng, (96, 128), "float32")
    weights[5, 9] = np.inf
    layers.set_filter(model, weights)
    assert compare(model.build(output), [np.zeros(source.shape, np.float32)])[-1] == "gemm"


def test_a_core_that_runs_in_order_skips_nothing(compare, monkeypatch, rng):
    monkeypatch.setattr(host, "in_order", lambda: True)
    model, source, output = float_model(rng, *CASES[0][:2])
    inputs = [random_values(rng, source.shape, "float32")]
    assert compare(model.build(output), inputs)[-1] == "gemm"
