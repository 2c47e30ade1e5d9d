"""Matching patterns takes time in proportion to the graph."""

from unittest import mock

import pytest
from models import Model
from oracle import accelerated

from tflite_accel.graph.passes import dilation

pytestmark = pytest.mark.native


def test_a_long_elementwise_chain_is_not_searched_from_each_node():
    model, length = Model(), 60
    value = model.input((1, 4, 4, 8), "float32")
    for number in range(length):
        value = model.add(("ABS", "NEG")[number % 2], [value], model.like(value))
    with mock.patch.object(dilation, "is_reshape", wraps=dilation.is_reshape) as visits:
        accelerated(model.build(value)).allocate_tensors()
    assert visits.call_count <= 2 * length
