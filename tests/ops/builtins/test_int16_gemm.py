"""Test convolutions and matmuls of int16 activations, whose sums may exceed 32 bits."""

import re

import layers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from machines import pose_as_small_machine
from models import VALID, Model
from oracle import (
    accelerated,
    assert_same,
    check,
    left_to_runtime,
    needs_litert,
    reference,
    run,
    steps_of,
)
from variants import variants_for

from tflite_accel.ops.codegen.compiler import compile_assembly
from tflite_accel.system import host

pytestmark = pytest.mark.every_tier  # The edges of tiles differ by tier.

LOW, HIGH = -32768, 32767


def random_int16(rng, shape):
    """Return values from the whole range, in which both limits are common."""
    return np.clip(rng.integers(LOW - 2000, HIGH + 2000, shape), LOW, HIGH).astype("int16")


def _transposed(taps):
    def build(model, rng, source, **more):
        wanted = model.constant([1, 10, 12, 8], "int32")
        return layers.transpose_conv(model, rng, source, wanted, 8, taps, 2, **more)

    return build


def _layer(function, *arguments, **settings):
    return lambda model, rng, source, **more: function(
        model, rng, source, *arguments, **settings, **more
    )


IMAGE = (1, 5, 6, 8)
# By name: the input's shape, the layer, and its further settings.
LAYERS = {
    "pointwise": ((2, 5, 6, 21), _layer(layers.conv, 19), {"activation": 1}),
    "first_layer": ((1, 9, 9, 3), _layer(layers.conv, 24, (3, 3), stride=2), {}),
    "grouped": (IMAGE, _layer(layers.conv, 16, (2, 3), dilation=2, groups=2), {}),
    "int32_bias": (IMAGE, _layer(layers.conv, 8), {"bias_type": "int32", "activation": 3}),
    "depthwise": ((1, 7, 6, 19), layers.depthwise, {"activation": 1}),
    "depthwise_fed": (IMAGE, _layer(layers.depthwise, stride=2, multiplier=2), {"feed": True}),
    "transposed": (IMAGE, _transposed((2, 2)), {"bias": False}),
    "transposed_in_32_bits": (IMAGE, _transposed((2, 2)), {"bias": False, "bias_type": "int32"}),
    "one_row": ((1, 75), _layer(layers.fully_connected, 21), {"per_channel": False}),
    "int4": ((2, 32), _layer(layers.fully_connected, 8), {"compressed": "int4"}),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=needs_litert if name.endswith("32_bits") else ()) for name in LAYERS],
)
def test_layer(tier, name, rng):
    model, (shape, layer, settings) = Model(), LAYERS[name]
    inputs = [random_int16(rng, shape)]
    settings = settings | {"feed": inputs} if "feed" in settings else settings
    output = layer(model, rng, model.input(shape, "int16", 0.0001), **settings)
    (got,) = check(model.build(output), tier, inputs, threads=2)
    assert len(np.unique(got)) > 8


def extreme_layer(name, shape, weights, bias, multiplier, rng, **fields):
    """Return a model whose first two channels have extreme weights, and extreme inputs for it."""
    model, values = Model(), rng.integers(-128, 128, weights)
    channels = np.moveaxis(values, 3 if name == "DEPTHWISE_CONV_2D" else 0, 0)
    channels[0], channels[1] = 127, -128
    operands = [
        model.input(shape, "int16", 1.0),
        model.constant(values, "int8", multiplier),
        model.constant(bias, scale=multiplier),
    ]
    inputs = random_int16(rng, shape)
    inputs[0], inputs[1] = HIGH, LOW
    output = model.add(name, operands, model.like(operands[0]), **fields)
    return model.build(output), [inputs]


WINDOW = {"strideW": 1, "strideH": 1, "padding": VALID}
HUGE_BIAS = np.array([0, 5, 2**33, -(2**33) - 77, 2**31, -(2**31) - 1, 2**35, 3], "int64")


