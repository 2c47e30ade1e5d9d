"""Which tensor a table reads, and what happens where none can be made."""

import layers
import pytest
from models import Model
from oracle import check, steps_of


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("condition", [False, True])
@pytest.mark.parametrize("rectified", [False, True])
def test_a_select_with_a_scalar_condition(dtype, condition, rectified):
    model = Model()
    source = model.input((2, 5), dtype, 0.1, 7)
    branch = model.add("RELU", [source], model.like(source)) if rectified else source
    operands = [model.constant(condition, "bool"), branch, source]
    check(model.build(model.add("SELECT", operands, model.like(source), "Select")))


@pytest.mark.native
@pytest.mark.parametrize("reader", ["the user", "a layer"])
@pytest.mark.parametrize("reads_source", [False, True])
def test_a_table_reads_a_result_that_is_stored_anyway(reader, reads_source, rng):
    """The convolution then has one reader, and takes it as a post-op."""
    model = Model()
    source = layers.conv(model, rng, model.input((1, 5, 6, 16), "int8", 0.1, 7), 16)
    stored = model.add("HARD_SWISH", [source], model.like(source))
    real = model.add("DEQUANTIZE", [stored], model.tensor(stored.shape, "float32"))
    real = model.add("ABS", [real], model.like(real))
    last = model.add("QUANTIZE", [real], model.like(stored, zero_point=-100))
    if reads_source:
        last = model.add("ADD", [last, source], model.like(last), "Add")
    other = stored if reader == "the user" else layers.depthwise(model, rng, stored)
    built = model.build(last, other)
    check(built)
    steps = steps_of(built)
    assert ("gemm" if reads_source else "gemm + table") in [step.kind for step in steps]
    attributed = {node.index for step in steps for node in step.nodes}
    assert attributed == set(range(len(model.raw.operators)))
