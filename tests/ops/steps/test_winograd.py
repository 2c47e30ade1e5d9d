import layers
import numpy as np
import pytest
from models import SAME, VALID, Model, random_quantization, random_values
from oracle import TIERS, accelerated, reference, run

from tflite_accel import Delegate, host

WITHOUT_DOT_PRODUCT = "neon", "avx2"


@pytest.fixture
def integer_tier(tier):
    if tier not in WITHOUT_DOT_PRODUCT:
        pytest.skip("its direct product is tested with the other convolutions")
    return tier


def convolution(rng, dtype, shape, channels, **more):
    model = Model()
    source = model.input(shape, dtype, **random_quantization(rng, dtype))
    return model, source, layers.conv(model, rng, source, channels, (3, 3), **more)


# One block, whose filter is sampled as it runs; several bands; and rows of several blocks.
SHAPES = (2, 11, 15, 35), (1, 45, 22, 35), (1, 8, 290, 35)


@pytest.mark.parametrize(("shape", "threads"), [*zip(SHAPES, (3, 2, 1))])
def test_floats(compare, shape, threads, rng):
    padding = VALID if threads == 1 else SAME
    model, _, output = convolution(rng, "float32", shape, 37, padding=padding, activation=1)
    inputs = [random_values(rng, shape, "float32")]
    assert compare(model.build(output), inputs, threads=threads) == ["winograd"]


@pytest.mark.parametrize("mean", [0, 10])
def test_deep_sums_with_a_large_mean_keep_their_accuracy(compare, mean, rng):
    model, source, output = convolution(rng, "float32", (1, 12, 12, 512), 32)
    inputs = [np.float32(rng.normal(mean, 1, source.shape))]
    assert compare(model.build(output), inputs) == ["winograd"]


def test_floats_are_direct_without_fast_math(compare, rng):
    model, source, output = convolution(rng, "float32", SHAPES[0], 32)
    inputs = [random_values(rng, source.shape, "float32")]
    assert compare(model.build(output), inputs, enable_fast_math=False) == ["im2col gemm"]


def test_a_residual_sum_and_its_clamp_happen_in_registers(compare, rng):
    model, source, output = convolution(rng, "float32", SHAPES[0], 35)
    output = model.add(
        "ADD", [output, source], model.like(source), "Add", fusedActivationFunction=3
    )
    inputs = [random_values(rng, source.shape, "float32")]
    assert compare(model.build(output), inputs) == ["winograd"]


@pytest.mark.parametrize(("dtype", "shape"), [*zip(("uint8", "int8", "int8"), SHAPES)])
def test_bytes_and_their_passes(compare, integer_tier, dtype, shape, rng):
    model, source, output = convolution(rng, dtype, shape, 35)
    output = model.add("ADD", [output, source], model.like(output), "Add")
    inputs = [random_values(rng, shape, dtype)]
    (kind,) = compare(model.build(output), inputs, threads=3)
    assert kind.startswith("winograd + ")


@pytest.mark.parametrize(("shape", "bias_type"), [*zip(SHAPES, ("int64", "int32", "int64"))])
def test_int16s_go_in_halves(compare, integer_tier, shape, bias_type, rng):
    shape = *shape[:3], 67
    model, _, output = convolution(rng, "int16", shape, 37, bias_type=bias_type)
    extremes = rng.choice([-32768, 32767, -1, 255], shape).astype(np.int16)
    inputs = [random_values(rng, shape, "int16")], [extremes]
    kinds = compare(model.build(output), *inputs, threads=2)
    assert kinds[-1] == "winograd" or integer_tier != "neon"


def test_int16_sums_beyond_32_bits_are_exact(compare, integer_tier, rng):
    model, source, output = convolution(rng, "int16", (1, 12, 12, 100), 32, gain=0.002)
    layers.set_filter(model, np.repeat(np.int8([127, -127] * 16), 900))
    inputs = ([np.int16(sign * rng.integers(30000, 32768, source.shape))] for sign in (1, -1))
    assert compare(model.build(output), *inputs)[-1] == "winograd" or integer_tier != "neon"


def test_hybrid_images_have_their_own_ranges(compare, integer_tier, rng):
    model, source, output = convolution(rng, "float32", SHAPES[0], 37, narrow="int8")
    values = random_values(rng, source.shape, "float32")
    values[1] = 3 * np.abs(values[1])
    assert compare(model.build(output), [values], threads=2)[-1] == "winograd"


@pytest.mark.parametrize(("depth", "fits"), [(112, True), (120, False)])
def test_sums_at_the_limit_of_32_bits_are_exact(compare, integer_tier, depth, fits, rng):
    """On avx2 the smaller tiles take over, and they have room for far more."""
    model = Model()
    source = model.input((1, 12, 12, depth), "int8", 0.1, -128)
    output = layers.conv(model, rng, source, 32, (3, 3), per_channel=False, gain=0.05)
    layers.set_filter(model, np.repeat(np.int8([127, -127] * 16), 9 * depth))
    # The signs that make the largest samples.
    signs = np.resize([1, 1, -1, -1], 12)
    waves = np.where(np.outer(signs, signs) > 0, 127, -128)[None, :, :, None]
    inputs = ([np.broadcast_to(v, source.shape).astype(np.int8)] for v in (127, waves))
    kinds = compare(model.build(output), *inputs)
    assert (kinds == ["winograd"]) == (fits or integer_tier == "avx2")


def test_a_filter_whose_samples_would_overflow_is_exact(compare, integer_tier, rng):
    model, source, output = convolution(rng, "uint8", (1, 12, 12, 32), 32, gain=0.2)
    layers.set_filter(model, np.full(32 * 9 * 32, 255, np.uint8), zero_point=0)
    compare(model.build(output), [random_values(rng, source.shape, "uint8")])


@pytest.mark.skipif(
    not host.reduced_tier(host.choose_tier(TIERS[0]), "fp16"), reason="it needs float16 arithmetic"
)
def test_float16s(rng):
    model, source, hidden = convolution(rng, "float32", SHAPES[0], 37, activation=1)
    built = model.build(layers.conv(model, rng, hidden, 37, (3, 3)))
    delegate = Delegate(reduce_fp32_to_fp16=True)
    inputs = [random_values(rng, source.shape, "float32")]
    ours = accelerated(built, delegate=delegate)
    (got,), (want,) = run(ours, inputs), run(reference(built), inputs)
    assert [step.kind for step in delegate.report().partitions[0].steps] == ["winograd"] * 2
    assert 1e-4 < np.abs(got - want).max() / np.abs(want).max() < 2e-2