@pytest.mark.parametrize("depth", [512, 1024, 140_000])
def test_deep_sums_do_not_overflow(tier, depth, rng):
    model, inputs = extreme_layer(
        "FULLY_CONNECTED",
        (4, depth),
        (8, depth),
        HUGE_BIAS,
        0.007 / depth,
        rng,
        options="FullyConnected",
    )
    (got,) = check(model, tier, inputs)
    assert 29_000 < got[0, 0] < 30_000 > got[1, 1] > 29_000


def test_the_segments_of_a_deep_window_add_up(tier, rng):
    model, inputs = extreme_layer(
        "CONV_2D", (3, 3, 4, 203), (8, 3, 3, 203), HUGE_BIAS, 9e-7, rng, options="Conv2D", **WINDOW
    )
    (got,) = check(model, tier, inputs)
    assert got[0, 0, 0, 0] == round(9 * 203 * 127 * HIGH * 9e-7)


@pytest.mark.parametrize(("taps", "multiplier"), [(3, 9e-7), (3, 0.9), (23, 9e-7)])
def test_depthwise_sums_beyond_32_bits(tier, taps, multiplier, rng):
    """With the large multiplier the results exceed 32 bits too, and wrap."""
    shapes, fields = ((3, taps, taps + 3, 8), (1, taps, taps, 8)), WINDOW | {"depthMultiplier": 1}
    model, inputs = extreme_layer(
        "DEPTHWISE_CONV_2D",
        *shapes,
        HUGE_BIAS,
        multiplier,
        rng,
        options="DepthwiseConv2D",
        **fields,
    )
    check(model, tier, inputs)


def test_results_beyond_32_bits_convert_as_in_the_runtime(tier, rng):
    model, inputs = extreme_layer(
        "FULLY_CONNECTED", (4, 512), (8, 512), HUGE_BIAS, 0.9, rng, options="FullyConnected"
    )
    check(model, tier, inputs)


def batch_matmul(left, right, multiplier, constant, **fields):
    model = Model()
    source = model.input(left.shape, "int16", 1.0)
    if constant:
        weights = model.constant(right, scale=multiplier)
    else:
        weights = model.input(right.shape, right.dtype, multiplier)
    output = model.add(
        "BATCH_MATMUL", [source, weights], model.like(source), "BatchMatMul", **fields
    )
    return model.build(output), [left] if constant else [left, right]


@pytest.mark.parametrize(
    ("dtype", "constant", "depth"),
    [("int8", True, 16), ("int8", False, 16), ("int16", True, 600), ("int16", False, 600)],
)
def test_batch_matmul(tier, dtype, constant, depth, rng):
    limits = np.iinfo(dtype)
    left = random_int16(rng, (2, 4, depth))
    right = rng.integers(limits.min, limits.max, (2, depth, 8)).astype(dtype)
    left[:, 0], right[..., 0], right[..., 1] = LOW, limits.min, limits.max
    model, inputs = batch_matmul(left, right, 0.9 / depth / limits.max, constant)
    (got,) = check(model, tier, inputs, threads=2)
    assert got[0, 0, 0] > 29_000 and got[0, 0, 1] < -29_000


@pytest.mark.parametrize("multiplier", [2**-4, 1 - 2**-17])
def test_ties_round_up_and_multipliers_have_15_bits(tier, multiplier):
    left = np.zeros((2, 4096, 16), "int16")
    left[..., 0] = np.arange(LOW, HIGH, 8).reshape(2, -1)
    model, inputs = batch_matmul(left, np.ones((2, 16, 8), "int8"), multiplier, constant=True)
    check(model, tier, inputs)


@needs_litert
@pytest.mark.parametrize(
    ("accumulator_type", "version"), [("FLOAT32", 7), ("INT32", 11), ("INT32", 7)]
)
def test_without_a_bias_the_options_say_whether_sums_wrap(tier, accumulator_type, version):
    """FLOAT32 is the schema's default."""
    model = Model()
    source = model.input((4, 1024), "int16", 1.0)
    operands = [source, model.constant(np.full((8, 1024), 127), "int8", 3e-6), None]
    fields = {"quantizedBiasType": getattr(schema.TensorType, accumulator_type)}
    output = model.like(source)
    model.add("FULLY_CONNECTED", operands, output, "FullyConnected", version, **fields)
    declined = ["FULLY_CONNECTED"] if (accumulator_type, version) == ("INT32", 7) else []
    (got,) = check(model.build(output), tier, [np.full(source.shape, HIGH, "int16")], declined)
    assert (got < 0).all() == (accumulator_type == "INT32")


