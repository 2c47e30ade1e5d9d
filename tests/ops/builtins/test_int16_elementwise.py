"""Test the elementwise operators on quantized int16. Unary ones get all 65536 values."""

import numpy as np
import pytest
from models import Model, random_values
from oracle import TIERS, accelerated, check, left_to_runtime, reference, run, steps_of

HOST_RESOLVER = "BUILTIN_WITHOUT_DEFAULT_DELEGATES"
EVERY_INT16 = np.arange(-(2**15), 2**15).astype(np.int16)
EDGES = np.int16([-32768, -32767, -256, -3, -2, -1, 0, 1, 2, 3, 255, 16384, 32767])
# A builtin's name, then its options table and fields.
FUNCTIONS = {
    "GELU": ("GELU", "Gelu", {"approximate": False}),
    "GELU by tanh": ("GELU", "Gelu", {"approximate": True}),
    "LEAKY_RELU": ("LEAKY_RELU", "LeakyRelu", {"alpha": 0.2}),
    "LEAKY_RELU negative": ("LEAKY_RELU", "LeakyRelu", {"alpha": -1.5}),
}


def unary(model, function, source, scale, zero_point=0):
    name, options, fields = FUNCTIONS.get(function, (function, None, {}))
    output = model.like(source, scale=scale, zero_point=zero_point)
    return model.add(name, [source], output, options, **fields)


def binary(model, name, first, second, scale, activation=0, dtype="int16", zero_point=0, **fields):
    output = model.tensor([1], dtype, scale, zero_point)
    fields["fusedActivationFunction"] = activation
    return model.add(name, [first, second], output, name.title(), **fields)


def pairs(rng, count=4000):
    """Return two operands: every pair of edge values, and then values of every magnitude."""
    drawn = random_values(rng, (2, count), "int16") >> rng.integers(0, 15, (2, count), "int16")
    return list(np.hstack([np.reshape(np.meshgrid(EDGES, EDGES), (2, -1)), drawn]))


@pytest.mark.parametrize("function", ["LOGISTIC", "TANH"])
def test_sigmoids(tier, function, rng):
    model = Model()
    scales = [2**-13, 2**-12, 1.0005 * 2**-12, 2**-11, 2**-10, 2, *2 ** rng.uniform(-24, -4, 8)]
    if tier == TIERS[0]:
        scales += [3, 16, 977.3]  # The reference's products overflow for the last two.
    outputs = [unary(model, function, model.input([2**16], "int16", s), 2**-15) for s in scales]
    check(model.build(*outputs), tier, [EVERY_INT16] * len(scales))


@pytest.mark.parametrize(
    "function", [*FUNCTIONS, "RELU", "RELU6", "ABS", "EXP", "LOG", "RSQRT", "SQRT"]
)
def test_every_int16(function, rng):
    model, outputs = Model(), []
    for case in range(12):
        before = 2 ** rng.uniform(-15, -8)
        after = before * ([1, 2, 1 / 0.3, 1 / 1.5][case] if case < 4 else 2 ** rng.uniform(-3, 3))
        zeros = rng.integers(-9999, 9999, 2) * ("GELU" in function and case % 2)
        source = model.input([2**16], "int16", before, zeros[0])
        outputs.append(unary(model, function, source, after, zeros[1]))
    values = np.maximum(EVERY_INT16, 0) if "SQRT" in function else EVERY_INT16
    check(model.build(*outputs), None, [values] * len(outputs), resolver=HOST_RESOLVER)


def test_each_tier_interpolates_and_rescales(tier, rng):
    model = Model()
    source, other = (model.input([2**16], "int16", scale) for scale in (2e-4, 3e-4))
    outputs = unary(model, "EXP", source, 0.01), binary(model, "ADD", source, other, 4e-4)
    check(model.build(*outputs), tier, [EVERY_INT16, rng.permutation(EVERY_INT16)])


@pytest.mark.parametrize("length", [3, 7])
def test_piecewise_linear_tables_on_less_than_a_vector(length):
    model = Model()
    source = model.input([length], "int16", 1e-4)
    check(model.build(unary(model, "TANH", source, 2**-15)))


@pytest.mark.parametrize("function", ["SQRT", "RSQRT"])
def test_the_root_of_a_negative_value_raises(function):
    model = Model()
    built = model.build(unary(model, function, model.input([2**16], "int16", 0.1), 0.1))
    with pytest.raises(RuntimeError, match="square root of a negative value"):
        run(accelerated(built, resolver=HOST_RESOLVER), [np.maximum(EVERY_INT16, -1)])


def test_swish_is_fused_into_one_step(rng):
    model, outputs = Model(), []
    for case in range(8):
        scale = 2 ** rng.uniform(-14, -9)
        source = model.input([2**16], "int16", scale)
        negated = unary(model, "NEG", source, scale)
        operands = [negated, unary(model, "LOGISTIC", negated, 2**-15)][:: 1 if case % 2 else -1]
        outputs.append(binary(model, "MUL", *operands, scale * rng.uniform(0.3, 2), case % 4))
    built = model.build(*outputs)
    check(built, None, [EVERY_INT16] * len(outputs), threads=2)
    assert [step.kind for step in steps_of(built)] == ["negate + quantized swish"] * len(outputs)


def test_a_gate_that_is_read_again_stays():
    model = Model()
    source, other = (model.input([2**16], "int16", 3e-4) for _ in range(2))
    gates = [unary(model, "LOGISTIC", source, 2**-15) for _ in range(2)]
    products = [binary(model, "MUL", *pair, 2e-4) for pair in zip((source, other), gates)]
    check(model.build(gates[0], *products))


