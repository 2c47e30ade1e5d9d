"""Test CONV_2D, DEPTHWISE_CONV_2D, TRANSPOSE_CONV and CONV_3D on float32 and 8-bit tensors."""

import layers
import numpy as np
import pytest
from machines import pose_as_small_machine
from models import SAME, VALID, Model, random_quantization, random_values
from oracle import accelerated, assert_same, check, left_to_runtime, reference, run, steps_of

from tflite_accel.system import host

pytestmark = pytest.mark.every_tier  # The edges of tiles differ by tier.

TYPES = pytest.mark.parametrize("dtype", ["float32", "uint8", "int8"])
# These counts lie on and beside the edges of every tier's tiles.
CHANNELS = [1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 40, 65]


def image(rng, dtype, shape):
    model = Model()
    source = model.input(shape, dtype, **random_quantization(rng, dtype))
    return model, source, [random_values(rng, shape, dtype)]


def draw_window(rng):
    taps = rng.choice([1, 2, 3, 3, 5], 2).tolist()
    window = {
        "taps": taps,
        "stride": rng.choice([1, 1, 2, 3], 2),
        "dilation": rng.choice([1, 1, 1, 2, 3], 2),
        "padding": int(rng.choice([SAME, VALID])),
        "activation": int(rng.integers(4)),
    }
    smallest = (np.array(taps) - 1) * window["dilation"] * (window["padding"] == VALID) + 1
    return window, (rng.integers(1, 3), *(smallest + rng.integers(0, 14, 2)))


def draw_weight_settings(rng, inputs):
    """Return settings by which some weights are inputs, and some multipliers exceed 1."""
    return {"feed": inputs if rng.random() < 0.2 else None, "gain": rng.choice([1, 1, 1, 2000])}


@TYPES
@pytest.mark.parametrize("case", range(6))
def test_conv_2d(tier, dtype, case, rng):
    window, size = draw_window(rng)
    groups = int(rng.choice([1, 1, 1, 2, 3]))
    model, source, inputs = image(rng, dtype, (*size, groups * rng.choice(CHANNELS)))
    channels = groups * int(rng.choice(CHANNELS))
    output = layers.conv(
        model, rng, source, channels, groups=groups, **window, **draw_weight_settings(rng, inputs)
    )
    check(model.build(output), tier, inputs, threads=int(rng.choice([1, 3])))


@TYPES
@pytest.mark.parametrize("case", range(3))
def test_pointwise_conv(tier, dtype, case, rng):
    model, source, inputs = image(rng, dtype, (1, *rng.integers(1, 30, 2), rng.choice(CHANNELS)))
    output = layers.conv(model, rng, source, int(rng.choice(CHANNELS)), activation=case)
    check(model.build(output), tier, inputs, threads=case + 1)


@TYPES
@pytest.mark.parametrize("case", range(6))
def test_depthwise(tier, dtype, case, rng):
    window, size = draw_window(rng)
    model, source, inputs = image(rng, dtype, (*size, rng.choice(CHANNELS)))
    more = draw_weight_settings(rng, inputs) | {"multiplier": int(rng.choice([1, 1, 1, 2, 3]))}
    more["bias"] = dtype != "float32" or case % 2
    output = layers.depthwise(model, rng, source, **window, **more)
    check(model.build(output), tier, inputs, threads=int(rng.choice([1, 3])))


