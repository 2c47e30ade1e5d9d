"""Test LOGICAL_AND, LOGICAL_OR and LOGICAL_NOT, on data and on shapes."""

import numpy as np
import pytest
from models import Model
from oracle import accelerated, assert_same, check, reference, run
from variable_models import shape_of

from tflite_accel import Delegate


def logic(model, first, second):
    both = model.add("LOGICAL_AND", [first, second], model.like(first))
    either = model.add("LOGICAL_OR", [first, second], model.like(first))
    return both, either, model.add("LOGICAL_NOT", [first], model.like(first))


@pytest.mark.parametrize("shapes", [((), ()), ((3, 37), (3, 37)), ((5, 1, 9), (4, 1))])
def test_logic(tier, shapes):
    model = Model()
    check(model.build(*logic(model, *(model.input(shape, "bool") for shape in shapes))), tier)


def test_logic_on_sizes_decides_a_shape():
    model = Model()
    source = model.input((2, 3), "float32")
    shape = shape_of(model, source, 2)
    flags = [
        model.add(name, [shape, model.constant([4, 4], "int32")], model.tensor([2], "bool"))
        for name in ("LESS", "EQUAL")
    ]
    outputs = []
    for flag in logic(model, *flags):
        choices = [model.constant(sizes, "int32") for sizes in ([1, 2], [3, 4])]
        sizes = model.add("SELECT", [flag, *choices], model.like(shape))
        outputs.append(model.add("FILL", [sizes, model.constant(1, "float32")], model.like(source)))
    built = model.build(*outputs)
    ours = accelerated(built, delegate=Delegate(disable_tflite_runtime_fallback=True))
    for size in ((2, 3), (4, 5), (6, 1)):
        inputs = [np.zeros(size, "float32")]
        assert_same(run(ours, inputs), run(reference(built), inputs))