def test_wide_results_in_part_of_a_vector(tier, rng):
    """LLVM has aborted on this tile for AVX-512."""
    model = Model()
    source = model.input((1, 1, 7, 2), "int16", 0.0001)
    check(model.build(layers.conv(model, rng, source, 35, gain=300)), tier)


def test_fused_padding_post_ops_and_depth_first_tiling(tier, rng, monkeypatch):
    pose_as_small_machine(monkeypatch, level2_bytes=16 << 10)
    model = Model()
    source = model.input((1, 40, 24, 8), "int16", 0.0001)
    wide, border = layers.conv(model, rng, source, 16), [[0, 0], [1, 1], [1, 1], [0, 0]]
    padded = model.add("PAD", [wide, model.constant(border, "int32")], model.like(wide))
    projected = layers.conv(model, rng, layers.depthwise(model, rng, padded, padding=VALID), 8)
    built = model.build(model.add("ADD", [projected, source], model.like(projected), "Add"))
    check(built, tier, threads=2)
    (group,) = steps_of(built, tier, threads=2)[-1:]
    assert group.kind.count(">") == 2 and "+" in group.kind


@pytest.mark.native
@pytest.mark.parametrize(("name", "multiply"), [("dotprod", "sdot"), ("i8mm", "usmmla")])
def test_arm_multiplies_by_bytes_in_registers(name, multiply, rng):
    model, tier = Model(), next(tier for tier in host.TIERS if tier.name == name)
    built = model.build(layers.conv(model, rng, model.input((1, 4, 6, 64), "int16", 0.0001), 24))
    text = "".join(map(compile_assembly, variants_for(built, tier)))
    loop = max(re.split(r"^\.LBB|\tb\.", text, flags=re.MULTILINE), key=lambda b: b.count(multiply))
    assert multiply in loop and not re.search(r"q\d+.*\[sp", loop)


def test_a_variable_depth_may_grow_past_32_bits(tier, rng):
    model, _ = batch_matmul(
        random_int16(rng, (1, 8)), random_int16(rng, (8, 8)), 3e-8, constant=False
    )
    interpreter = accelerated(model, tier)
    for depth in (8, 150, 599):
        inputs = [np.full((1, depth), LOW, "int16"), np.full((depth, 8), HIGH, "int16")]
        assert_same(run(interpreter, inputs), run(reference(model), inputs))
    assert left_to_runtime(interpreter) == []


def test_one_filter_serves_int8_and_int16_inputs(tier, rng):
    model = Model()
    weights = model.constant(rng.integers(-127, 128, (21, 75)), "int8", 0.001)
    sources = [model.input((1, 75), dtype, 0.1) for dtype in ("int8", "int16")]
    outputs = [
        model.add("FULLY_CONNECTED", [source, weights, None], model.like(source), "FullyConnected")
        for source in sources
    ]
    check(model.build(*outputs), tier)


@pytest.mark.native
@pytest.mark.parametrize(
    "weights", [{"dtype": "int8", "zero_point": 3}, {"dtype": "int16"}, {"scale": 1e4}]
)
def test_what_is_left_to_the_runtime(weights):
    model = Model()
    source = model.input((1, 4), "int16", 1.0)
    filters = model.constant(np.ones((2, 4)), **{"dtype": "int8", "scale": 0.01} | weights)
    output = model.like(source, (1, 2))
    model.add("FULLY_CONNECTED", [source, filters, None], output, "FullyConnected")
    assert left_to_runtime(accelerated(model.build(output))) == ["FULLY_CONNECTED"]
