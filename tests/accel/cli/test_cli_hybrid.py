"""`verify` on models that round their floats to 8 bits as they run."""

import functools

import layers
import numpy as np
import pytest
from command_line import assert_plain, call, save
from models import Model
from planning import watching

from tflite_accel.cli.verify.model_file import ModelFile
from tflite_accel.ops.builtins import operators
from tflite_accel.ops.compute.elementwise.step import Formula

pytestmark = pytest.mark.native
SHAPE = (16, 64)


def hybrid_layers(graph, value, count):
    rng = np.random.default_rng(0)
    for _ in range(count):
        weights = graph.constant(rng.integers(-127, 128, (64, 64)), "int8", 0.004)
        operands = [value, weights, None]
        value = graph.add("FULLY_CONNECTED", operands, graph.like(value), "FullyConnected", 3)
        value = graph.add("TANH", [value], graph.like(value))
    return value


def deep_model():
    model = Model()
    value = hybrid_layers(model, model.input(SHAPE, "float32"), 12)
    return model.build(model.add("ABS", [value], model.like(value)))


def loop_model():
    model = Model()
    condition, body = model.subgraph(), model.subgraph()
    counter, _ = condition.input([1], "int32"), condition.input(SHAPE, "float32")
    limit = condition.constant([5], "int32")
    condition.output(condition.add("LESS", [counter, limit], condition.tensor([1], "bool")))
    counter, state = body.input([1], "int32"), body.input(SHAPE, "float32")
    body.output(body.add("ADD", [counter, body.constant([1], "int32")], body.like(counter), "Add"))
    body.output(body.add("ABS", [hybrid_layers(body, state, 1)], body.like(state)))
    start = [model.constant([0], "int32"), model.input(SHAPE, "float32")]
    results = [model.like(tensor) for tensor in start]
    model.add("WHILE", start, results, "While", condSubgraphIndex=1, bodySubgraphIndex=2)
    return model.build(results[1])


def plant_fault(monkeypatch, slope, is_active=lambda: True):
    """Give ABS another slope below zero."""
    operator, wrong = operators()["ABS"], Formula("leaky_relu", {"alpha": slope})
    formula = operator.formula
    monkeypatch.setattr(operator, "formula", lambda node: wrong if is_active() else formula(node))


@pytest.mark.parametrize("build", [deep_model, loop_model])
def test_correct_kernels_pass(build, tmp_path, capsys):
    result = call(capsys, "verify", save(tmp_path, build()))
    assert_plain(result)
    assert "each node on its own" in result.out and "XNNPACK's: " in result.out


def transposed(model, rng, source, **more):
    wanted = model.constant([1, 12, 12, 16], "int32")
    return layers.transpose_conv(model, rng, source, wanted, 16, (3, 3), 2, **more)


@pytest.mark.parametrize(
    ("layer", "axis"),
    [
        pytest.param(layers.depthwise, 0, id="depthwise, as the converter writes it"),
        pytest.param(layers.depthwise, 3, id="depthwise"),
        pytest.param(transposed, 0, id="transposed"),
        pytest.param(functools.partial(layers.conv, channels=16, groups=4), 0, id="grouped"),
    ],
)
def test_a_filter_with_one_scale_which_the_reference_reads_past(layer, axis, tmp_path, capsys, rng):
    model = Model()
    source = model.input((1, 6, 6, 64), "float32")
    output = layer(model, rng, source, compressed="int8", per_channel=False)
    model.raw.tensors[model.raw.operators[0].inputs[1]].quantization.quantizedDimension = axis
    assert_plain(result := call(capsys, "verify", save(tmp_path, model.build(output))))
    assert "each node on its own" in result.out


@pytest.mark.parametrize(
    ("build", "place"), [(deep_model, "node 24 (ABS),"), (loop_model, "node 3 (ABS) of subgraph 2")]
)
def test_a_fault_that_rounding_would_hide(build, place, tmp_path, capsys, monkeypatch):
    plant_fault(monkeypatch, -1.001)
    result = call(capsys, "verify", save(tmp_path, build()))
    assert result.status == 1 and place in result.out


def test_a_gross_fault_of_the_whole_model(tmp_path, capsys, monkeypatch):
    with watching() as seen:
        # The whole model is planned first, so only it gets the fault.
        plant_fault(monkeypatch, 0.0, lambda: not seen.plans)
        result = call(capsys, "verify", save(tmp_path, deep_model()))
    assert_plain(result, status=1)
    assert "layers agree" in result.out


def test_weights_after_the_flatbuffer_are_kept():
    model = Model()
    weights = model.constant(np.arange(4), "float32")
    buffer = model.model.buffers[-1]
    stored, buffer.data, buffer.offset, buffer.size = buffer.data.tobytes(), None, 4096, 16
    assert stored in ModelFile(model.build(weights).ljust(4096, b"\0") + stored).starting_at(0)
