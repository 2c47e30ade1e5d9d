"""The float GEMM for in-order cores is right at every depth, and stays within its input."""

import os
import re

import layers
import numpy as np
import pytest
from guard_pages import guarded, guarded_workspace
from models import VALID, Model, random_quantization, random_values
from oracle import accelerated, assert_same, random_inputs, reference, run
from planning import watching
from processes import own_process

from tflite_accel.delegate import boards
from tflite_accel.ops.target.cores import CORTEX_A53, Core, GemmCycles
from tflite_accel.ops.target.tiers import Target
from tflite_accel.system import host

pytestmark = pytest.mark.tiers(where=lambda tier: tier.is_arm)

# A case is rows, a depth and channels. An iteration takes a depth of 4, and a vector 4 channels.
NO_ITERATION = [(5, 1, 4), (1, 2, 24), (9, 3, 7)]
ONE_ITERATION = [(1, 4, 4), (13, 5, 16), (8, 6, 3), (2, 7, 50)]
MANY_ITERATIONS = [(17, 8, 1), (7, 40, 12), (1, 41, 4), (13, 42, 8), (11, 43, 45)]
CASES = NO_ITERATION + ONE_ITERATION + MANY_ITERATIONS


def matrix_product(rng, rows, depth, channels):
    model = Model()
    source = model.input((rows, depth), "float32")
    return model.build(layers.fully_connected(model, rng, source, channels))


def floats(rng, *shapes):
    return ([random_values(rng, shape, "float32")] for shape in shapes)


def dots_in(seen):
    return set(re.findall(r"dot=(\w+)", " ".join(str(each.kernel) for each in seen.kernels)))


@pytest.mark.parametrize(("rows", "depth", "channels"), CASES)
def test_every_depth_and_tail(compare, force, rows, depth, channels, rng):
    force("in_order")
    with watching() as seen:
        compare(matrix_product(rng, rows, depth, channels), *floats(rng, (rows, depth)))
    assert dots_in(seen) == {"fmla_in_order"}


@pytest.mark.parametrize(("depth", "channels"), [(12, 4), (23, 21)])
def test_variable_rows_take_ragged_tiles(compare, force, depth, channels, rng):
    force("in_order")
    inputs = floats(rng, *((rows, depth) for rows in (20, 19, 1, 2, 3, 37)))
    with watching() as seen:
        compare(matrix_product(rng, 20, depth, channels), *inputs, threads=2)
    assert dots_in(seen) == {"fmla_in_order"}
    assert "ragged=True" in repr(seen.kernels)


@pytest.mark.parametrize("adjoint", [False, True])
@pytest.mark.parametrize(("rows", "depth", "channels"), [(9, 3, 7), (13, 5, 16), (11, 43, 45)])
def test_a_matrix_that_arrives_at_run_time(compare, force, adjoint, rows, depth, channels, rng):
    model = Model()
    shapes = (2, rows, depth), (2, channels, depth) if adjoint else (2, depth, channels)
    operands = [model.input(shape, "float32") for shape in shapes]
    output = model.tensor([1], "float32")
    model.add("BATCH_MATMUL", operands, output, "BatchMatMul", adjY=adjoint)
    force("in_order")
    with watching() as seen:
        compare(model.build(output), [random_values(rng, shape, "float32") for shape in shapes])
    assert dots_in(seen) == {"fmla_in_order"}


@pytest.mark.parametrize("is_constant", [True, False])
def test_each_segment_of_a_window_starts_the_pipeline_anew(compare, force, is_constant, rng):
    model, feed = Model(), None if is_constant else []
    source = model.input((1, 7, 19, 7), "float32")
    built = model.build(layers.conv(model, rng, source, 10, (5, 3), feed=feed))
    inputs = (values + (feed or []) for values in floats(rng, source.shape, (2, 1, 2, 7)))
    force("in_order")
    with watching() as seen:
        assert compare(built, *inputs, threads=2)[-1] == "im2col gemm"
    assert dots_in(seen) == {"fmla_in_order"}


@pytest.mark.parametrize(("in_order", "dot"), [(True, "fmla_in_order"), (False, "fmla")])
def test_only_an_in_order_core_chooses_it(compare, monkeypatch, in_order, dot, rng):
    monkeypatch.setattr(host, "in_order", lambda: in_order)
    with watching() as seen:
        compare(matrix_product(rng, 11, 43, 45), *floats(rng, (11, 43)))
    assert dots_in(seen) == {dot}


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_one_pixel_still_reads_a_run_time_filter_in_place(compare, monkeypatch, dtype, rng):
    monkeypatch.setattr(Target, "costs", CORTEX_A53)
    model = Model()
    source = model.input((1, 1, 1, 256), dtype, **random_quantization(rng, dtype))
    inputs = [random_values(rng, source.shape, dtype)]
    built = model.build(layers.conv(model, rng, source, 64, feed=inputs))
    with watching() as seen:
        compare(built, inputs)
    assert any("dot=inner_" in str(each.kernel) for each in seen.kernels)


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint8"])
@pytest.mark.parametrize("depth", [512, 1003])
def test_one_row_reads_two_parts_of_a_panel(compare, monkeypatch, dtype, depth, rng):
    core = Core("two parts", gemm=GemmCycles(matrix_vector_parts=2), in_order=True)
    monkeypatch.setattr(Target, "costs", core)
    model = Model()
    source = model.input((1, depth), dtype, **random_quantization(rng, dtype))
    built = model.build(layers.fully_connected(model, rng, source, 150))
    with watching() as seen:
        compare(built, [random_values(rng, source.shape, dtype)])
    assert "parts=2" in " ".join(str(each.kernel) for each in seen.kernels)


@own_process
def test_no_load_leaves_the_input(tier):
    os.environ[boards.ALGORITHM_VARIABLE] = "in_order"
    rng, window = np.random.default_rng(0), Model()
    source = window.input((1, 6, 9, 7), "float32")
    models = {case: matrix_product(rng, *case) for case in CASES}
    models["window"] = window.build(layers.conv(window, rng, source, 10, (2, 3), padding=VALID))
    for case, built in models.items():
        inputs = random_inputs(reference(built))
        for at_end in (False, True):
            print(case, at_end, flush=True)  # A crash leaves no other trace.
            with watching() as seen, guarded(at_end) as guard, guarded_workspace(at_end):
                interpreter = accelerated(built, tier, disable_tflite_runtime_fallback=True)
                interpreter.allocate_tensors()
                got = guard.run(interpreter, inputs)
            assert_same(got, run(reference(built), inputs))
            # The GEMM is the only kernel, so it reads the guarded input and not a copy.
            assert all("dot=fmla_in_order" in str(each.kernel) for each in seen.kernels)
