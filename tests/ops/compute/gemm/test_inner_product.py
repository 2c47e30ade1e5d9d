"""The inner-product GEMM is right for any depth and zero points, and reads weights in place."""

import os

import layers
import numpy as np
import pytest
from guard_pages import guarded, guarded_workspace
from models import VALID, Model, random_quantization, random_values
from oracle import accelerated, assert_same, random_inputs, reference, run
from planning import watching
from processes import own_process

from tflite_accel.delegate import boards
from tflite_accel.system import host

pytestmark = pytest.mark.every_tier

# A case is rows, a depth and channels. Vectors have 4 to 64 bytes, and panels 4 to 16 channels.
CASES = [(1, 16, 1), (9, 47, 3), (2, 128, 8), (21, 203, 13), (1, 130, 37), (2, 5, 19), (1, 12, 9)]
TYPES = pytest.mark.parametrize("dtype", ["float32", "int8", "uint8"])


def is_inner_product(seen):
    return any("dot=inner_" in str(each.kernel) for each in seen.kernels)


def fully_connected(rng, dtype, rows, depth, channels, is_constant=True, **more):
    model = Model()
    source = model.input((rows, depth), dtype, **random_quantization(rng, dtype))
    inputs = [random_values(rng, source.shape, dtype)]
    feed = None if is_constant else inputs
    output = layers.fully_connected(model, rng, source, channels, feed=feed, **more)
    return model.build(output), inputs


def times_transpose(rng, dtype, left_shape, right_shape):
    model = Model()
    operands = [
        model.input(shape, dtype, **random_quantization(rng, dtype))
        for shape in (left_shape, right_shape)
    ]
    output = model.tensor([1], dtype, **random_quantization(rng, dtype, left_shape[-1] * 0.2))
    return model.build(model.add("BATCH_MATMUL", operands, output, "BatchMatMul", adjY=True))


@TYPES
@pytest.mark.parametrize("is_constant", [True, False])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_fully_connected(compare, force, dtype, is_constant, case, rng):
    force("inner_product")
    with watching() as seen:
        compare(*fully_connected(rng, dtype, *case, is_constant, activation=1), threads=2)
    assert is_inner_product(seen)


@pytest.mark.parametrize("asymmetric", [False, True])
def test_hybrid(compare, force, asymmetric, rng):
    force("inner_product")
    with watching() as seen:
        compare(
            *fully_connected(rng, "float32", 5, 83, 3, compressed="int8", asymmetric=asymmetric)
        )
    assert is_inner_product(seen)


@TYPES
@pytest.mark.parametrize("is_constant", [True, False])
def test_convolution_with_groups_and_padding(compare, force, dtype, is_constant, rng):
    model = Model()
    source = model.input((2, 5, 7, 38), dtype, **random_quantization(rng, dtype))
    inputs = [random_values(rng, source.shape, dtype)]
    feed = None if is_constant else inputs
    output = layers.conv(model, rng, source, 6, (3, 2), groups=2, activation=1, feed=feed)
    force("inner_product")
    with watching() as seen:
        compare(model.build(output), inputs, threads=2)
    assert is_inner_product(seen)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_one_row_of_attention_packs_nothing_at_any_length(compare, dtype, rng):
    left, lengths = (3, 1, 72), (40, 41, 1, 17, 64)
    built = times_transpose(rng, dtype, left, (3, lengths[0], 72))
    inputs = ([random_values(rng, each, dtype) for each in (left, (3, n, 72))] for n in lengths)
    with watching() as seen:
        assert compare(built, *inputs, threads=2) == ["gemm"]
    assert len(seen.plans) == 2


@pytest.mark.parametrize("in_order", [False, True])
def test_only_few_float_channels_choose_it_on_an_out_of_order_core(
    compare, monkeypatch, in_order, rng
):
    monkeypatch.setattr(host, "in_order", lambda: in_order)
    for channels in (1, 64):
        with watching() as seen:
            compare(*fully_connected(rng, "float32", 40, 256, channels))
        assert is_inner_product(seen) == (channels == 1 and not in_order)


def test_an_infinity_in_the_overlapped_lanes_counts_once(compare, force):
    model, values = Model(), np.ones((2, 21), "float32")
    values[0, 15] = np.inf
    operands = [model.input((2, 21), "float32"), model.input((2, 21), "float32")]
    output = model.add("BATCH_MATMUL", operands, model.like(operands[0]), "BatchMatMul", adjY=True)
    force("inner_product")
    compare(model.build(output), [values, values])


@own_process
def test_no_load_leaves_either_operand(tier):
    os.environ[boards.ALGORITHM_VARIABLE] = "inner_product"
    rng, models = np.random.default_rng(0), []
    for dtype in ("float32", "int8"):
        models += [
            times_transpose(rng, dtype, (n, depth), (m, depth)) for n, depth, m in CASES[1::2]
        ]
        window = Model()
        source = window.input((1, 4, 5, 9), dtype, **random_quantization(rng, dtype))
        models.append(window.build(layers.conv(window, rng, source, 2, (2, 3), padding=VALID)))
    for number, built in enumerate(models):
        inputs = random_inputs(reference(built))
        for at_end in (False, True):
            print(number, at_end, flush=True)  # A crash leaves no other trace.
            with watching() as seen, guarded(at_end) as guard, guarded_workspace(at_end):
                interpreter = accelerated(built, tier, disable_tflite_runtime_fallback=True)
                interpreter.allocate_tensors()
                got = guard.run(interpreter, inputs)
            assert_same(got, run(reference(built), inputs))
            # The GEMM is the only kernel, so it reads the guarded inputs and not copies.
            assert all("dot=inner_" in str(each.kernel) for each in seen.kernels)
