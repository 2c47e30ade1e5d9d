"""Test the reductions, ARG_MAX and ARG_MIN, over each layout of the reduced axes."""

import numpy as np
import pytest
from machines import pose_as_small_machine
from models import SIGNALLING_NAN, Model, random_quantization, random_values
from oracle import check, reference, run, steps_of

# These shapes and axes reach each code path: windows, long rows, short rows, and two runs of axes.
LAYOUTS = [
    ((2, 7, 7, 93), [1, 2]),
    ((3, 40, 32), [-2, 1]),
    ((5, 9, 83), [2]),
    ((9, 1, 13), [0, 1, 2]),
    ((7, 11, 3), [-1]),
    ((2, 3, 4, 5, 32), [1, 3]),
]


def reduce(model, name, source, axes, keep_dims=False, **output):
    operands = [source, model.constant(axes, "int32")]
    return model.add(name, operands, model.like(source, **output), "Reducer", keepDims=keep_dims)


def reductions(rng, name, dtype, layouts):
    model, inputs, outputs = Model(), [], []
    for shape, axes in layouts:
        source = model.input(shape, dtype, **random_quantization(rng, dtype))
        # Floats have a mean of 1, so that no sum cancels down to its rounding error.
        inputs.append(np.asarray(random_values(rng, shape, dtype) + (dtype == "float32"), dtype))
        scale = {"MEAN": rng.choice([0.01, 0.05, 0.2]), "SUM": rng.choice([0.02, 1, 8])}.get(name)
        output = random_quantization(rng, dtype, scale) if scale else {}
        outputs.append(reduce(model, name, source, axes, bool(rng.integers(2)), **output))
    return model.build(*outputs), inputs


@pytest.mark.parametrize("dtype", ["float32", "uint8", "int8", "int32"])
@pytest.mark.parametrize("name", ["MEAN", "SUM", "REDUCE_MAX"])
def test_layouts(tier, name, dtype, rng):
    model, inputs = reductions(rng, name, dtype, LAYOUTS)
    check(model, tier, inputs, threads=2)


@pytest.mark.tiers("neon")
@pytest.mark.parametrize("layout", [((5, 9, 200), [1]), ((5, 9, 200), [2]), ((2, 999, 3), [1])])
def test_an_input_that_outgrows_the_caches_is_prefetched(monkeypatch, layout, rng):
    pose_as_small_machine(monkeypatch, level2_bytes=16 << 10, level3_bytes=0)
    model, inputs = reductions(rng, "SUM", "float32", [layout])
    check(model, None, inputs)
    assert "prefetches=True" in str(steps_of(model)[0].kernels)


@pytest.mark.parametrize("name", ["MEAN", "SUM", "REDUCE_MAX"])
def test_int16(name, rng):
    model, inputs = reductions(rng, name, "int16", LAYOUTS[:5] if name == "MEAN" else LAYOUTS[:2])
    check(model, None, inputs, threads=2)


@pytest.mark.parametrize("dtype", ["float32", "int64", "int8", "int16"])
def test_products(dtype, rng):
    """Even float products match exactly, since the factors keep their order."""
    model, inputs, outputs = Model(), [], []
    scattered, unreduced = ((2, 3, 2, 3, 2, 3), [0, 2, 4]), ((5, 1, 9), [1])
    for shape, axes in [
        ((3, 4, 8), [1]),
        *LAYOUTS[3:5],
        ((2, 3, 2, 2, 8), [1, 3]),
        scattered,
        unreduced,
    ]:
        source = model.input(shape, dtype, **random_quantization(rng, dtype, 0.02))
        values = random_values(rng, shape, dtype)
        inputs.append(values | 1 if dtype == "int64" else values)  # Even ones wrap to 0.
        output = random_quantization(rng, dtype)
        outputs.append(reduce(model, "REDUCE_PROD", source, axes, bool(rng.integers(2)), **output))
    built = model.build(*outputs)
    for got, want in zip(check(built, None, inputs, threads=2), run(reference(built), inputs)):
        np.testing.assert_array_equal(got, want)


def test_products_that_overflow_or_are_empty():
    model = Model()
    values = np.float32([[0, 1e30, 1e30, 1e30], [1e30, 1e30, 1e-30, -1e-30], [1e30, 1e30, 0, 1]])
    feed = [values, values[:, :0]]
    outputs = [reduce(model, "REDUCE_PROD", model.input(v.shape, "float32"), [1]) for v in feed]
    got = check(model.build(*outputs), None, feed)
    np.testing.assert_array_equal(got, [[0, -np.inf, np.nan], [1, 1, 1]])


@pytest.mark.parametrize("dtype", ["float32", "int8", "int64"])
def test_minimum(tier, dtype, rng):
    model, inputs = reductions(rng, "REDUCE_MIN", dtype, LAYOUTS[1:4])
    check(model, tier, inputs)


@pytest.mark.parametrize("name, dtype", [("MEAN", "int8"), ("SUM", "uint8"), ("MEAN", "float32")])
def test_rare_layouts(tier, name, dtype, rng):
    scattered, unreduced = ((2, 3, 2, 3, 2, 3), [0, 2, 4]), [((5, 1, 9), [1]), ((), [0])]
    narrow, shared = ((40, 50, 3), [0, 1]), ((3, 30, 30, 200), [1, 2])
    model, inputs = reductions(rng, name, dtype, [scattered, *unreduced, narrow, shared])
    check(model, tier, inputs, threads=4)


@pytest.mark.parametrize("dtype", ["float32", "int8", "int32"])
@pytest.mark.parametrize("name", ["MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"])
def test_empty_inputs(name, dtype, rng):
    model, inputs = reductions(rng, name, dtype, [((3, 0, 2), [1]), ((3, 0, 2), [0])])
    check(model, inputs=inputs)


