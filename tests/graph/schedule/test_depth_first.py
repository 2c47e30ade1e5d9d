"""Any run of steps gives the reference's results over bands of any height."""

import layers
import numpy as np
import pytest
from groups import check_guarded, force_bands, longest
from image_graphs import CHANNELS, ImageGraph
from models import VALID, Model, random_quantization, random_values
from planning import watching

from tflite_accel.delegate import boards

pytestmark = pytest.mark.one_tier


def kinds(group):
    return [step.kind for step in group.members]


def check_graph(graph, **settings):
    check_guarded(graph.build(), graph.runs(), **settings)


def random_sizes(rng, count):
    heights = rng.choice([1, 2, 3, 5, 8, 13, 18, 23], count, replace=False)
    return [(int(rng.choice([1, 1, 2])), int(h), int(rng.choice([5, 17]))) for h in heights]


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize(
    "case", [pytest.param(n, marks=() if n == 1 else pytest.mark.native) for n in range(1, 7)]
)
def test_a_random_graph(dtype, case, rng, monkeypatch):
    """Every third case is resized, and every other one is cut into groups at random."""
    saving = longest if case % 2 else lambda group: rng.random() * len(group.members)
    groups = force_bands(monkeypatch, int(rng.choice([1, 1, 2, 3, 7])), saving)
    algorithm = rng.choice(["gemm", "winograd_2x2", "winograd_4x4", "zero_skipping"])
    monkeypatch.setenv(boards.ALGORITHM_VARIABLE, algorithm)
    is_planar = rng.random() < 0.15
    graph = ImageGraph(rng, dtype, random_sizes(rng, 1 if case % 3 else 4), is_planar)
    first = graph.transpose(graph.image) if is_planar else graph.image
    is_hybrid = dtype == "float32" and rng.random() < 0.15
    graph.depthwise(graph.conv(first, CHANNELS, "int8" if is_hybrid else None, taps=(3, 3)))
    del graph.values[-2]  # With no other reader of it, those two layers can always form a group.
    graph.grow(moves=7)
    check_graph(graph, threads=int(rng.integers(1, 5)), at_end=case % 4 < 2)
    assert groups


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("side", [2, 4])
def test_winograd_keeps_to_whole_tiles(dtype, side, rng, monkeypatch):
    groups = force_bands(monkeypatch, band=1)
    monkeypatch.setenv(boards.ALGORITHM_VARIABLE, f"winograd_{side}x{side}")
    graph = ImageGraph(rng, dtype, [(2, 27, 5)])
    first = graph.conv(graph.image, CHANNELS, taps=(3, 3))
    second = graph.conv(graph.conv(first, CHANNELS, taps=(3, 3)), CHANNELS, taps=(3, 3))
    graph.depthwise(graph.add(second, first), taps=(3, 3), stride=(3, 1))
    check_graph(graph, threads=3)
    (group,) = groups
    assert [part.window.tile_rows for part in group.parts] == [side, side, side, 1]


def planar_graph(rng, dtype):
    """Return a graph whose planar input goes through a table, and that table's result."""
    graph = ImageGraph(rng, dtype, [(1, 13, 17)], is_planar=True)
    return graph, graph.model.add("HARD_SWISH", [graph.image], graph.model.like(graph.image))


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_planar_input_is_transposed_band_by_band(dtype, rng, monkeypatch):
    groups = force_bands(monkeypatch, band=2)
    graph, planar = planar_graph(rng, dtype)
    graph.conv(graph.transpose(planar), CHANNELS, taps=(3, 3), stride=(2, 1))
    check_graph(graph, threads=2)
    (group,) = groups
    assert max(part.window.input_planes for part in group.parts) == 3


@pytest.mark.native
def test_planes_that_two_steps_read_at_different_rows(rng, monkeypatch):
    groups = force_bands(monkeypatch, band=1)
    graph, planar = planar_graph(rng, "int8")
    ahead = graph.conv(graph.transpose(planar), CHANNELS, taps=(3, 3))
    graph.add(graph.conv(graph.transpose(planar), CHANNELS, taps=(1, 1)), ahead)
    check_graph(graph)
    assert groups


@pytest.mark.native
def test_an_upsampled_image_is_concatenated_band_by_band(rng, monkeypatch):
    groups = force_bands(monkeypatch, band=1)
    graph = ImageGraph(rng, "float32", [(2, 5, 5)])
    graph.upsampling(graph.image)
    graph.concatenation(graph.values[-1])
    graph.depthwise(graph.values[-1], taps=(3, 3))
    check_graph(graph, threads=3)
    (group,) = groups
    assert kinds(group)[0] == "copy" and kinds(group)[-1] == "depthwise"


