"""STABLEHLO_COMPOSITE runs as the nodes of its decomposition."""

import layers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from models import Model, random_values
from oracle import RUNTIME_NAME, accelerated, assert_same, left_to_runtime, reference, run
from planning import watching

from tflite_accel import Delegate

pytestmark = [
    pytest.mark.native,
    pytest.mark.skipif(RUNTIME_NAME == "tflite_runtime", reason="it cannot load a composite"),
]
NAME, SHAPE = "STABLEHLO_COMPOSITE", (1, 3, 5, 4)


def call(graph, callee, inputs, outputs=1):
    """`callee` is a subgraph, or any number."""
    number = callee if isinstance(callee, int) else graph.model.subgraphs.index(callee.raw)
    results = graph.add(NAME, inputs, [graph.like(inputs[0]) for _ in range(outputs)])
    node = graph.raw.operators[-1]
    node.builtinOptions2Type = schema.BuiltinOptions2.StableHLOCompositeOptions
    node.builtinOptions2 = schema.StableHLOCompositeOptionsT(
        name="test", decompositionSubgraphIndex=number, compositeAttributes=[0]
    )
    return results


def node(graph, name, *inputs):
    return graph.add(name, inputs, graph.like(inputs[0]), {"SUB": "Sub"}.get(name))


def inputs_of(graph, count=1):
    return [graph.input(SHAPE, "float32") for _ in range(count)]


def difference(graph):
    """Its inputs and outputs are listed in another order than that of their tensors."""
    first, second = inputs_of(graph, 2)
    graph.raw.inputs.reverse()
    gap = node(graph, "SUB", first, second)
    graph.output(node(graph, "ABS", gap), gap)
    return graph


def compare(built, shapes=(SHAPE,), declined=(), resolver="BUILTIN_REF"):
    """Return the delegate's report."""
    delegate, rng = Delegate(disable_tflite_runtime_fallback=not declined), np.random.default_rng(0)
    ours, theirs = accelerated(built, delegate=delegate, resolver=resolver), reference(built)
    assert left_to_runtime(ours) == list(declined)
    for shape in shapes:
        inputs = [random_values(rng, shape, "float32") for _ in theirs.get_input_details()]
        assert_same(run(ours, inputs), run(theirs, inputs))
    return delegate.report()


@pytest.mark.parametrize("resolver", ["BUILTIN_REF", "AUTO"])
def test_fusion_sees_through_a_composite(resolver, rng):
    model = Model()
    inner = model.subgraph()
    inner.output(node(inner, "RELU", *inputs_of(inner)))
    (result,) = call(model, inner, [layers.conv(model, rng, *inputs_of(model), 4)])
    with watching() as seen:
        (partition,) = compare(model.build(result), resolver=resolver).partitions
    assert len(seen.plans) == 1
    assert [source.name for source in partition.nodes] == ["CONV_2D", NAME]
    assert partition.steps[-1].nodes == partition.nodes


def test_used_twice_and_resized():
    model = Model()
    inner, (x, y) = difference(model.subgraph()), inputs_of(model, 2)
    size, gap = call(model, inner, [x, y], 2)
    built = model.build(*call(model, inner, [size, x], 2), gap)
    shapes = [SHAPE, (2, 7, 3, 4), (1, 9, 9, 4), (6,), SHAPE]
    assert len(compare(built, shapes).partitions) == 1


@pytest.mark.parametrize("callee_first", [False, True])
def test_nested(callee_first):
    """The runtime offers subgraphs in order, so one may be delegated before its caller is read."""
    model = Model()
    outer, inner = [model.subgraph(), model.subgraph()][:: -1 if callee_first else 1]
    size, gap = call(outer, difference(inner), inputs_of(outer, 2), 2)
    outer.output(node(outer, "SUB", gap, size))
    report = compare(model.build(*call(model, outer, inputs_of(model, 2))))
    assert (len(report.partitions), report.declined) == (1, ())


def test_a_declined_composite_calls_one_that_was_delegated_before():
    model = Model()
    inner, outer = difference(model.subgraph()), model.subgraph()
    outer.output(node(outer, "ATAN2", *call(outer, inner, inputs_of(outer, 2), 2)))
    (result,) = call(model, outer, inputs_of(model, 2))
    report = compare(model.build(node(model, "NEG", result)), declined=[NAME])
    assert report.declined[0].reason.endswith("has ATAN2: the operator is not implemented")
    names = [[source.name for source in partition.nodes] for partition in report.partitions]
    assert names == [["NEG"], [NAME]]


