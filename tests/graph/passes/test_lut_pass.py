"""A table that cannot be made leaves the nodes as they were."""

import pytest
from models import Model
from oracle import check


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("condition", [False, True])
@pytest.mark.parametrize("rectified", [False, True])
def test_a_select_with_a_scalar_condition(dtype, condition, rectified):
    model = Model()
    source = model.input((2, 5), dtype, 0.1, 7)
    branch = model.add("RELU", [source], model.like(source)) if rectified else source
    operands = [model.constant(condition, "bool"), branch, source]
    check(model.build(model.add("SELECT", operands, model.like(source), "Select")))
