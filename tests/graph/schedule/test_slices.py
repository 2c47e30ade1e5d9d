"""A GEMM and its depthwise layer give the reference's results over slices of their channels."""

import layers
import pytest
from groups import check_guarded, force_slices
from models import VALID, Model, random_quantization, random_values
from oracle import needs_litert
from planning import watching

from tflite_accel.delegate import boards

pytestmark = pytest.mark.one_tier
CHANNELS = 192  # The panels and blocks of every tier divide it.
SHAPE = (2, 7, 9, 16)
# With the first cache a slice has one unit of channels. With the second it has several.
NARROW, WIDE = 1024, 32 << 10
WINDOWS = [{}, {"stride": 2}, {"dilation": 2, "padding": VALID}, {"taps": (5, 5)}]


def start(rng, dtype):
    model = Model()
    return model, model.input(SHAPE, dtype, **random_quantization(rng, dtype))


def with_post_op(model, value):
    return model.add("LEAKY_RELU", [value], model.like(value), "LeakyRelu", alpha=0.3)


def random_runs(rng, dtype, shapes=(SHAPE,)):
    return [[random_values(rng, shape, dtype)] for shape in shapes]


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint8", "int16"])
@pytest.mark.parametrize("case", range(len(WINDOWS)))
def test_any_window_with_post_ops(dtype, case, rng, monkeypatch):
    groups = force_slices(monkeypatch, WIDE if case % 2 else NARROW)
    model, source = start(rng, dtype)
    wide = with_post_op(model, layers.conv(model, rng, source, CHANNELS))
    output = with_post_op(model, layers.depthwise(model, rng, wide, **WINDOWS[case]))
    check_guarded(model.build(output), random_runs(rng, dtype), threads=1 + case)
    (group,) = groups
    assert case % 2 or group.slice_columns < group.columns


@pytest.mark.tiers("neon", "dotprod", "i8mm")
@pytest.mark.every_tier
@pytest.mark.parametrize("algorithm", ["depthwise_sliding", "depthwise_tiles"])
def test_both_depthwise_kernels_take_the_stride_of_a_slice(algorithm, rng, monkeypatch):
    groups = force_slices(monkeypatch, NARROW)
    monkeypatch.setenv(boards.ALGORITHM_VARIABLE, algorithm)
    model, source = start(rng, "int8")
    output = layers.depthwise(model, rng, layers.conv(model, rng, source, CHANNELS), dilation=2)
    check_guarded(model.build(output), random_runs(rng, "int8"), threads=2)
    (group,) = groups
    is_sliding = type(group.depthwise.strategy).__name__ == "SlidingStrategy"
    assert is_sliding == (algorithm == "depthwise_sliding")


@pytest.mark.native
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_weights_that_arrive_at_run_time(dtype, rng, monkeypatch):
    groups, feed = force_slices(monkeypatch, NARROW), []
    model, source = start(rng, dtype)
    wide = layers.conv(model, rng, source, CHANNELS, (3, 3), feed=feed)
    output = layers.depthwise(model, rng, wide, feed=feed)
    check_guarded(model.build(output), [[random_values(rng, SHAPE, dtype), *feed]], threads=2)
    assert groups


@pytest.mark.native
@pytest.mark.parametrize(
    ("dtype", "compressed"), [("float32", "int8"), pytest.param("int8", "int4", marks=needs_litert)]
)
def test_a_gemm_with_compressed_weights(dtype, compressed, rng, monkeypatch):
    groups = force_slices(monkeypatch, NARROW)
    model, source = start(rng, dtype)
    wide = layers.conv(model, rng, source, CHANNELS, compressed=compressed)
    check_guarded(model.build(layers.depthwise(model, rng, wide)), random_runs(rng, dtype))
    assert groups


@pytest.mark.native
@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("adds_its_input", [False, True])
def test_a_residual_add_may_not_read_the_slice(dtype, adds_its_input, rng, monkeypatch):
    groups = force_slices(monkeypatch, NARROW)
    model, source = start(rng, dtype)
    other = None if adds_its_input else layers.conv(model, rng, source, CHANNELS)
    wide = layers.conv(model, rng, source, CHANNELS)
    operands = [layers.depthwise(model, rng, wide), other or wide]
    output = model.add("ADD", operands, model.like(wide), "Add")
    check_guarded(model.build(output), random_runs(rng, dtype), threads=2)
    assert len(groups) == (0 if adds_its_input else 1)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_one_plan_serves_other_sizes(dtype, rng, monkeypatch):
    groups = force_slices(monkeypatch, NARROW)
    model, source = start(rng, dtype)
    output = layers.depthwise(model, rng, layers.conv(model, rng, source, CHANNELS))
    shapes = [SHAPE, (1, 6, 8, 16), (1, 1, 1, 16), (4, 24, 31, 16), (3, 2, 5, 16)]
    with watching() as seen:
        check_guarded(model.build(output), random_runs(rng, dtype, shapes), threads=3)
    assert len(seen.plans) == len(groups) == 2
