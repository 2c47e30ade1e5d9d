"""Test average, max and L2 pooling in 2D, and the custom operators that pool in 3D."""

import itertools

import layers
import numpy as np
import pytest
from flatbuffers import flexbuffers
from models import SAME, SIGNALLING_NAN, VALID, Model, random_quantization, random_values
from oracle import accelerated, assert_same, check, left_to_runtime, reference, run, steps_of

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


@pytest.mark.parametrize(
    ("name", "dtype", "channels"),
    [
        ("MAX_POOL_2D", "int8", 3),
        ("MAX_POOL_2D", "float32", 1),
        ("AVERAGE_POOL_2D", "uint8", 1),
        ("AVERAGE_POOL_2D", "int16", 2),
    ],
)
def test_few_channels(name, dtype, channels, rng):
    model, outputs = Model(), []
    for width in (17, 35, 70):
        source = model.input((2, 5, width, channels), dtype, **random_quantization(rng, dtype))
        outputs += [pool(model, name, source, (3, 3), (2, 2), p) for p in (SAME, VALID)]
    check(model.build(*outputs, pool(model, name, source, (2, 7), (1, 1), SAME)), threads=2)


def padded(model, source, margins, value=None):
    operands = [source, model.constant([(0, 0), *margins, (0, 0)], "int32")]
    if value is not None:
        operands.append(model.constant([value], source.dtype, source.scale, source.zero_point))
    shape = np.add(source.shape, [0, *map(sum, margins), 0])
    return model.add("PAD" if value is None else "PADV2", operands, model.like(source, shape))


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("name", ["AVERAGE_POOL_2D", "MAX_POOL_2D"])
def test_a_pad_takes_part_in_the_pool_that_absorbs_it(name, dtype, rng):
    model, value = Model(), None if (name, dtype) == ("AVERAGE_POOL_2D", "float32") else 2
    source = model.input((2, 7, 9, 32), dtype, **random_quantization(rng, dtype))
    outputs = [
        pool(model, name, padded(model, source, [(1, 1), (2, 0)]), (3, 3), (2, 1)),
        pool(model, name, padded(model, source, [(0, 2), (1, 2)], value), (3, 3), (1, 2)),
        pool(model, name, padded(model, source, [(1, 1), (0, 3)]), (9, 12), (1, 1)),
    ]
    built = model.build(*outputs)
    check(built, threads=2)
    assert [step.kind for step in steps_of(built)] == ["pool"] * 3


def test_a_pad_stays_if_a_window_could_miss_the_image(rng):
    model = Model()
    source = model.input((1, 7, 9, 32), "int8", **random_quantization(rng, "int8"))
    wide, thin = (padded(model, source, [(size, 1), (1, size)]) for size in (3, 1))
    outputs = [
        pool(model, "AVERAGE_POOL_2D", wide, (3, 3), (1, 1)),
        pool(model, "AVERAGE_POOL_2D", thin, (3, 3), (1, 1), SAME),
    ]
    check(model.build(*outputs))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("AVERAGE_POOL_2D", "int16"), ("MAX_POOL_2D", "int16"), ("L2_POOL_2D", "float32")],
)
def test_int16_and_norms(name, dtype, rng):
    model = Model()
    source = model.input((2, 15, 14, 96), dtype, **random_quantization(rng, dtype))
    windows = [((3, 3), SAME), ((2, 2), VALID), ((5, 7), SAME), ((9, 11), VALID)]
    outputs = [pool(model, name, source, w, (2, 1), p, at) for at, (w, p) in enumerate(windows)]
    check(model.build(*outputs), threads=3)


@pytest.mark.parametrize(
    ("dtype", "window"),
    [
        *itertools.product(["uint8", "int8"], [(6, 7), (64, 128), (150, 150)]),
        *itertools.product(["int16"], [(4, 8), (64, 128)]),
    ],
)
def test_global_averages_round_exactly_beside_ties(tier, dtype, window, rng):
    model, channels, count = Model(), 96, window[0] * window[1]
    source = model.input((1, *window, channels), dtype, 0.1, 3 * (dtype != "int16"))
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


def test_maximum_ignores_nan(tier, rng):
    model = Model()
    source = model.input((1, 9, 9, 16), "float32")
    values = rng.choice(np.float32([np.nan, -np.inf, np.inf, 1, -2]), source.shape)
    check(model.build(pool(model, "MAX_POOL_2D", source, (3, 3), (1, 1), SAME)), tier, [values])


