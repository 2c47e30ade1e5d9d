"""The verifier catches each kind of broken graph or schedule, and names the pass at fault."""

import pytest

from tflite_accel.graph import pipeline
from tflite_accel.graph.analysis.folding import FoldingBudget
from tflite_accel.graph.ir.graph import Graph
from tflite_accel.graph.ir.inspection import VERIFY_VARIABLE, Inspector
from tflite_accel.graph.ir.schedule import Aliases, Schedule
from tflite_accel.graph.ir.verifier import VerificationError, verify
from tflite_accel.ops.compute.copy.move import Move
from tflite_accel.ops.core.algebra import Algebra
from tflite_accel.ops.core.elements import FLOAT32
from tflite_accel.ops.core.node import Node
from tflite_accel.ops.core.tensor import Tensor, zeros
from tflite_accel.ops.target.tiers import TIERS, Target

pytestmark = pytest.mark.native


def tensors(size=4):
    return [Tensor(FLOAT32, (size,), name=name) for name in "xyz"]


def graph_of(*edges, inputs, outputs):
    nodes = [Node(at, "ABS", 1, [source], [output]) for at, (source, output) in enumerate(edges)]
    return Graph(nodes, outputs, inputs)


def schedule_of(steps, inputs, outputs):
    external = {*inputs, *outputs}
    return Schedule(steps, Target(TIERS[0]), Aliases(), inputs, outputs, external, external)


def assert_caught(ir, fault):
    with pytest.raises(VerificationError, match=f"^after the pass guilty, .*{fault}"):
        verify(ir, "guilty")


@pytest.mark.parametrize(
    ("edges", "fault"),
    [
        (["yz", "xy"], "reads 'y' before it is defined"),
        (["yz"], "reads 'y' before it is defined"),
        (["xy", "xy", "yz"], "defines 'y' a second time"),
        (["xy"], "the output 'z' is never defined"),
    ],
)
def test_a_miswired_graph(edges, fault):
    x, _, z = every = tensors()
    edges = [[every["xyz".index(name)] for name in edge] for edge in edges]
    assert_caught(graph_of(*edges, inputs=[x], outputs=[z]), fault)


def test_a_node_that_changed_behind_the_chains():
    x, y, z = tensors()
    verify(graph := graph_of((x, y), (y, z), inputs=[x], outputs=[z]), "innocent")
    graph.nodes[1].operands[0] = x
    assert_caught(graph, "are not its operands")
    graph.nodes[1].inputs[0] = x
    assert_caught(graph, "use-def chain")


@pytest.mark.parametrize("shape", [None, (-1,), (None,)])
def test_a_missing_shape(shape):
    x, y, _ = tensors()
    y.shape = shape
    assert_caught(graph_of((x, y), inputs=[x], outputs=[y]), "'y', which has no valid shape")
    assert_caught(schedule_of([Move(x, y)], [x], [y]), "'y', which has no valid shape")


def test_a_broken_schedule():
    x, y, z = tensors()
    first, second = Move(x, y), Move(y, z)
    verify(schedule_of([first, second], [x], [z]), "innocent")
    assert_caught(schedule_of([second, first], [x], [z]), "reads 'y' before any step writes it")
    assert_caught(schedule_of([first], [x], [z]), "the output 'z' is never written")
    assert_caught(schedule_of([first, first, second], [x], [z]), "scheduled 2 times")
    assert_caught(schedule_of([Move(x, zeros((4,), FLOAT32))], [x], []), "lies in a constant")


def test_an_alias_needs_no_step():
    x, y, z = tensors()
    schedule = schedule_of([Move(y, z)], [x], [z])
    schedule.aliases.put(y, x)
    verify(schedule, "innocent")


def test_verifying_adds_no_guard():
    algebra = Algebra()
    x, y, _ = tensors(algebra.input("length", 0, 100, 4))
    verify(graph_of((x, y), inputs=[x], outputs=[y]), "innocent")
    verify(schedule_of([Move(x, y)], [x], [y]), "innocent")
    assert not algebra.guards


def drop_nodes(graph, context):
    graph.replace({graph.nodes[0]: []})


def drop_steps(schedule):
    schedule.steps = []


@pytest.mark.parametrize(("name", "bug"), [("views", drop_nodes), ("attention", drop_steps)])
def test_the_pipeline_names_the_pass(name, bug, monkeypatch):
    passes = [entry._replace(run=bug) if entry.name == name else entry for entry in pipeline.PASSES]
    monkeypatch.setattr(pipeline, "PASSES", passes)
    monkeypatch.setenv(VERIFY_VARIABLE, "1")
    x, y, _ = tensors()
    nodes, target = [Node(0, "ABS", 1, [x], [y])], Target(TIERS[0])
    with pytest.raises(VerificationError, match=f"after the pass {name}, the output 'y'"):
        pipeline.plan_partition(nodes, [x], [y], Algebra(), target, None, FoldingBudget())


def test_users_get_no_verifier(monkeypatch):
    monkeypatch.delenv(VERIFY_VARIABLE, raising=False)
    assert not Inspector.from_environment().verifies