@pytest.mark.native
def test_a_reader_is_not_delayed_past_an_update_in_place(rng, monkeypatch):
    groups = force_bands(monkeypatch, band=1)
    graph = ImageGraph(rng, "float32", [(1, 8, 5)])
    model, operand = graph.model, graph.conv(graph.image, CHANNELS, taps=(1, 1))
    before = graph.depthwise(operand, taps=(3, 3))
    update = model.constant(random_values(rng, (1, 2, 5, CHANNELS), "float32"))
    operands = [operand, update, graph.integers([0, 3, 0, 0])]
    updated = model.add("DYNAMIC_UPDATE_SLICE", operands, model.like(operand))
    graph.depthwise(graph.keep(updated, graph.sides[operand.index]), taps=(3, 3))
    graph.conv(graph.conv(before, CHANNELS, taps=(1, 1)), CHANNELS, taps=(1, 1))
    check_graph(graph)
    assert groups


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_one_plan_serves_other_heights_widths_and_batches(dtype, rng, monkeypatch):
    groups = force_bands(monkeypatch, band=2)
    sizes = [(1, 8, 5), (2, 13, 17), (1, 1, 1), (3, 2, 33), (1, 50, 4), (2, 23, 17)]
    graph = ImageGraph(rng, dtype, sizes)
    graph.residual(graph.depthwise(graph.image, taps=(3, 3), stride=(2, 1)))
    graph.conv(graph.concatenation(graph.values[-1], graph.depthwise), CHANNELS, taps=(1, 1))
    with watching() as seen:
        check_graph(graph, threads=3)
    assert len(seen.plans) == 2
    assert len(groups) == 2 and len(groups[1].members) >= 5


@pytest.mark.native
@pytest.mark.parametrize("algorithm", ["gemm", "winograd_4x4"])
@pytest.mark.parametrize("axis", range(3))
def test_an_empty_image_comes_and_goes(algorithm, axis, rng, monkeypatch):
    """Where the image has no rows or columns, the first layer reads only its padding."""
    groups = force_bands(monkeypatch, band=1)
    monkeypatch.setenv(boards.ALGORITHM_VARIABLE, algorithm)
    empty = np.where(np.arange(3) == axis, 0, (1, 8, 5)).tolist()
    graph = ImageGraph(rng, "float32", [(1, 8, 5), empty, (1, 8, 5)])
    padded = graph.conv(graph.image, CHANNELS, taps=(3, 3), padding=VALID, border=[[2, 2]] * 2)
    graph.depthwise(padded, taps=(3, 3))
    check_graph(graph, threads=2)
    assert groups


@pytest.mark.native
@pytest.mark.parametrize("algorithm", ["gemm", "winograd_4x4"])
@pytest.mark.parametrize("small", [(1, 2, 5), (1, 8, 2)])
def test_an_image_too_small_for_a_window(algorithm, small, rng, monkeypatch):
    groups = force_bands(monkeypatch, band=1)
    monkeypatch.setenv(boards.ALGORITHM_VARIABLE, algorithm)
    graph = ImageGraph(rng, "float32", [small, (1, 8, 5), small])
    first = graph.depthwise(graph.image, taps=(3, 3))
    output = layers.conv(graph.model, rng, first, CHANNELS, (3, 3), padding=VALID)
    check_guarded(graph.model.build(output), graph.runs(), threads=2)
    assert groups


@pytest.mark.native
@pytest.mark.parametrize(("dtype", "planes"), [("int8", 2), ("int16", 3), ("float32", 2)])
def test_other_planes_are_interleaved_too(dtype, planes, rng, monkeypatch):
    groups = force_bands(monkeypatch, band=1)
    model, shape = Model(), (1, planes, 7, 19)
    source = model.input(shape, dtype, **random_quantization(rng, dtype))
    pixels = model.like(source, (1, 7, 19, planes))
    model.add("TRANSPOSE", [source, model.constant([0, 2, 3, 1], "int32")], pixels)
    output = layers.conv(model, rng, pixels, CHANNELS, (3, 3))
    check_guarded(model.build(output), [[random_values(rng, shape, dtype)]], threads=3)
    (group,) = groups
    assert group.parts[0].window.input_planes == planes


@pytest.mark.native
@pytest.mark.parametrize("order", [(2, 1, 0, 3), (0, 2, 1, 3), (1, 2, 0, 3), (2, 0, 1, 3)])
def test_a_transpose_of_whole_pixels_feeds_bands(order, rng, monkeypatch):
    """Some of these copies do not write their rows in order, and so must stay out of the group."""
    groups = force_bands(monkeypatch, band=1)
    model, shape = Model(), (3, 7, 5, 24)
    source = model.input(shape, "float32")
    pixels = model.like(source, [shape[axis] for axis in order])
    model.add("TRANSPOSE", [source, model.constant(order, "int32")], pixels)
    first = layers.conv(model, rng, pixels, CHANNELS, (3, 3))
    output = layers.conv(model, rng, first, CHANNELS, (3, 3))
    check_guarded(model.build(output), [[random_values(rng, shape, "float32")]], threads=3)
    assert groups
