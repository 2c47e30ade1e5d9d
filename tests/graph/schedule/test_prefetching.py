"""On Arm, GEMMs prefetch later weights and the next band of input. No result may change."""

import layers
import pytest
from command_line import save
from groups import check_guarded, force_bands
from image_graphs import CHANNELS, ImageGraph
from models import Model, random_values
from oracle import accelerated, assert_same, reference, run
from planning import watching

from tflite_accel.delegate import boards
from tflite_accel.ops.compute.gemm.panel_calls import PanelCalls
from tflite_accel.ops.target.tiers import Target
from tflite_accel.runtime.linker import Program

pytestmark = pytest.mark.tiers("neon", "dotprod", "i8mm")
SHAPE = (1, 12, 12, 16)


@pytest.fixture
def streams(monkeypatch):
    """Return a list that will receive each stream that gets into a plan."""
    seen, prefetch = [], PanelCalls.stream_prefetch

    def record(calls, stream, *arguments):
        seen.append(stream)
        return prefetch(calls, stream, *arguments)

    monkeypatch.setattr(PanelCalls, "stream_prefetch", record)
    return seen


@pytest.fixture
def pi4(monkeypatch):
    """Plan for a Pi 4's memory system, whichever tier runs."""
    board = boards.BOARDS["pi4"]
    monkeypatch.setattr(boards, "hardware", lambda _: (board.core, board.memory))
    monkeypatch.setenv(boards.ALGORITHM_VARIABLE, "gemm")


@pytest.fixture
def cold_inputs(monkeypatch):
    monkeypatch.setenv(boards.ALGORITHM_VARIABLE, "gemm")
    monkeypatch.setattr(Target, "cold_bytes", lambda _, nbytes: nbytes)


def classifier(rng):
    """Return a model whose first layer has the multiplies, and whose last one has the weights."""
    model = Model()
    value = layers.conv(model, rng, model.input(SHAPE, "int8", 0.05), 64, (3, 3))
    window = {"filterHeight": 4, "filterWidth": 4, "strideH": 4, "strideW": 4}
    value = model.add("MAX_POOL_2D", [value], model.like(value), "Pool2D", **window)
    return model.build(layers.conv(model, rng, value, 1408, (3, 3), stride=3))


def test_a_stored_plan_still_prefetches_late_weights(streams, pi4, rng, tmp_path, monkeypatch):
    linked, link = [], Program.__init__

    def record(program, plan, *arguments, **named):
        linked.append((list(plan.code), list(plan.registers)))
        link(program, plan, *arguments, **named)

    monkeypatch.setattr(Program, "__init__", record)
    model, inputs = classifier(rng), [random_values(rng, SHAPE, "int8")]
    path, expected = save(tmp_path, model), run(reference(model), inputs)
    for is_stored in (False, True):
        with watching() as seen:
            assert_same(run(accelerated(path), inputs), expected)
        assert bool(seen.plans) != is_stored
    fresh, stored = linked
    assert streams and stored == fresh
    for start, nbytes, _ in streams:
        assert start.tensor.is_constant and start.offset + nbytes <= start.tensor.nbytes


def test_a_gemm_of_variable_size_gets_no_stream(streams, pi4, rng):
    model = classifier(rng)
    ours, theirs, counts = accelerated(model), reference(model), []
    with watching() as seen:
        for height in (12, 11, 5):
            inputs = [random_values(rng, (1, height, *SHAPE[2:]), "int8")]
            assert_same(run(ours, inputs), run(theirs, inputs))
            counts.append(len(streams))
    assert len(seen.plans) == 2 and counts[0] == counts[-1] > 0


@pytest.mark.parametrize(("dtype", "is_planar"), [("float32", True), ("int8", False)])
def test_a_group_prefetches_its_next_band(dtype, is_planar, streams, cold_inputs, rng, monkeypatch):
    force_bands(monkeypatch, band=2)
    graph = ImageGraph(rng, dtype, [(1, 13, 17), (1, 9, 17)], is_planar)
    first = graph.transpose(graph.image) if is_planar else graph.image
    graph.depthwise(graph.conv(first, 2 * CHANNELS, taps=(3, 3)), taps=(3, 3))
    check_guarded(graph.build(), graph.runs(), threads=2)
    assert {stream.is_planar for stream in streams} == {is_planar}