@TYPES
@pytest.mark.parametrize("case", range(3))
def test_transpose_conv(tier, dtype, case, rng):
    taps, stride = rng.integers(1, 6, 2), rng.integers(1, 4, 2)
    padding, batch = int(rng.choice([SAME, VALID])), rng.integers(1, 3)
    size = taps + rng.integers(0, 12, 2)
    small = -(-(size - (taps - 1) * (padding == VALID)) // stride)
    model, source, inputs = image(rng, dtype, (batch, *small, rng.choice(CHANNELS)))
    channels = int(rng.choice(CHANNELS))
    wanted = model.constant([batch, *size, channels], "int32")
    more = draw_weight_settings(rng, inputs) | {"bias": case > 0, "activation": case}
    output = layers.transpose_conv(
        model, rng, source, wanted, channels, taps, stride, padding, **more
    )
    check(model.build(output), tier, inputs, threads=case + 1)


@TYPES
@pytest.mark.parametrize(
    ("small", "taps", "stride", "padding", "gemm_count"),
    [
        ((5, 1), (12, 1), (4, 1), VALID, 1),
        ((1, 7), (1, 6), (1, 2), SAME, 1),
        ((3, 4), (3, 2), (2, 2), SAME, 2),
        ((1, 7), (1, 4), (1, 2), SAME, 2),  # the padding is half a stride
    ],
)
def test_phases_that_read_the_same_pixels_share_a_gemm(
    tier, dtype, small, taps, stride, padding, gemm_count, rng
):
    size = np.multiply(small, stride) + np.subtract(taps, stride) * (padding == VALID)
    model, source, inputs = image(rng, dtype, (2, *small, 8))
    wanted = model.constant([2, *size, 3], "int32")
    output = layers.transpose_conv(model, rng, source, wanted, 3, taps, stride, padding)
    built = model.build(model.add("RELU", [output], model.like(output)))
    check(built, tier, inputs, threads=2)
    assert sum("gemm" in step.kind for step in steps_of(built, tier, threads=2)) == gemm_count


@pytest.mark.parametrize("case", range(4))
def test_conv_3d(tier, case, rng):
    taps, strides, dilations = rng.integers(1, 4, 3), rng.integers(1, 3, 3), rng.integers(1, 3, 3)
    size = (taps - 1) * dilations + rng.integers(1, 6, 3)
    model, source, inputs = image(rng, "float32", (2, *size, rng.choice(CHANNELS[:8])))
    shape = (*taps, source.shape[4], rng.choice(CHANNELS))
    weights, bias, output = layers.weighted(
        model, rng, source, shape, 4, feed=inputs if case == 3 else None
    )
    fields = {f"stride{axis}": int(n) for axis, n in zip("DHW", strides)}
    fields |= {f"dilation{axis}Factor": int(n) for axis, n in zip("DHW", dilations)}
    model.add(
        "CONV_3D",
        [source, weights, bias],
        output,
        "Conv3D",
        padding=case % 2,
        fusedActivationFunction=case,
        **fields,
    )
    check(model.build(output), tier, inputs, threads=case + 1)


@TYPES
def test_grouped_conv(tier, dtype, rng):
    model, source, inputs = image(rng, dtype, (1, 4, 4, 4))
    check(model.build(layers.conv(model, rng, source, 4, (3, 3), groups=2)), tier, inputs)


@TYPES
def test_depthwise_on_one_channel_with_multiplier_32(tier, dtype, rng):
    model, source, inputs = image(rng, dtype, (1, 9, 8, 1))
    check(model.build(layers.depthwise(model, rng, source, multiplier=32)), tier, inputs)


@pytest.mark.parametrize("taps", [(1, 31), (9, 9), (1, 70)])
def test_depthwise_with_a_large_filter(tier, taps, rng):
    model, source, inputs = image(rng, "int8", (1, 10, 40, 8))
    check(model.build(layers.depthwise(model, rng, source, taps)), tier, inputs)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize(
    ("taps", "stride", "dilation"),
    [
        ((3, 3), 1, 1),
        ((3, 3), 2, 1),
        ((3, 3), 1, 2),
        ((2, 3), (1, 3), 1),
        ((3, 2), (2, 1), 1),
        ((1, 1), 1, 1),
    ],
)
def test_depthwise_with_a_small_filter(tier, dtype, taps, stride, dilation, rng):
    """On Arm the filter slides along a row. These widths end at each point of the unrolled loop."""
    model, inputs, outputs = Model(), [], []
    quantization = random_quantization(rng, dtype)
    for height, width, channels in (1, 1, 8), (2, 2, 9), (5, 3, 16), (4, 4, 23), (3, 8, 8):
        shape = (2, height, width, channels)
        source = model.input(shape, dtype, **quantization)
        inputs.append(random_values(rng, shape, dtype))
        outputs.append(layers.depthwise(model, rng, source, taps, stride, dilation))
    check(model.build(*outputs), tier, inputs)


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize("stride", [1, 2])
def test_uint8_depthwise_with_an_odd_height(tier, threads, stride, rng):
    model, source, inputs = image(rng, "uint8", (1, 75, 38, 32))
    check(
        model.build(layers.depthwise(model, rng, source, stride=stride)),
        tier,
        inputs,
        threads=threads,
    )


@TYPES
@pytest.mark.parametrize("bias", [False, True])
def test_transpose_conv_with_a_larger_output_than_it_fills(tier, dtype, bias, rng):
    model, source, inputs = image(rng, dtype, (1, 2, 2, 3))
    wanted = model.constant([1, 6, 6, 2], "int32")
    output = layers.transpose_conv(model, rng, source, wanted, 2, (3, 3), 2, VALID, bias=bias)
    check(model.build(output), tier, inputs)


def test_transpose_conv_whose_output_shape_arrives_at_run_time(tier, rng):
    model, source, inputs = image(rng, "float32", (1, 2, 2, 3))
    wanted = model.input([4], "int32")
    built = model.build(layers.transpose_conv(model, rng, source, wanted, 2, (3, 3), 2, VALID))
    interpreter = accelerated(built, tier)
    assert left_to_runtime(interpreter) == []
    for size in [(6, 6), (5, 6), (6, 5), (6, 6)]:
        with_shape = [*inputs, np.array([1, *size, 2], np.int32)]
        assert_same(run(interpreter, with_shape), run(reference(built), with_shape))
    with pytest.raises(RuntimeError, match=r"node 0 \(TRANSPOSE_CONV\).*\[1, 9, 9, 2\]"):
        run(interpreter, [*inputs, np.array([1, 9, 9, 2], np.int32)])


@TYPES
def test_conv_without_a_bias_runs_as_with_zeros(tier, dtype, rng):
    """The runtime fails to prepare such a node."""
    model, source, inputs = image(rng, dtype, (1, 5, 5, 3))
    model.output(layers.conv(model, rng, source, 8, (3, 3)))
    model.model.buffers[-1].data = np.zeros(8 * 4, np.uint8)
    want = run(reference(model.build()), inputs)
    model.raw.operators[0].inputs[2] = -1
    assert_same(run(accelerated(model.build(), tier), inputs), want)


@TYPES
@pytest.mark.parametrize("filter_arrives", [False, True])
def test_conv_of_a_constant(tier, dtype, filter_arrives, rng):
    model, inputs = Model(), []
    source = model.constant(
        random_values(rng, (1, 5, 5, 3), dtype), **random_quantization(rng, dtype)
    )
    output = layers.conv(model, rng, source, 8, (3, 3), feed=inputs if filter_arrives else None)
    check(model.build(output), tier, inputs)


@pytest.mark.parametrize("layer", [layers.conv, layers.depthwise])
def test_the_most_negative_weights_and_inputs_do_not_overflow(tier, layer, rng):
    model, source, _ = image(rng, "int8", (1, 6, 6, 16))
    channels = [16] if layer is layers.conv else []
    output = layer(model, rng, source, *channels, taps=(3, 3), gain=0.02)
    model.model.buffers[1].data = np.full_like(model.model.buffers[1].data, 0x80)
    check(model.build(output), tier, [np.full(source.shape, -128, np.int8)])


@pytest.mark.parametrize("activation", [0, 1])
@pytest.mark.parametrize("multiplier", [2, 1, 1 / 2, 1 / 4, 3 / 16, 1 / 32, 2**-31, 2**-40])
def test_ties_round_as_the_reference_does(tier, multiplier, activation):
    model = Model()
    source = model.input((1, 16, 16, 1), "int8", 1.0)
    weights = model.constant(np.arange(-8, 8).reshape(16, 1, 1, 1), "int8", [multiplier] * 16)
    sums = np.linspace(-(2**31) + 2000, 2**31 - 2000, 16) if multiplier < 1e-6 else np.arange(16)
    bias = model.constant(sums, "int32", [multiplier] * 16)
    output = model.like(source, zero_point=-3)
    model.add(
        "CONV_2D",
        [source, weights, bias],
        output,
        "Conv2D",
        strideW=1,
        strideH=1,
        fusedActivationFunction=activation,
    )
    check(model.build(output), tier, [np.arange(256).astype(np.int8).reshape(source.shape)])


def test_a_fused_tanh_is_declined(rng):
    model, source, inputs = image(rng, "float32", (1, 4, 4, 3))
    output = layers.conv(model, rng, source, 4, activation=4)
    check(model.build(output), inputs=inputs, declined=["CONV_2D"])


@TYPES
@pytest.mark.parametrize("is_depthwise", [False, True])
@pytest.mark.parametrize("case", range(3))
def test_one_long_row(tier, dtype, is_depthwise, case, rng):
    """The row outgrows the level 1 cache, so it is cut into strips, which threads share."""
    stride, dilation = [(1, 1), (2, 1), (1, 3)][case]
    window = {"taps": (1, int(rng.choice([2, 3, 3, 5]))), "stride": stride, "dilation": dilation}
    window |= {"padding": int(rng.choice([SAME, SAME, VALID])), "activation": case}
    model, source, inputs = image(rng, dtype, (2, 1, rng.integers(1100, 1200), 67))
    if is_depthwise:
        output = layers.depthwise(model, rng, source, **window)
    else:
        output = layers.conv(model, rng, source, int(rng.choice([2, 9])), **window)
    check(model.build(output), tier, inputs, threads=3)


@pytest.mark.tiers(where=lambda tier: tier.is_arm)
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("size", "taps"), [((1, 301), (1, 5)), ((17, 19), (3, 3))])
def test_a_layer_that_outgrows_the_caches_goes_pixel_by_pixel(monkeypatch, size, taps, stride, rng):
    monkeypatch.setattr(host, "in_order", lambda: False)
    pose_as_small_machine(monkeypatch, level2_bytes=16 << 10, level3_bytes=0)
    model, source, inputs = image(rng, "float32", (1, *size, 48))
    built = model.build(layers.depthwise(model, rng, source, taps, stride))
    check(built, inputs=inputs, threads=2)
    kernels = str(steps_of(built)[0].kernels)
    assert "pixels=1," in kernels
    if size[0] == 1:  # A single row also reads whole cache lines.
        assert "pixels=1, width=16" in kernels