def test_a_declined_composite_keeps_its_constants():
    model = Model()
    inner = model.subgraph()
    x, y = inputs_of(inner, 2)
    inner.output(node(inner, "ABS", y), node(inner, "ATAN2", x, y))
    constant = node(model, "NEG", model.constant(np.ones(SHAPE, "float32")))
    results = call(model, inner, [*inputs_of(model), constant], 2)
    compare(model.build(node(model, "SUB", *results)), declined=["NEG", NAME])


def test_outputs_that_are_inputs_or_constants(rng):
    model = Model()
    inner = model.subgraph()
    x, _unused, y = inputs_of(inner, 3)
    inner.output(y, inner.constant(random_values(rng, SHAPE, "float32")), node(inner, "NEG", x))
    results = call(model, inner, inputs_of(model, 3), 3)
    assert len(compare(model.build(*results, node(model, "SUB", *results[:2]))).partitions) == 1


def test_an_operand_that_is_constant_only_in_the_caller():
    model = Model()
    inner = model.subgraph()
    operands = [*inputs_of(inner), inner.input([4], "int32")]
    inner.output(inner.add("TRANSPOSE", operands, inner.like(operands[0])))
    order = model.constant([0, 2, 1, 3], "int32")
    assert not compare(model.build(*call(model, inner, [*inputs_of(model), order]))).declined


def doubling(model, inner):
    for _ in range(15):
        following, (value,) = model.subgraph(), inputs_of(inner)
        for _ in range(4):
            (value,) = call(inner, following, [value])
        inner.output(value)
        inner = following
    inner.output(node(inner, "NEG", *inputs_of(inner)))


def unwritten(model, inner):
    inner.output(node(inner, "SUB", *inputs_of(inner), inner.tensor(SHAPE, "float32")))


# Each reason for declining comes with what fills the decomposition.
MALFORMED = {
    "subgraph 9, is missing": lambda m, inner: inner.output(*call(inner, 9, inputs_of(inner))),
    "subgraph -1, is missing": lambda m, inner: inner.output(*call(inner, -1, inputs_of(inner))),
    "or recursive": lambda m, inner: inner.output(*call(inner, 0, inputs_of(inner))),
    "calls itself": lambda m, inner: inner.output(*call(inner, 1, inputs_of(inner))),
    "could not be found": lambda m, inner: difference(inner),
    "another type": lambda m, inner: inner.output(inner.input(SHAPE, "int32")),
    "before writing it": unwritten,
    "too many nodes": doubling,
}


@pytest.mark.parametrize("reason", MALFORMED)
def test_a_malformed_composite_is_declined(reason, monkeypatch):
    """No tensors are allocated, since the runtime's own kernel would recurse without end."""
    monkeypatch.setattr("tflite_accel.tflite.reader.calls._MAX_NODES", 100)
    model, delegate = Model(), Delegate()
    inner = model.subgraph()
    MALFORMED[reason](model, inner)
    ours = accelerated(model.build(*call(model, inner, inputs_of(model))), delegate=delegate)
    assert left_to_runtime(ours) == [NAME]
    assert any(reason in item.reason for item in delegate.report().declined if not item.subgraph)


@pytest.mark.parametrize("other_use", [None, "a signature", "a later caller", "a declined node"])
def test_a_decomposition_is_claimed_only_if_the_runtime_may_run_it(other_use):
    model = Model()
    callee = difference(model.subgraph())
    first, second = call(model, callee, inputs := inputs_of(model, 2), outputs=2)
    model.output(node(model, "SUB", first, model.constant(np.ones(SHAPE, "float32"))))
    model.signature("main", model, dict(zip("ab", inputs)), {"y": first})
    if other_use == "a signature":
        model.signature("callee", callee, {}, {})
    elif other_use == "a later caller":
        later = model.subgraph()
        later.output(*call(later, callee, inputs_of(later, 2), outputs=2))
    elif other_use == "a declined node":
        model.output(model.add("WHERE", [second], model.like(second, dtype="int64")))
    delegate, claims = Delegate(), []
    delegate._state.on_claim = claims.append
    accelerated(model.build(), delegate=delegate)
    assert len(claims) == (len(model.model.subgraphs) if other_use else 1)
