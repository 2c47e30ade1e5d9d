"""Test softmax and the other operators that normalize along the last axis."""

import numpy as np
import pytest
from models import SIGNALLING_NAN, Model, random_quantization, random_values
from oracle import accelerated, check, left_to_runtime, run

# First come short rows, which share a vector or fail to fill one, then rows near a vector's length.
SHAPES = [(1,), (999, 3), (2, 5, 8), (40, 9), (7, 17), (3, 32), (60, 335)]
# By operator: the reciprocal of the output scale, and the zero point as a uint8.
OUTPUTS = {"SOFTMAX": (256, 0), "LOG_SOFTMAX": (16, 255), "L2_NORMALIZATION": (128, 128)}


def apply(model, name, source, beta=1.0):
    steps, above_lowest = OUTPUTS[name]
    output = model.like(source)
    if source.dtype != np.float32:
        zero_point = np.iinfo(source.dtype).min + above_lowest
        output = model.like(source, scale=1 / steps, zero_point=zero_point)
    if name == "SOFTMAX":
        return model.add(name, [source], output, "Softmax", beta=beta)
    return model.add(name, [source], output, "L2Norm" if name.startswith("L2") else None)


@pytest.mark.parametrize("name", OUTPUTS)
@pytest.mark.parametrize("dtype", ["float32", "uint8", "int8"])
def test_rows(tier, name, dtype, rng):
    model, feed, outputs = Model(), [], []
    for shape in SHAPES * 5:
        quantization = random_quantization(rng, dtype, 2 ** rng.uniform(-9, 3))
        values = random_values(rng, shape, dtype)
        if quantization:  # some stay near the zero point, for norms of 0 and 1
            steps = (values.astype(int) - quantization["zero_point"]) / rng.choice([1, 1, 8, 128])
            feed.append((steps.astype(int) + quantization["zero_point"]).astype(dtype))
        else:
            feed.append(values * np.float32(rng.choice([0, 1e-8, 1, 1, 30])))
        source = model.input(shape, dtype, **quantization)
        outputs.append(apply(model, name, source, rng.choice([1, 0.3, 2.5])))
    check(model.build(*outputs), tier, feed, threads=2)


@pytest.mark.parametrize("dtype", ["int16", "int8"])
def test_softmax_to_int16(dtype, rng):
    model, feed, outputs = Model(), [], []
    for shape in [(1,), (999, 3), (1, 12), (60, 335)][0 if dtype == "int16" else -1 :] * 5:
        source = model.input(
            shape, dtype, **random_quantization(rng, dtype, 2 ** rng.uniform(-9, 3))
        )
        feed.append(random_values(rng, shape, dtype) >> int(rng.choice([0, 0, 5])))
        encoding = (2**-15, 0) if dtype == "int16" else (2**-16, -(2**15))
        output, beta = model.tensor(shape, "int16", *encoding), rng.choice([1, 0.3, 2.5])
        outputs.append(model.add("SOFTMAX", [source], output, "Softmax", beta=beta))
    check(model.build(*outputs), None, feed, threads=2)


@pytest.mark.parametrize("name", ["SOFTMAX", "LOG_SOFTMAX"])
def test_masked_and_undefined_floats(tier, name, rng):
    values = random_values(rng, (5, 40), "float32")
    values[0, 3:], values[1, 39], values[2, 0], values[3] = -np.inf, np.nan, np.inf, -np.inf
    model = Model()
    check(model.build(apply(model, name, model.input(values.shape, "float32"))), tier, [values])


@pytest.mark.parametrize("name", ["SOFTMAX", "LOG_SOFTMAX"])
def test_a_signalling_nan_spoils_its_row_from_any_place(tier, name, rng):
    values = 100 * random_values(rng, (41, 40), "float32")
    values[np.eye(*values.shape, dtype=bool)] = SIGNALLING_NAN
    model = Model()
    check(model.build(apply(model, name, model.input(values.shape, "float32"))), tier, [values])


@pytest.mark.parametrize("width", [600, 5000, 100_000])
def test_a_flat_softmax_rounds_to_zero(tier, width):
    """The reference aborts the process once the exponentials sum to 512."""
    model = Model()
    built = model.build(apply(model, "SOFTMAX", model.input([width], "uint8", 0.1)))
    assert not run(accelerated(built, tier), [np.zeros(width, np.uint8)])[0].any()


def local_response(model, shape, **fields):
    source, options = model.input(shape, "float32"), "LocalResponseNormalization"
    return model.add(
        "LOCAL_RESPONSE_NORMALIZATION", [source], model.like(source), options, **fields
    )


def test_local_response_normalization(tier, rng):
    model, outputs = Model(), []
    for channels in [1, 3, 20, 64]:
        for radius, beta in [(0, 0.5), (2, 0.75), (5, 1.0), (100, -0.3)]:
            fields = {"bias": rng.uniform(0.5, 2), "alpha": rng.uniform(0, 1), "beta": beta}
            outputs.append(local_response(model, (2, 5, 9, channels), radius=radius, **fields))
    check(model.build(*outputs), tier, oracle="BUILTIN_WITHOUT_DEFAULT_DELEGATES", threads=2)


def test_a_negative_radius_is_declined():
    model = Model()
    built = model.build(local_response(model, (1, 2, 2, 8), radius=-1, bias=1, alpha=1, beta=1))
    assert left_to_runtime(accelerated(built)) == ["LOCAL_RESPONSE_NORMALIZATION"]