@pytest.mark.parametrize("name", ["ADD", "SUB", "MUL", "DIV"])
def test_arithmetic(name, rng):
    model, feed, outputs = Model(), [], []
    for case in range(24):
        scales = 2 ** rng.uniform(-15, -9, 3) if case > 3 else 2.0 ** rng.integers(-12, -10, 3)
        scales[2] *= 2.0 ** -(12 * (name == "MUL" and case % 8 == 0))
        feed += pairs(rng)
        feed[-1] = np.where(feed[-1] == 0, np.int16(name == "DIV"), feed[-1])
        operands = [model.input(feed[-1].shape, "int16", scale) for scale in scales[:2]]
        fields = {"potScaleInt16": case > 12} if name in ("ADD", "SUB") else {}
        outputs.append(
            binary(model, name, *operands, scales[2], 0 if name == "DIV" else case % 4, **fields)
        )
    check(model.build(*outputs), None, feed)


@pytest.mark.parametrize("name", ["ADD", "SUB"])
def test_sums_on_powers_of_two(name, rng):
    model, feed, outputs = Model(), [], []
    for case, shift in enumerate([0, 1, 1, 2, 5, 9, 14, 14]):
        feed += pairs(rng)
        scales = [2**-11, 1.0004 * 2 ** (-11 - shift)][:: 1 if case % 2 else -1]
        operands = [model.input(feed[-1].shape, "int16", scale) for scale in scales]
        outputs.append(
            binary(model, name, *operands, 2**-11, case % 4 * (name == "ADD"), potScaleInt16=True)
        )
    check(model.build(*outputs), None, feed)


def test_broadcasts(rng):
    model = Model()
    source = model.input((9, 5, 70), "int16", 1e-4)
    bias = model.constant(random_values(rng, 70, "int16"), scale=3e-5)
    gains = model.input((9, 5, 1), "int16", 1e-4)
    total = binary(model, "SUB", bias, source, 2e-4)
    check(model.build(binary(model, "MUL", total, gains, 4e-4)), threads=2)


def test_a_multiplication_with_a_uint8_output(rng):
    model, feed = Model(), pairs(rng)
    operands = [model.input(values.shape, "int16", 2**-15) for values in feed]
    output = binary(model, "MUL", *operands, 2**-7, 0, "uint8", 128)
    check(model.build(output), None, feed)


def test_prelu(rng):
    model, outputs = Model(), []
    source = model.input((256, 256), "int16", 1e-4, 300)
    for scale in 2 ** rng.uniform(-15, -12, 4):
        slopes = model.constant(random_values(rng, 256, "int8"), scale=0.01, zero_point=-5)
        outputs.append(model.add("PRELU", [source, slopes], model.like(source, scale=scale)))
    check(model.build(*outputs), None, [rng.permutation(EVERY_INT16).reshape(source.shape)])


@pytest.mark.parametrize("scale", [None, 0.01])
def test_on_stored_values(scale, rng):
    model, feed = Model(), pairs(rng)
    first, second = (model.input(values.shape, "int16", scale) for values in feed)
    outputs = [model.add(n, [first, second], model.like(first)) for n in ("MAXIMUM", "MINIMUM")]
    outputs += [unary(model, name, first, scale) for name in ("NEG", "ABS")]
    less = model.add("LESS", [first, second], model.tensor([1], "bool"))
    outputs.append(model.add("SELECT", [less, first, second], model.like(first)))
    outputs += [binary(model, n, first, second, scale, a) for n in ("ADD", "MUL") for a in (0, 3)]
    check(model.build(*outputs), None, feed)


@pytest.mark.parametrize(
    "types",
    ["int16 int16", "int16 int8", "int16 int32", "int8 int16", "int32 int16"],
)
def test_requantize(types, rng):
    (before, after), model, outputs = types.split(), Model(), []
    zeros = [rng.integers(1, 100) * (before != after) for _ in range(2)]
    source = model.input([2**16], before, 0.001, zeros[0])
    for ratio in [1, 2, 0.5, 1 / 0.3, *2 ** rng.uniform(-6, 10, 8)]:
        output = model.tensor(source.shape, after, source.scale * ratio, zeros[1])
        outputs.append(model.add("QUANTIZE", [source], output))
    values = EVERY_INT16.astype(before) * (201 if before == "int32" else 1)
    check(model.build(*outputs), None, [values])


def test_quantize_and_dequantize(rng):
    model, scale = Model(), rng.uniform(1e-4, 1e-3)
    ties = np.float32(np.arange(-70_000, 70_000) / 2 * scale)
    values = np.stack([ties, np.nextafter(ties, -99), np.nextafter(ties, 99), ties * 100])
    source = model.input(values.shape, "float32")
    stored = [
        model.add("QUANTIZE", [source], model.tensor([1], "int16", scale, z)) for z in (0, -999)
    ]
    built = model.build(*stored, model.add("DEQUANTIZE", stored[:1], model.like(source)))
    np.testing.assert_array_equal(check(built, None, [values]), run(reference(built), [values]))


@pytest.mark.parametrize(
    ("function", "before", "after"),
    [
        ("TANH", (1e-4, 3), (2**-15, 0)),
        ("TANH", (1e-4, 0), (2**-14, 0)),
        ("LOGISTIC", (1e6, 0), (2**-15, 0)),
        ("LOGISTIC", (None, 0), (2**-15, 0)),
        ("RELU", (1e-4, 0), (1e-4, 1)),
        ("HARD_SWISH", (1e-4, 0), (1e-4, 0)),
    ],
)
def test_what_the_runtime_refuses_or_overflows_on_is_declined(function, before, after):
    model = Model()
    built = model.build(unary(model, function, model.input([9], "int16", *before), *after))
    assert left_to_runtime(accelerated(built)) == [function]
