"""Fusion must happen where it can, and never change a result."""

import layers
import numpy as np
import pytest
from models import VALID, Model, random_quantization, random_values
from oracle import accelerated, assert_same, check, random_inputs, run, steps_of

import tflite_accel
from tflite_accel.system import host


def each(name, values, emulated):
    """Parametrize. Emulation is slow, so it gets just enough to run each kind of fusion."""
    marks = {False: pytest.mark.native, True: ()}
    cases = [pytest.param(value, marks=marks[value in emulated]) for value in values]
    return pytest.mark.parametrize(name, cases)


TYPES = each("dtype", ["float32", "uint8", "int8"], emulated=["float32", "int8"])


def fused_kinds(built, tier=None, threads=1):
    """Check against the reference and the unfused graph, and return the steps' kinds."""
    fused = check(built, tier, threads=threads)
    plain = accelerated(built, tier, threads, disable_fusion=True)
    assert_same(fused, run(plain, random_inputs(plain)))
    steps = steps_of(built, tier, threads)
    padded_inputs = [s for s in steps if s.kind == "copy" and not s.nodes[0].producers]
    return [step.kind for step in steps if step not in padded_inputs]


@pytest.fixture
def eager_bands(monkeypatch):
    """Plan for a machine on which even small tensors are worth keeping in cache."""
    memory = {"level2_bytes": 16 << 10, "spill_cycles_per_byte": 100}
    monkeypatch.setattr(host, "cache_sizes", lambda: memory)


def start(rng, dtype, shape=(1, 9, 10, 16)):
    model = Model()
    return model, model.input(shape, dtype, **random_quantization(rng, dtype))


def requantized(model, rng, source, factor=1):
    return model.like(
        source, **random_quantization(rng, source.dtype, (source.scale or 1) * factor)
    )


def add(model, rng, first, second):
    return model.add("ADD", [first, second], requantized(model, rng, first), "Add")


def max_pool(model, rng, source):
    window = {"strideW": 2, "strideH": 2, "filterWidth": 2, "filterHeight": 2}
    return model.add("MAX_POOL_2D", [source], model.like(source), "Pool2D", **window)


PRODUCERS = {
    "conv": lambda model, rng, source: layers.conv(model, rng, source, 24, (3, 3)),
    "depthwise": layers.depthwise,
    "fully_connected": lambda model, rng, source: layers.fully_connected(model, rng, source, 20),
    "pool": max_pool,
    "add": lambda model, rng, source: add(model, rng, source, layers.conv(model, rng, source, 16)),
}


@TYPES
@each("producer", PRODUCERS, emulated=["conv", "depthwise"])
@pytest.mark.parametrize(
    ("activation", "rescales"),
    [("RELU6", False), pytest.param("RELU", True, marks=pytest.mark.native), ("HARD_SWISH", True)],
)
def test_an_activation_joins_its_producer(dtype, producer, activation, rescales, rng):
    model, source = start(rng, dtype)
    value = PRODUCERS[producer](model, rng, source)
    output = requantized(model, rng, value) if rescales else model.like(value)
    (kind,) = fused_kinds(model.build(model.add(activation, [value], output)), threads=2)
    if not rescales and producer != "add":
        assert "+" not in kind  # It only narrows the producer's clamp.


@pytest.mark.native
@TYPES
def test_an_activation_joins_every_phase_of_a_transpose_conv(dtype, rng):
    model, source = start(rng, dtype)
    wanted = model.constant([1, 18, 20, 8], "int32")
    value = layers.transpose_conv(model, rng, source, wanted, 8, (3, 3), 2)
    kinds = fused_kinds(
        model.build(model.add("HARD_SWISH", [value], requantized(model, rng, value)))
    )
    assert len(kinds) == 4
    assert all("+" in kind for kind in kinds)


@each("dtype", ["uint8", "int8"], emulated=["uint8"])
def test_a_chain_of_8_bit_maps_becomes_one_table(tier, dtype, rng):
    model, source = start(rng, dtype)
    value = model.add("HARD_SWISH", [source], requantized(model, rng, source))
    real = model.add("DEQUANTIZE", [value], model.tensor(value.shape, "float32"))
    real = model.add("ABS", [real], model.like(real))
    value = model.add("QUANTIZE", [real], requantized(model, rng, value))
    value = model.add("MUL", [value, source], requantized(model, rng, value, 4), "Mul")
    assert fused_kinds(model.build(value), tier) == ["table"]


@TYPES
@each("threads", [1, 3], emulated=[3])
def test_a_residual_add_joins_the_convolution(tier, dtype, threads, rng):
    model, source = start(rng, dtype, (1, 3, 3, 200))
    total = add(model, rng, source, layers.conv(model, rng, source, 200))
    output = model.add("RELU", [total], model.like(total))
    assert len(fused_kinds(model.build(output), tier, threads)) == 1


@pytest.mark.native
@TYPES
@pytest.mark.parametrize("is_output", [False, True])
def test_a_value_that_is_needed_elsewhere_is_kept(dtype, is_output, rng):
    model, source = start(rng, dtype)
    value = layers.conv(model, rng, source, 16)
    clamped = model.add("RELU_N1_TO_1", [value], model.like(value))
    other = value if is_output else max_pool(model, rng, value)
    assert len(fused_kinds(model.build(clamped, other))) == (2 if is_output else 3)


