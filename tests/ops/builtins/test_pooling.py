import layers
import numpy as np
import pytest
from models import SAME, VALID, Model, random_quantization
from oracle import check

TYPES = ["float32", "uint8", "int8"]


def pool(model, name, source, window, stride, padding=VALID, activation=0, **output):
    return model.add(
        name,
        [source],
        model.like(source, **output),
        "Pool2D",
        padding=int(padding),
        filterHeight=int(window[0]),
        filterWidth=int(window[1]),
        strideH=int(stride[0]),
        strideW=int(stride[1]),
        fusedActivationFunction=int(activation),
    )


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("name", ["AVERAGE_POOL_2D", "MAX_POOL_2D"])
def test_any_window(tier, name, dtype, rng):
    model, outputs = Model(), []
    for channels in (rng.choice([1, 3, 7, 12]), *rng.choice([32, 60, 95], 7)):
        shape = (rng.integers(1, 3), *rng.integers(7, 20, 2), channels)
        source = model.input(shape, dtype, **random_quantization(rng, dtype))
        padding = rng.choice([SAME, VALID])
        window = rng.permutation([rng.integers(2, 8), rng.integers(5, 8 if padding else 30)])
        stride = rng.integers(1, 5, 2)
        outputs.append(pool(model, name, source, window, stride, padding, rng.integers(4)))
    check(model.build(*outputs), tier, threads=3)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("name, size", [("AVERAGE_POOL_2D", 2), ("MAX_POOL_2D", 3)])
def test_small_windows(tier, name, size, dtype, rng):
    model = Model()
    source = model.input((2, 41, 38, 28), dtype, **random_quantization(rng, dtype))
    outputs = [pool(model, name, source, (size, size), (2, 2), p) for p in (SAME, VALID)]
    check(model.build(*outputs), tier, threads=4)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("window", [(6, 7), (64, 128), (150, 150)])
def test_global_averages_round_exactly_beside_ties(tier, dtype, window, rng):
    model, channels, count = Model(), 96, window[0] * window[1]
    source = model.input((1, *window, channels), dtype, 0.1, 3)
    raised = np.arange(count)[:, None] < count // 2 + np.arange(channels) % 3 - 1
    values = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, channels) + raised
    output = pool(model, "AVERAGE_POOL_2D", source, window, window)
    check(model.build(output), tier, [values.astype(dtype).reshape(source.shape)], threads=3)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("name", ["AVERAGE_POOL_2D", "MAX_POOL_2D"])
@pytest.mark.parametrize("follower", ["RELU6", "LEAKY_RELU"])
def test_between_a_convolution_and_an_activation(name, follower, dtype, rng):
    """The image is large, so that the steps run over bands of rows."""
    model = Model()
    source = model.input((2, 121, 130, 4), dtype, **random_quantization(rng, dtype))
    pooled = pool(model, name, layers.conv(model, rng, source, 64), (3, 3), (2, 2), SAME)
    options = {"options": "LeakyRelu", "alpha": 0.2} if follower == "LEAKY_RELU" else {}
    check(model.build(model.add(follower, [pooled], model.like(pooled), **options)), threads=2)


def test_maximum_passes_over_nan(tier, rng):
    model = Model()
    source = model.input((1, 9, 9, 16), "float32")
    values = rng.choice(np.float32([np.nan, -np.inf, np.inf, 1, -2]), source.shape)
    check(model.build(pool(model, "MAX_POOL_2D", source, (3, 3), (1, 1), SAME)), tier, [values])
