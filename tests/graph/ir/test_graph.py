"""A graph's use-def chains follow its nodes."""

import gc
import weakref

import numpy as np

from tflite_accel.graph.ir.graph import Graph
from tflite_accel.graph.ir.verifier import verify
from tflite_accel.ops.core.elements import FLOAT32
from tflite_accel.ops.core.node import Node
from tflite_accel.ops.core.tensor import Dense, Tensor


def square_of_relu():
    x, y, z = (Tensor(FLOAT32, (4,), name=name) for name in "xyz")
    nodes = [Node(0, "RELU", 1, [x], [y]), Node(1, "MUL", 1, [y, y], [z])]
    return Graph(nodes, [z], [x]), (x, y, z)


def test_each_use_counts():
    graph, (x, y, z) = square_of_relu()
    relu, square = graph.nodes
    assert [graph.producer(tensor) for tensor in (x, y, z)] == [None, relu, square]
    assert [[*graph.consumers(tensor)] for tensor in (x, y, z)] == [[relu], [square, square], []]
    assert [graph.use_count(tensor) for tensor in (x, y, z)] == [1, 2, 1]
    assert [graph.sole_consumer(tensor) for tensor in (x, y, z)] == [relu, None, None]


def test_replacing_and_pruning_keep_the_chains_right():
    graph, (x, y, z) = square_of_relu()
    relu, square = graph.nodes
    graph.prune()
    verify(graph, "nothing")
    graph.replace({square: [absolute := Node(1, "ABS", 1, [x], [z])]})
    assert graph.producer(z) is absolute
    assert [[*graph.consumers(tensor)] for tensor in (x, y)] == [[relu, absolute], []]
    graph.prune()
    assert [*graph.nodes] == [*graph.consumers(x)] == [absolute]
    assert graph.producer(y) is None


def test_a_graph_has_no_reference_cycles():
    graph, (x, y, _) = square_of_relu()
    x.content = Dense(np.zeros(4, FLOAT32))
    weights = weakref.ref(x.value)
    assert graph.producer(y) and graph.consumers(y)
    gc.disable()
    try:
        del graph, x, y, _
        assert weights() is None
    finally:
        gc.enable()