@TYPES
@pytest.mark.parametrize(("shape", "stride"), [((7, 7), 1), ((3, 20), 1), ((9, 8), 2), ((1, 1), 1)])
def test_depthwise_dilation_beyond_the_image(tier, dtype, shape, stride, rng):
    model, source, inputs = image(rng, dtype, (2, *shape, 17))
    output = layers.depthwise(model, rng, source, taps=(4, 5), stride=stride, dilation=8)
    check(model.build(output), tier, inputs)


@pytest.mark.parametrize("kind", ["float32", "uint8", "int8", "int16", "hybrid"])
@pytest.mark.parametrize("case", range(3))
def test_conv_2d_with_taps_beyond_the_image(tier, kind, case, rng):
    groups = int(rng.choice([1, 1, 2]))
    shape = (rng.integers(1, 3), *rng.choice([1, 2, 3, 9], 2), groups * rng.choice([3, 16, 17]))
    model, source, inputs = image(rng, "float32" if kind == "hybrid" else kind, shape)
    window = {
        "taps": rng.choice([2, 3, 5, 7], 2).tolist(),
        "stride": rng.choice([1, 1, 2, 3], 2),
        "dilation": rng.choice([1, 2, 8], 2),
    }
    more = {"compressed": "int8"} if kind == "hybrid" else {}
    channels = groups * int(rng.choice([1, 8, 17]))
    output = layers.conv(model, rng, source, channels, groups=groups, **window, **more)
    check(model.build(output), tier, inputs, threads=case + 1)


def test_a_dilation_beyond_the_image_leaves_one_tap(rng):
    model, source, _ = image(rng, "float32", (1, 7, 7, 16))
    (step,) = steps_of(model.build(layers.conv(model, rng, source, 8, (3, 3), dilation=8)))
    assert step.macs == 7 * 7 * 16 * 8
