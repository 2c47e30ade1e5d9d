"""Resizes, dynamic tensors, signatures and loops, with and without XNNPACK as the fallback."""

import layers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from models import Model, random_values
from oracle import RUNTIME_NAME, accelerated, assert_same, reference, run, runtime
from processes import own_process
from samples import SHAPE, pointwise, split_model, whole_model

from tflite_accel import Delegate
from tflite_accel.tflite import partition

pytestmark = pytest.mark.native

both_fallbacks = pytest.mark.parametrize("resolver", ["BUILTIN_REF", "AUTO"])
SHAPES = [SHAPE, (3, 32, 32, 16), (1, 7, 50, 16), (1, 50, 7, 16), (2, 64, 48, 16), SHAPE]


def compare(model, resolver, feeds, declined):
    """Run one interpreter on each list of inputs in turn."""
    delegate = Delegate()
    interpreter = accelerated(model, threads=2, resolver=resolver, delegate=delegate)
    for inputs in feeds:
        assert_same(run(interpreter, inputs), run(reference(model), inputs))
        report = delegate.report()
        assert sorted(item.node.name for item in report.declined) == sorted(declined)
        assert report.partitions and all(part.steps for part in report.partitions)


def images(shapes=SHAPES):
    rng = np.random.default_rng(0)
    return [[random_values(rng, shape, "float32")] for shape in shapes]


@both_fallbacks
@own_process
def test_resizing_again_and_again(resolver):
    compare(whole_model(), resolver, images(), [])
    compare(split_model(), resolver, images(), ["SIN"])


@own_process
def test_resizing_when_xnnpack_takes_a_node_between_partitions():
    model = Model()
    first = pointwise(model, model.input(SHAPE, "float32"), 32)
    middle = model.add("ROUND", [first], model.like(first))
    compare(model.build(pointwise(model, middle)), "AUTO", images(SHAPES[:3] * 2), ["ROUND"])


@own_process
def test_a_bad_resize_names_the_node_and_can_be_undone():
    interpreter = accelerated(whole_model())
    with pytest.raises(RuntimeError, match=r"node 0 \(CONV_2D\) cannot run"):
        run(interpreter, *images([(1, 4, 4, 5)]))
    assert_same(run(interpreter, *images([SHAPE])), run(reference(whole_model()), *images([SHAPE])))


@both_fallbacks
@own_process
def test_known_shapes_are_not_planned_again(resolver):
    plans, schedule = [], partition.schedule_partition
    partition.schedule_partition = lambda *given: plans.append(1) or schedule(*given)
    compare(whole_model(), resolver, images(SHAPES[:2] * 3), [])
    assert len(plans) == 2


@both_fallbacks
@own_process
def test_a_partition_after_a_dynamic_tensor(resolver):
    model = Model()
    first = pointwise(model, model.input(SHAPE, "float32"))
    tiled = model.add("TILE", [first, model.input([4], "int32")], model.like(first))
    repeats = [(1, 1, 1, 1), (2, 1, 3, 1), (1, 3, 2, 1), (4, 4, 2, 1), (1, 1, 1, 1)]
    feeds = [[*images([SHAPE])[0], np.int32(each)] for each in repeats]
    compare(model.build(pointwise(model, tiled)), resolver, feeds, ["TILE"])


@both_fallbacks
@own_process
def test_an_output_shape_that_arrives_as_an_input(resolver):
    model, rng = Model(), np.random.default_rng(0)
    source, wanted = model.input((1, 4, 4, 16), "float32"), model.input([4], "int32")
    grown = layers.transpose_conv(model, rng, source, wanted, 16, (3, 3), 2)
    built = model.build(model.add("SIN", [grown], model.like(grown)))
    sizes = [(8, 8), (7, 8), (8, 7), (8, 8)]
    feeds = [[*images([source.shape])[0], np.int32([1, *size, 16])] for size in sizes]
    compare(built, resolver, feeds, ["SIN"])


def loop_model(grows):
    """`for _ in range(3): x = conv(x)`, where x may double in height each time."""
    model = Model()
    condition, body = model.subgraph(), model.subgraph()
    counter, _ = condition.input([1], "int32"), condition.input(SHAPE, "float32")
    limit = condition.constant([3], "int32")
    condition.output(condition.add("LESS", [counter, limit], condition.tensor([1], "bool")))

    counter, image = body.input([1], "int32"), body.input(SHAPE, "float32")
    counter = body.add("ADD", [counter, body.constant([1], "int32")], body.like(counter), "Add")
    if grows:
        image = body.add("TILE", [image, body.constant([1, 2, 1, 1], "int32")], body.like(image))
    body.output(counter, pointwise(body, image))

    start = [model.constant([0], "int32"), pointwise(model, model.input(SHAPE, "float32"))]
    results = [model.like(tensor) for tensor in start]
    model.add("WHILE", start, results, "While", condSubgraphIndex=1, bodySubgraphIndex=2)
    return model.build(pointwise(model, results[1]))


@both_fallbacks
@pytest.mark.parametrize("grows", [False, True])
@own_process
def test_while_bodies(resolver, grows):
    declined = ["WHILE", *["TILE"] * grows]
    compare(loop_model(grows), resolver, images([SHAPE, SHAPE, (2, 9, 8, 16), SHAPE]), declined)


@both_fallbacks
@own_process
def test_several_signatures(resolver):
    model, channels = Model(), {"narrow": 16, "wide": 32}
    model.model.signatureDefs = []
    for number, (graph, key) in enumerate(zip([model, model.subgraph()], channels)):
        source = graph.input(SHAPE, "float32")
        result = pointwise(graph, source, channels[key])
        graph.output(result)
        ends = [schema.TensorMapT("x", source.index)], [schema.TensorMapT("y", result.index)]
        model.model.signatureDefs.append(schema.SignatureDefT(*ends, key, number))
    built, delegate = model.build(), Delegate()
    interpreters = accelerated(built, None, 2, resolver, delegate), reference(built)
    for (image,) in images():
        for key in channels:
            assert_same(*([each.get_signature_runner(key)(x=image)["y"]] for each in interpreters))
    assert [bool(part.steps) for part in delegate.report().partitions] == [True, True]


@own_process
def test_preserving_all_tensors():
    settings = {"model_content": whole_model(), "experimental_preserve_all_tensors": True}
    ours = runtime.Interpreter(experimental_delegates=[Delegate()], **settings)
    theirs = runtime.Interpreter(**settings)
    assert_same(run(ours, *images([SHAPE])), run(theirs, *images([SHAPE])))
    if RUNTIME_NAME != "tflite_runtime":  # which gives a partition's inner tensors no memory
        (inner,) = theirs._get_ops_details()[0]["outputs"]
        assert_same([ours.get_tensor(inner)], [theirs.get_tensor(inner)])
