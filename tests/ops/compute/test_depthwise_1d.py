"""Test depthwise convolutions along one axis, whether that is stored as a row or as a column."""

import layers
import pytest
from groups import check_guarded, force_bands, force_slices
from machines import pose_as_small_machine
from models import SAME, VALID, Model, random_quantization, random_values
from oracle import check
from planning import watching

from tflite_accel.ops.compute.depthwise.dilated_row import DilatedRow
from tflite_accel.system import host

TYPES = pytest.mark.parametrize("dtype", ["float32", "int8", "uint8"])


def start(rng, dtype, shape):
    model = Model()
    return model, model.input(shape, dtype, **random_quantization(rng, dtype))


def runs(rng, dtype, *shapes):
    return [[random_values(rng, shape, dtype)] for shape in shapes]


def padded(model, source, axis, before, after):
    margins = [[before, after] if each == axis else [0, 0] for each in range(4)]
    return model.add("PAD", [source, model.constant(margins, "int32")], model.like(source))


@pytest.fixture
def dilated_rows(monkeypatch):
    """Return a list that receives each `DilatedRow` that gets into a plan."""
    emitted, emit = [], DilatedRow.emit

    def record(step, *arguments):
        emitted.append(step)
        emit(step, *arguments)

    monkeypatch.setattr(DilatedRow, "emit", record)
    return emitted


