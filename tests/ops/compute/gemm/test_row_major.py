"""A few rows of floats are multiplied by a row-major matrix where it lies, without packing it."""

import pytest
from guard_pages import guarded, guarded_workspace
from models import Model, random_values
from oracle import accelerated, assert_same, random_inputs, reference, run
from processes import own_process

pytestmark = pytest.mark.every_tier

# A case is matrices, rows, a depth and channels. Panels have 16 to 128 channels.
CASES = [(1, 1, 1, 2), (3, 1, 37, 131), (2, 3, 64, 33), (1, 6, 7, 70), (2, 5, 130, 16)]


def product(matrices, rows, depth, channels):
    model = Model()
    shapes = (matrices, rows, depth), (matrices, depth, channels)
    operands = [model.input(shape, "float32") for shape in shapes]
    return model.build(model.add("BATCH_MATMUL", operands, model.like(operands[0]), "BatchMatMul"))


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_few_rows_pack_nothing(compare, case, threads):
    built = product(*case)
    assert compare(built, random_inputs(reference(built)), threads=threads) == ["gemm"]


def test_many_rows_pack_the_matrix(compare):
    built = product(1, 40, 9, 32)
    assert "repack" in compare(built, random_inputs(reference(built)))


def test_the_values_of_a_growing_cache_are_never_packed(compare, rng):
    lengths = 40, 41, 1, 17, 64
    shapes = (((3, 2, length), (3, length, 40)) for length in lengths)
    inputs = ([random_values(rng, shape, "float32") for shape in pair] for pair in shapes)
    assert compare(product(3, 2, lengths[0], 40), *inputs, threads=2) == ["gemm"]


def test_heads_are_read_through_their_strides(compare):
    model = Model()
    scores, values = model.input((1, 4, 1, 19), "float32"), model.input((1, 19, 4, 20), "float32")
    order = model.constant([0, 2, 1, 3], "int32")
    heads = model.add("TRANSPOSE", [values, order], model.like(values))
    built = model.build(
        model.add("BATCH_MATMUL", [scores, heads], model.like(scores), "BatchMatMul")
    )
    assert compare(built, random_inputs(reference(built))) == ["gemm"]


@own_process
def test_no_load_leaves_the_matrix(tier):
    for case in CASES[1:4]:
        built = product(*case)
        inputs = random_inputs(reference(built))
        for at_end in (False, True):
            print(case, at_end, flush=True)  # A crash leaves no other trace.
            with guarded(at_end) as guard, guarded_workspace(at_end):
                interpreter = accelerated(built, tier, disable_tflite_runtime_fallback=True)
                interpreter.allocate_tensors()
                got = guard.run(interpreter, inputs)
            assert_same(got, run(reference(built), inputs))