@pytest.mark.parametrize(("window", "channels"), [((3, 3), 16), ((5, 5), 16), ((2, 2), 1)])
def test_maximum_ignores_a_signalling_nan(tier, window, channels, rng):
    model = Model()
    source = model.input((1, 9, 40, channels), "float32")
    values = random_values(rng, source.shape, "float32")
    values[rng.random(source.shape) < 0.2] = SIGNALLING_NAN
    check(model.build(pool(model, "MAX_POOL_2D", source, window, (1, 1), SAME)), tier, [values])


def volume_options(window, stride, padding, typed=True, **changes):
    lists = {"ksize": [1, *window, 1], "strides": [1, *stride, 1]}
    builder = flexbuffers.Builder()
    with builder.Map():
        for key, value in ({"data_format": "NDHWC", "padding": padding} | lists | changes).items():
            if typed and isinstance(value, list):
                builder.TypedVectorFromElements(key, value)
            else:
                builder.Key(key)
                builder.Add(value)
    return bytes(builder.Finish())


def volume_model(name, shape, dtype, options):
    model = Model()
    source = model.input(shape, dtype, None if dtype == "float32" else 0.1)
    return model.build(model.add_custom(name, [source], model.like(source), options))


def pooled_plane_by_plane(name, values, window, stride, padding):
    """Return the expected result of a 3D pool, which no runtime has. What lies under a window in
    depth and height becomes the rows of an image, which the runtime pools along its width."""
    images, *sides, channels = values.shape
    spans = []
    for side, taps, step in zip(sides[:2], window, stride):
        count = -(-(side if padding == "SAME" else side - taps + 1) // step)
        starts = np.arange(count) * step - max((count - 1) * step + taps - side, 0) // 2
        spans.append([slice(max(start, 0), start + taps) for start in starts])
    model, feed, outputs = Model(), [], []
    for planes, rows in itertools.product(*spans):
        feed.append(values[:, planes, rows].reshape(images, -1, sides[2], channels).copy())
        source = model.input(feed[-1].shape, values.dtype, None if values.dtype == "f4" else 0.1)
        height = source.shape[1]
        geometry = (height, window[2]), (height, stride[2]), SAME if padding == "SAME" else VALID
        outputs.append(pool(model, name, source, *geometry))
    rows = np.concatenate(run(reference(model.build(*outputs)), feed), axis=1)
    return rows.reshape(images, *map(len, spans), -1, channels)


@pytest.mark.parametrize(
    ("name", "dtype"), [("AvgPool3D", "float32"), ("AveragePool3D", "int8"), ("MaxPool3D", "int16")]
)
def test_3d_pooling(name, dtype, rng):
    flat = "MAX_POOL_2D" if name == "MaxPool3D" else "AVERAGE_POOL_2D"
    for case, padding in enumerate(["SAME", "VALID"] * 2):
        values = random_values(rng, (2, *rng.integers(4, 12, 3), 60), dtype)
        geometry = rng.integers(1, (5, 3, 5)).tolist(), rng.integers(1, 4, 3).tolist(), padding
        built = volume_model(name, values.shape, dtype, volume_options(*geometry, typed=case < 2))
        got = run(accelerated(built, threads=3), [values])
        assert_same(got, [pooled_plane_by_plane(flat, values, *geometry)])


@pytest.mark.parametrize(
    "changes",
    [
        {"data_format": "NCDHW"},
        {"ksize": [2, 1, 1, 1, 1]},
        {"strides": [1, 0, 1, 1, 1]},
        {"ksize": 2},
    ],
)
def test_unsupported_3d_options_are_declined(changes):
    options = volume_options([2] * 3, [2] * 3, "SAME", **changes)
    built = volume_model("MaxPool3D", (1, 4, 4, 4, 60), "float32", options)
    assert left_to_runtime(accelerated(built)) == ["MaxPool3D"]


def test_damaged_3d_options_are_declined_or_run(rng):
    intact, outcomes = volume_options([2] * 3, [2] * 3, "SAME"), set()
    for at in range(len(intact)):
        for options in intact[:at], intact[:at] + rng.bytes(1) + intact[at + 1 :]:
            built = volume_model("MaxPool3D", (1, 4, 4, 4, 60), "float32", options)
            outcomes.add(len(left_to_runtime(accelerated(built))))
    assert outcomes == {0, 1}