@pytest.mark.every_tier
@TYPES
@pytest.mark.parametrize("case", range(4))
def test_a_dilated_row_in_memory_order(compare, force, dilated_rows, monkeypatch, dtype, case, rng):
    """The padding is SAME, VALID, causal, or uneven. Strips and threads cut across the segments."""
    pose_as_small_machine(monkeypatch, handover_cycles=1, level1_bytes=2048)
    force("depthwise_dilated_row")
    taps, dilation = int(rng.choice([2, 3, 3, 5])), int(rng.choice([2, 3, 16, 50]))
    reach = (taps - 1) * dilation
    shape = (int(rng.integers(1, 3)), 1, reach + int(rng.choice([1, 2, 9, 150])), 19)
    model, source = start(rng, dtype, shape)
    if case > 1:
        source = padded(model, source, 2, *((reach, 0) if case == 2 else (1, reach - 1)))
    window = {"dilation": dilation, "padding": VALID if case else SAME, "activation": case}
    output = layers.depthwise(model, rng, source, (1, taps), multiplier=1 + case // 3, **window)
    compare(model.build(output), *runs(rng, dtype, shape), threads=1 + case % 3)
    assert dilated_rows


@pytest.mark.every_tier
@TYPES
@pytest.mark.parametrize("case", range(3))
def test_lattices_that_share_a_call(compare, force, monkeypatch, dtype, case, rng):
    """The padding is SAME, causal or uneven, and the lengths leave every kind of short lattice."""
    pose_as_small_machine(monkeypatch, handover_cycles=1, level1_bytes=2048)
    force("depthwise_sliding" if case else "depthwise_tiles")
    dilation, lengths = 7, (31, 500, 3, 7, 13, 36, 240)
    model, source = start(rng, dtype, (2, 1, lengths[0], 19))
    if case:
        source = padded(model, source, 2, *((14, 0) if case == 1 else (3, 12)))
    window = {"dilation": dilation, "padding": VALID if case else SAME}
    output = layers.depthwise(model, rng, source, (1, 3 if case else 4), **window)
    shapes = [(2, 1, length, 19) for length in lengths]
    compare(model.build(output), *runs(rng, dtype, *shapes), threads=1 + case)


@pytest.mark.parametrize("algorithm", ["depthwise_tiles", "depthwise_dilated_row"])
@pytest.mark.parametrize("kind", ["int16", "hybrid", "fed"])
def test_a_dilated_row_with_other_operands(tier, force, dilated_rows, kind, algorithm, rng):
    force(algorithm)
    dtype = {"int16": "int16", "hybrid": "float32", "fed": "int8"}[kind]
    model, source = start(rng, dtype, (2, 1, 61, 19))
    (inputs,) = runs(rng, dtype, source.shape)
    more = {"hybrid": {"compressed": "int8"}, "fed": {"feed": inputs}}.get(kind, {})
    output = layers.depthwise(model, rng, source, (1, 3), dilation=7, **more)
    check(model.build(output), tier, inputs, threads=2)
    assert bool(dilated_rows) == (algorithm == "depthwise_dilated_row")


@pytest.mark.one_tier
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_dilated_row_in_slices_of_channels(force, dilated_rows, monkeypatch, dtype, rng):
    groups = force_slices(monkeypatch, level1_bytes=1024)
    force("depthwise_dilated_row")
    model, source = start(rng, dtype, (2, 1, 8, 8))  # A longer row would go in strips.
    wide = layers.conv(model, rng, source, 192)
    output = layers.depthwise(model, rng, wide, (1, 3), dilation=3)
    check_guarded(model.build(output), runs(rng, dtype, source.shape), threads=2)
    assert groups and dilated_rows


@pytest.mark.tiers("avx2")
@pytest.mark.parametrize(("length", "in_memory_order"), [(5000, True), (300, False)])
def test_avx2_reads_a_long_row_of_floats_in_order(tier, dilated_rows, length, in_memory_order, rng):
    model, source = start(rng, "float32", (1, 1, length, 32))
    check(model.build(layers.depthwise(model, rng, source, (1, 3), dilation=2)), tier, threads=2)
    assert bool(dilated_rows) == in_memory_order


@pytest.mark.tiers("neon")
def test_an_in_order_core_prefetches_the_next_strip(compare, dilated_rows, monkeypatch, rng):
    monkeypatch.setattr(host, "in_order", lambda: True)
    model, source = start(rng, "int8", (1, 1, 300, 72))
    built = model.build(layers.depthwise(model, rng, source, (1, 3), dilation=4))
    with watching() as seen:
        compare(built, *runs(rng, "int8", source.shape))
    assert dilated_rows
    assert "prefetches=True" in " ".join(str(each.kernel) for each in seen.kernels)


@pytest.mark.every_tier
@TYPES
@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), (1, 3)])
def test_a_column_of_any_length(compare, monkeypatch, dtype, stride, dilation, rng):
    pose_as_small_machine(monkeypatch, handover_cycles=1, level1_bytes=2048)
    model, source = start(rng, dtype, (2, 150, 1, 19))
    taps = int(rng.choice([2, 3, 5]))
    output = layers.depthwise(model, rng, source, (taps, 1), stride, dilation)
    shapes = [(2, length, 1, 19) for length in (150, 77, 1, 2, 9)]
    compare(model.build(output), *runs(rng, dtype, *shapes), threads=2)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_column_as_a_grouped_convolution(compare, force, channels, rng):
    force("gemm")
    model, source = start(rng, "float32", (2, 21, 1, channels))
    output = layers.depthwise(model, rng, source, (4, 1), stride=2, multiplier=5)
    compare(model.build(output), *runs(rng, "float32", source.shape))


@pytest.mark.one_tier
@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("algorithm", ["depthwise_tiles", "depthwise_dilated_row"])
def test_columns_run_depth_first(force, monkeypatch, dtype, algorithm, rng):
    groups = force_bands(monkeypatch, band=3)
    force(algorithm)
    model, source = start(rng, dtype, (2, 90, 1, 16))
    causal = padded(model, layers.conv(model, rng, source, 16), 1, 6, 0)
    dilated = layers.depthwise(model, rng, causal, (3, 1), dilation=3, padding=VALID)
    strided = layers.depthwise(model, rng, layers.conv(model, rng, dilated, 16), (5, 1), stride=2)
    check_guarded(model.build(strided), runs(rng, dtype, source.shape), threads=2)
    assert [len(group.members) for group in groups] == [4]