@pytest.mark.parametrize("name", ["REDUCE_MAX", "REDUCE_MIN"])
def test_extremes_ignore_a_signalling_nan(tier, name, rng):
    model = Model()
    source = model.input((3, 11, 20), "float32")
    values = random_values(rng, source.shape, "float32")
    values[rng.random(source.shape) < 0.2] = SIGNALLING_NAN
    check(model.build(*(reduce(model, name, source, [axis]) for axis in (1, 2))), tier, [values])


def test_maximum_ignores_a_nan_unless_it_starts_a_whole_tensor(tier):
    model = Model()
    source = model.input((3, 20), "float32")
    values = np.arange(60, dtype="float32").reshape(3, 20)
    values[0, 0] = values[1, 19] = np.nan
    values[2] = -np.inf
    outputs = [reduce(model, "REDUCE_MAX", source, axes) for axes in ([1], [0, 1])]
    rows, whole = check(model.build(*outputs), tier, [values])
    assert rows.tolist() == [19, 38, np.finfo("float32").min] and np.isnan(whole)


def arg_extreme(model, name, source, axis, dtype):
    options = {"ARG_MAX": "ArgMax", "ARG_MIN": "ArgMin"}[name]
    operands, output = [source, model.constant(axis, dtype)], model.tensor([1], dtype)
    return model.add(name, operands, output, options, outputType={"int32": 2, "int64": 4}[dtype])


@pytest.mark.parametrize("dtype", ["float32", "uint8", "int8", "int32", "bool"])
def test_argmax_and_argmin_pick_the_first_of_a_tie(tier, dtype, rng):
    model, inputs, outputs = Model(), [], []
    index_type = "int64" if dtype in ("uint8", "int32") else "int32"
    layouts = [((1, 700, 1), 1), ((2, 300, 17), -2), ((9, 4, 3), 0), ((2, 3), 1)]
    layouts += [((41, 77, length), -1) for length in (21, *rng.integers(1, (8, 17, 65)))]
    for shape, axis in layouts:
        source = model.input(
            shape, dtype, **random_quantization(rng, dtype) if "8" in dtype else {}
        )
        inputs.append(rng.choice(random_values(rng, 12, dtype), shape))  # few values, many ties
        outputs += [arg_extreme(model, n, source, axis, index_type) for n in ("ARG_MAX", "ARG_MIN")]
    check(model.build(*outputs), tier, inputs, threads=3)


def test_argmax_and_argmin_among_nans_zeros_and_infinities(tier, rng):
    model = Model()
    source = model.input((3, 400), "float32")
    values = rng.choice(np.float32([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0]), source.shape)
    outputs = [arg_extreme(model, name, source, 0, "int32") for name in ("ARG_MAX", "ARG_MIN")]
    check(model.build(*outputs), tier, [values])


@pytest.mark.parametrize("name", ["REDUCE_ALL", "REDUCE_ANY"])
@pytest.mark.parametrize(("shape", "axes"), [((40, 3), [1]), ((3, 37), [0]), ((4, 0), [1])])
def test_all_and_any(name, shape, axes, rng):
    model = Model()
    source = model.input(shape, "bool")
    output = model.add(name, [source, model.constant(axes, "int32")], model.like(source), "Reducer")
    check(model.build(output), inputs=[rng.random(shape) < (0.8 if name == "REDUCE_ALL" else 0.2)])


# Narrow pixels are joined, with and without a remainder, and wide ones are shared among threads.
TALL_LAYOUTS = [((2, 9, 29, 3), [1, 2]), ((3, 64, 2), [1]), ((700, 17), [0]), ((2, 300, 200), [1])]
# Groups of rows take part of a register, or several with an overlap. The last group overlaps too.
ROW_LAYOUTS = [((37, 5), [1]), ((19, 17), [1]), ((17, 203), [1]), ((3, 1001), [1])]


@pytest.mark.parametrize("dtype", ["float32", "uint8", "int8", "int16"])
@pytest.mark.parametrize("name", ["MEAN", "SUM", "REDUCE_MAX"])
def test_tall_columns_and_groups_of_rows(tier, name, dtype, rng):
    model, inputs = reductions(rng, name, dtype, TALL_LAYOUTS + ROW_LAYOUTS)
    check(model, tier, inputs, threads=2)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_sums_of_extreme_bytes_do_not_overflow(tier, dtype, rng):
    model, inputs = reductions(rng, "MEAN", dtype, TALL_LAYOUTS + ROW_LAYOUTS)
    for limit in np.iinfo(dtype).min, np.iinfo(dtype).max:
        check(model, tier, [np.full_like(values, limit) for values in inputs])


@pytest.mark.parametrize("name", ["REDUCE_MAX", "REDUCE_MIN"])
def test_columns_and_groups_of_rows_skip_nans(tier, name, rng):
    model, inputs = reductions(rng, name, "float32", TALL_LAYOUTS + ROW_LAYOUTS)
    for values in inputs:
        for nan in np.float32("nan"), SIGNALLING_NAN:
            values[rng.random(values.shape) < 0.02] = nan
    assert not any(np.isnan(result).any() for result in check(model, tier, inputs))


def test_the_mean_of_equal_whole_numbers_is_exact(tier):
    model, counts = Model(), [3, 7, 41, 49, 55, 107]
    sources = [model.input((16, count), "float32") for count in counts]
    built = model.build(*(reduce(model, "MEAN", source, [1]) for source in sources))
    means = np.float32([*range(1, 16), np.inf])
    for got in check(built, tier, [np.repeat(means[:, None], count, 1) for count in counts]):
        np.testing.assert_array_equal(got, means)