@TYPES
@each("layer", ["conv", "depthwise"], emulated=["depthwise"])
@each("case", range(2), emulated=[1])
def test_a_pad_folds_into_the_window(dtype, layer, case, rng):
    model, source = start(rng, dtype)
    paddings = model.constant([[0, 0], *rng.integers(0, 4, (2, 2)), [0, 0]], "int32")
    padded = model.add("PAD", [source, paddings], model.like(source))
    window = {"taps": (3, 3), "stride": 1 + case, "padding": VALID * case}
    channels = [8] * (layer == "conv")
    output = getattr(layers, layer)(model, rng, padded, *channels, **window)
    assert len(fused_kinds(model.build(output))) == 1


@TYPES
def test_reshapes_and_outer_concatenations_cost_no_copy(dtype, rng):
    model, source = start(rng, dtype)
    flat = []
    for _ in range(2):
        pooled = max_pool(model, rng, source)
        shape = model.constant([1, -1, 4], "int32")
        flat.append(model.add("RESHAPE", [pooled, shape], model.like(pooled)))
    joined = model.add("CONCATENATION", flat, model.like(source), "Concatenation", axis=1)
    kinds = fused_kinds(model.build(joined))
    assert len(kinds) == 2
    assert "copy" not in kinds


@each("batch", [1, 2], emulated=[1])
@each("order", ["ui", "iu", "iui"], emulated=["ui"])
def test_channels_that_are_the_same_everywhere_become_a_bias(batch, order, rng):
    model, image = start(rng, "float32", (batch, 9, 10, 16))
    pixel = model.input((batch, 1, 1, 5), "float32")
    size = model.constant([9, 10], "int32")
    uniform = model.add("RESIZE_BILINEAR", [pixel, size], model.like(image), "ResizeBilinear")
    parts = [uniform if part == "u" else image for part in order]
    joined = model.like(image, (batch, 9, 10, 5 + 16 * order.count("i")))
    model.add("CONCATENATION", parts, joined, "Concatenation", axis=-1)
    kinds = fused_kinds(model.build(layers.conv(model, rng, joined, 12, activation=1)))
    assert kinds.count("gemm") == (2 if batch == 1 else 1)


@TYPES
@each("case", range(4), emulated=[0])
def test_a_bottleneck_runs_over_bands(dtype, case, rng, eager_bands):
    model, source = start(rng, dtype, (1 + case % 2, 60 + case, 24, 8))
    window = [{}, {"stride": 2}, {"taps": (5, 5)}, {"dilation": 2}][case]
    wide = layers.conv(model, rng, source, 48, activation=3)
    wide = model.add("HARD_SWISH", [wide], requantized(model, rng, wide))
    narrow = layers.conv(model, rng, layers.depthwise(model, rng, wide, **window), 8)
    output = narrow if case == 1 else add(model, rng, narrow, source)
    (kind,) = fused_kinds(model.build(output), threads=1 + case // 2)
    assert kind.count(">") == 2


@pytest.mark.native
@TYPES
def test_a_fully_connected_layer_on_an_image_stays_out_of_bands(dtype, rng, eager_bands):
    model, source = start(rng, dtype, (1, 60, 24, 16))
    before = layers.fully_connected(model, rng, source, 32, keep_dims=True)
    after = layers.fully_connected(model, rng, layers.depthwise(model, rng, before), 8)
    assert fused_kinds(model.build(after)) == ["gemm", "depthwise", "gemm"]


@pytest.mark.native
@TYPES
@pytest.mark.parametrize("case", range(4))
def test_random_graphs(dtype, case, rng, eager_bands):
    """Values are read twice, reshaped, added and made outputs, all of which hinder fusion."""
    model, source = start(rng, dtype, (2, 20, 8, 16))
    values = [source]
    for _ in range(14):
        last, other = values[-1], values[rng.integers(len(values))]
        match rng.integers(7):
            case 0:
                value = layers.conv(model, rng, other, 16, activation=int(rng.integers(2)))
            case 1:
                value = layers.conv(model, rng, last, 16, (3, 3))
            case 2:
                value = layers.depthwise(model, rng, last)
            case 3:
                value = add(model, rng, last, other)
            case 4:
                value = model.add("RELU", [last], requantized(model, rng, last))
            case 5:
                shape = model.constant(source.shape, "int32")
                value = model.add("RESHAPE", [other, shape], model.like(other))
            case _:
                operand = random_values(rng, 16, dtype)
                operand = model.constant(operand, **random_quantization(rng, dtype))
                value = add(model, rng, last, operand)
        values.append(value)
    read = {index for operator in model.raw.operators for index in operator.inputs}
    outputs = [value for value in values[1:] if value.index not in read or rng.random() < 0.15]
    assert fused_kinds(model.build(*outputs), threads=1 + case)


@pytest.mark.native
def test_the_arena_reuses_dead_tensors(rng):
    model, value = start(rng, "float32", (1, 8, 8, 16))
    for _ in range(12):
        value = layers.conv(model, rng, value, 16)
    delegate = tflite_accel.Delegate()
    interpreter = accelerated(model.build(value), delegate=delegate)
    interpreter.allocate_tensors()
    assert delegate.report().partitions[0].arena_bytes == 2 * np.prod(value.shape) * 4
