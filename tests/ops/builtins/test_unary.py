"""Test the unary operators and type conversions, alone and fused into an epilogue."""

import itertools

import layers
import numpy as np
import pytest
from models import Model, random_quantization, random_values
from oracle import accelerated, check, left_to_runtime, needs_litert, reference, run, steps_of

# tflite-runtime 2.14's reference resolver cannot load ELU or CEIL. The oracle stays LiteRT's.
HOST_RESOLVER = "BUILTIN_WITHOUT_DEFAULT_DELEGATES"
# A builtin's name, then its options table and fields.
FUNCTIONS = {
    "GELU": ("GELU", "Gelu", {"approximate": False}),
    "GELU by tanh": ("GELU", "Gelu", {"approximate": True}),
    "LEAKY_RELU": ("LEAKY_RELU", "LeakyRelu", {"alpha": 0.2}),
    "LEAKY_RELU negative": ("LEAKY_RELU", "LeakyRelu", {"alpha": -1.7}),
}
ANY_BYTES = [*FUNCTIONS, "RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1"]
ANY_BYTES += ["HARD_SWISH", "LOGISTIC", "TANH"]
SIGNED_BYTES = ["ELU", "EXP", "LOG", "SQRT", "RSQRT", "ABS", "NEG"]
FLOATS = [*ANY_BYTES, *SIGNED_BYTES, "SQUARE", "FLOOR", "CEIL", "ROUND", "SIGN"]
EXACT = {"ABS", "NEG", "SQRT", "RSQRT", "SQUARE", "FLOOR", "CEIL", "ROUND", "SIGN"}


def apply(model, function, source, **changes):
    name, options, fields = FUNCTIONS.get(function, (function, None, {}))
    return model.add(name, [source], model.like(source, **changes), options, **fields)


def convert(model, name, source, dtype, **quantization):
    return model.add(name, [source], model.tensor(source.shape, dtype, **quantization))


def every_byte(dtype):
    return np.arange(256, dtype=np.uint8).view(dtype)


@pytest.mark.parametrize("function", FLOATS)
def test_floats(tier, function, rng):
    """Each result on its own must be close, however small it is beside the others."""
    sizes = np.concatenate([np.geomspace(1e-44, 3e38, 3000), rng.uniform(0, 100, 3000)])
    sizes = np.concatenate([sizes, rng.uniform(0, 4, 3000), [0, 0.5, 1, 6, np.inf, np.nan]])
    values = np.float32([*sizes, *-sizes])
    model = Model()
    built = model.build(apply(model, function, model.input(values.shape, "float32")))
    interpreter = accelerated(built, tier, threads=2, resolver=HOST_RESOLVER)
    assert not left_to_runtime(interpreter)
    (got,), (want,) = run(interpreter, [values]), run(reference(built), [values])
    if function in EXACT or "RELU" in function:
        np.testing.assert_array_equal(got, want)
    else:  # GELU's left tail cancels: there the reference's own tanh costs it up to 6e-7
        np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-6 if "GELU" in function else 2e-38)


@pytest.mark.parametrize(("function", "least"), [("LOGISTIC", 0), ("TANH", -1)])
@pytest.mark.parametrize("length", [1, 3, 1001])
def test_saturating_functions_reach_their_limits_and_never_pass_them(tier, function, least, length):
    model = Model()
    built = model.build(apply(model, function, model.input([length], "float32")))
    for start, stop, end in (18, 200, 1), (-110, -200, least), (19, -19, None):
        (got,) = check(built, tier, [np.linspace(start, stop, length, dtype=np.float32)])
        assert ((least <= got) & (got <= 1) if end is None else got == end).all()


@pytest.mark.parametrize(
    ("function", "dtype"),
    [*itertools.product(ANY_BYTES, ["uint8", "int8"]), *itertools.product(SIGNED_BYTES, ["int8"])],
)
def test_every_byte(function, dtype, rng):
    model, feed, outputs = Model(), [], []
    for case in range(60):
        before = random_quantization(
            rng, dtype, 2 ** rng.uniform(-8, -4 if function == "EXP" else 0)
        )
        after = random_quantization(rng, dtype, before["scale"] * 2 ** rng.uniform(-4, 3))
        if case % 10 == 0:
            after["scale"] = before["scale"] * 2 ** (case // 20)
        if case % 2:  # round ratios fall near ties, where the precision of a multiplier shows
            after["scale"] = before["scale"] / rng.choice([0.1, 0.3, 0.7, 1.1, 1.5, 2.5])
        if function == "LOGISTIC":
            after["scale"] = 1 / 256
        roots = function.endswith("SQRT")
        feed.append(
            np.maximum(every_byte(dtype), before["zero_point"] if roots else np.iinfo(dtype).min)
        )
        outputs.append(apply(model, function, model.input([256], dtype, **before), **after))
    check(model.build(*outputs), None, feed, resolver=HOST_RESOLVER)


@pytest.mark.parametrize("function", ["SQRT", "RSQRT"])
def test_the_root_of_a_negative_byte_raises(tier, function):
    model = Model()
    built = model.build(apply(model, function, model.input([100], "int8", 0.1, 5)))
    values = np.arange(5, 105, dtype=np.int8)
    check(built, tier, [values])
    values[-1] = 4
    with pytest.raises(RuntimeError, match="square root of a negative value"):
        run(accelerated(built, tier), [values])


@pytest.mark.parametrize("function", ["ROUND", "SIGN"])
def test_ties_and_the_signs_of_zeros(tier, function):
    ties = np.float32([*np.arange(-20, 21) / 2, -0.0, 2**23 - 0.5, 0.5 - 2**23])
    values = np.concatenate([ties, np.nextafter(ties, -1e9), np.nextafter(ties, 1e9)])
    model = Model()
    built = model.build(apply(model, function, model.input(values.shape, "float32")))
    (got,), (want,) = (
        check(built, tier, [values], resolver=HOST_RESOLVER),
        run(reference(built), [values]),
    )
    assert got.tobytes() == want.tobytes()


def test_integers(tier):
    model = Model()
    source, wide = (model.input([3, 41], dtype) for dtype in ("int32", "int64"))
    outputs = [apply(model, "ABS", source), *(apply(model, "NEG", t) for t in (source, wide))]
    check(model.build(*outputs), tier)


@needs_litert
def test_the_sign_of_integers(tier):
    model, values = Model(), np.int32([0, 1, -1, 77, 2**31 - 1, -(2**31)] * 7)
    source = model.input(values.shape, "int32")
    check(model.build(model.add("SIGN", [source], model.like(source), version=2)), tier, [values])


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_quantize_and_dequantize(tier, dtype, rng):
    model, feed, outputs = Model(), [], []
    for _ in range(10):
        quantization = random_quantization(rng, dtype)
        ties = np.float32(np.arange(-600, 601) / 2 * quantization["scale"])
        feed.append(np.stack([ties, np.nextafter(ties, -99), np.nextafter(ties, 99), ties * 1e4]))
        stored = convert(
            model, "QUANTIZE", model.input(feed[-1].shape, "float32"), dtype, **quantization
        )
        outputs += [stored, convert(model, "DEQUANTIZE", stored, "float32")]
    built = model.build(*outputs)
    np.testing.assert_array_equal(check(built, tier, feed), run(reference(built), feed))


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_quantize_with_a_clamp_after_it(tier, dtype):
    model, values = Model(), np.linspace(-20, 20, 301, dtype="float32")
    stored = convert(
        model, "QUANTIZE", model.input([301], "float32"), dtype, scale=0.1, zero_point=9
    )
    check(model.build(apply(model, "RELU6", stored)), tier, [values])


def test_quantize_at_each_length_around_its_pipelines_depth(tier):
    model, quantization = Model(), {"scale": 0.013, "zero_point": -3}
    sources = [model.input([length], "float32") for length in range(31, 232, 11)]
    stored = [convert(model, "QUANTIZE", source, "int8", **quantization) for source in sources]
    check(model.build(*stored), tier)


def test_quantize_saturates(tier):
    model, values = Model(), np.float32([np.inf, 1e30, -1e30, -np.inf, np.nan] * 20)
    built = model.build(
        convert(model, "QUANTIZE", model.input([100], "float32"), "int8", scale=0.1)
    )
    assert run(accelerated(built, tier), [values])[0].tolist() == [127, 127, -128, -128, -128] * 20


@pytest.mark.parametrize("before", ["uint8", "int8"])
@pytest.mark.parametrize("after", ["uint8", "int8"])
@pytest.mark.parametrize("fuse", [False, True])
def test_requantize(before, after, fuse, rng):
    model, outputs = Model(), []
    source = model.input([256], before, **random_quantization(rng, before))
    for ratio in [1, 1, 2, 0.5, *2 ** rng.uniform(-6, 6, 20)]:
        quantization = random_quantization(rng, after) | {"scale": source.scale * ratio}
        outputs.append(convert(model, "QUANTIZE", source, after, **quantization))
    check(model.build(*outputs), None, [every_byte(before)], disable_fusion=not fuse)


CAST_TYPES = ["float32", "uint8", "int8", "int16", "int32", "int64", "bool"]


@pytest.mark.parametrize("dtype", CAST_TYPES)
def test_cast(tier, dtype, rng):
    values = (rng.standard_normal(300) * 2.0 ** rng.integers(-1, 40, 300)).astype("int64")
    values = values.astype(dtype)
    if dtype == "float32":
        edges = [np.nan, np.inf, -np.inf, 2.0**31, -(2.0**31), 2.0**63, 127.9, -128.9, 255.5, -0.9]
        values = np.float32([*values / 4, *edges])
    model = Model()
    source = model.input(values.shape, dtype)
    targets = CAST_TYPES if dtype == "float32" else ["float32", "int8", "int32", "bool"]
    built = model.build(*(convert(model, "CAST", source, target) for target in targets))
    for got, want in zip(check(built, tier, [values]), run(reference(built), [values])):
        np.testing.assert_array_equal(got, want)


def test_a_cast_from_complex_takes_the_real_part(tier, rng):
    model, values = Model(), np.float32(rng.integers(-9, 9, (3, 2 * 67)) / 2).view("complex64")
    source = model.input(values.shape, "complex64")
    outputs = [convert(model, "CAST", source, target) for target in ("float32", "int32", "bool")]
    np.testing.assert_array_equal(check(model.build(*outputs), tier, [values])[0], values.real)


@needs_litert
def test_a_cast_of_float16_weights_is_folded(rng):
    model = Model()
    weights = convert(
        model, "CAST", model.constant(random_values(rng, (9, 20), "float16")), "float32"
    )
    source = model.input((3, 20), "float32")
    built = model.build(
        model.add("FULLY_CONNECTED", [source, weights], model.like(source), "FullyConnected")
    )
    check(built)
    assert len(steps_of(built)) == 1


@needs_litert
def test_a_cast_of_float16_data_is_declined():
    model = Model()
    check(
        model.build(convert(model, "CAST", model.input([5], "float16"), "float32")),
        declined=["CAST"],
    )


@pytest.mark.parametrize("stored", ["float16", "int8", "int8 per channel"])
def test_dequantized_constants_as_filter_and_bias(tier, stored, rng):
    model, operands = Model(), []
    for shape in [(6, 3, 3, 4), (6,)]:
        quantization = {} if stored == "float16" else random_quantization(rng, "int8")
        if stored.endswith("channel"):
            quantization = {"scale": rng.uniform(0.01, 1, 6), "zero_point": rng.integers(-9, 9, 6)}
        weights = model.constant(random_values(rng, shape, stored.split()[0]), **quantization)
        operands.append(convert(model, "DEQUANTIZE", weights, "float32"))
    source = model.input([1, 5, 5, 4], "float32")
    output = model.tensor([1, 5, 5, 6], "float32")
    model.add("CONV_2D", [source, *operands], output, "Conv2D", strideH=1, strideW=1)
    check(model.build(output), tier)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("shape", [(1, 9, 9, 3), (1, 9, 9, 37), (1, 1, 2, 1001)])
def test_in_place_as_an_epilogue(tier, dtype, shape, rng):
    """None of these gives the same result twice over, so an overlapping store would show."""
    model = Model()
    source = model.input(shape, dtype, **random_quantization(rng, dtype))
    value = layers.conv(model, rng, source, shape[-1])
    for name, options in [("SUB", "Sub"), ("MUL", "Mul")]:
        result = model.like(value, **random_quantization(rng, dtype, 0.3))
        value = model.add(name, [source, value], result, options)
    check(model.build(apply(model, "RELU6", value)), tier, threads=3)


def test_a_chain_that_changes_type_in_place(tier, rng):
    model = Model()
    source = model.input([1, 9, 9, 8], "float32")
    integers = convert(model, "CAST", layers.conv(model, rng, source, 8), "int32")
    check(model.build(apply(model, "SQUARE", convert(model, "CAST", integers, "float32"))), tier)


@pytest.mark.parametrize(
    "shapes", [((40, 40, 6), (6,)), ((3, 1), (3, 30000)), ((500, 33), (500, 1))]
)
def test_an_epilogue_after_a_broadcast(tier, shapes):
    model = Model()
    first, second = (model.input(shape, "float32") for shape in shapes)
    difference = model.add("SUB", [first, second], model.like(first), "Sub")
    clamped = apply(model, "RELU_N1_TO_1", difference)
    check(model.build(apply(model, "RELU", apply(model, "NEG", clamped))), tier, threads=4)
