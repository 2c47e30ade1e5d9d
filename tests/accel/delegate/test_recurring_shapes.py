"""Shapes that come back get plans of their own, and no program is planned for ever."""

from unittest import mock

import layers
import numpy as np
import pytest
from command_line import save
from models import Model, random_quantization, random_values
from no_compiler import without_compiler
from oracle import accelerated, assert_same, reference, run
from planning import watching
from processes import call
from variable_models import integers

from tflite_accel import Delegate
from tflite_accel.cache.subgraphs import CachedSubgraph
from tflite_accel.delegate import boards, programs, recurrence

pytestmark = pytest.mark.one_tier

DUE = recurrence.Recurrence(node_count=1).runs


class Subject:
    """An interpreter whose every result is compared with the reference's."""

    def __init__(self, model, path=None, **options):
        self.delegate = Delegate(**options)
        self.interpreter = accelerated(path or model, threads=2, delegate=self.delegate)
        self._expected = reference(model)
        self._rng = np.random.default_rng(0)

    def run(self, *inputs, times=1):
        """Run once after a resize, and then again with no call of `allocate_tensors`."""
        want = run(self._expected, inputs)
        assert_same(run(self.interpreter, inputs), want)
        (output,) = self.interpreter.get_output_details()
        for _ in range(times - 1):
            for detail, value in zip(self.interpreter.get_input_details(), inputs):
                self.interpreter.set_tensor(detail["index"], value)
            self.interpreter.invoke()
            assert_same([self.interpreter.get_tensor(output["index"])], want)

    def run_on(self, *shapes, times=1):
        dtype = self.interpreter.get_input_details()[0]["dtype"]
        self.run(*(random_values(self._rng, shape, dtype) for shape in shapes), times=times)

    def image(self, side, times=1):
        self.run_on((1, side, side, 32), times=times)

    def filters(self, width, times=1):
        self.run_on((1, 3, 3, 8), (8, 1, width, 8), [8], times=times)

    @property
    def has_fixed_plan(self):
        (partition,) = self.delegate._state.partitions()
        return not partition.program.plan.has_variables

    @property
    def is_handed_back(self):
        return bool(self.delegate.report().declined)


def convolution(dtype="float32", channels=32):
    model, rng = Model(), np.random.default_rng(0)
    source = model.input((1, 24, 24, channels), dtype, **random_quantization(rng, dtype))
    return model.build(layers.conv(model, rng, source, channels, (3, 3)))


def run_time_filter():
    """Return a model that needs a plan for each shape of its filter."""
    model = Model()
    source, filters = model.input((1, 3, 3, 8), "float32"), model.input((8, 1, 1, 8), "float32")
    operands = [source, filters, model.input([8], "float32")]
    return model.build(
        model.add("CONV_2D", operands, model.like(source), "Conv2D", strideW=1, strideH=1)
    )


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_small_shape_that_stays_gets_the_plan_that_it_would_have_had_first(dtype):
    subject, fresh = Subject(convolution(dtype)), Subject(convolution(dtype))
    subject.image(24)
    subject.image(3, times=DUE)
    assert not subject.has_fixed_plan
    with watching() as seen:
        subject.image(3, times=5 * DUE)
        subject.image(24)
        subject.image(3)
    assert subject.has_fixed_plan and not seen.plans
    fresh.image(3)
    ours, best = (each.delegate.report().partitions[0].steps for each in (subject, fresh))
    assert [step.kind for step in ours] == [step.kind for step in best]


def test_shapes_that_take_turns_get_plans_ever_more_rarely():
    subject, sides = Subject(convolution()), [8, 7, 6, 5, 4, 3]
    subject.image(24)
    subject.image(8)
    with watching() as seen:
        made = []
        for _ in range(2 * DUE):
            for side in sides:
                subject.image(side)
            made.append(len(seen.plans))
    assert made[DUE - 3] == 0 and made[DUE] == 1 and made[-1] == 2


@pytest.mark.parametrize(("side", "runs"), [(3, 4), (8, DUE)])
def test_a_few_pixels_leave_a_wide_winograd_soonest(side, runs, monkeypatch):
    monkeypatch.setenv(boards.ALGORITHM_VARIABLE, "winograd_4x4")
    subject = Subject(convolution(channels=256))
    subject.run_on((1, 9, 9, 256))
    subject.run_on((1, side, side, 256), times=runs)
    assert not subject.has_fixed_plan
    subject.run_on((1, side, side, 256))
    assert subject.has_fixed_plan


def test_a_large_shape_waits_longer(monkeypatch):
    monkeypatch.setattr(recurrence, "_SMALL_GAIN_WAIT", 3)
    subject = Subject(convolution())
    subject.image(24)
    subject.image(20, times=3 * DUE)
    assert not subject.has_fixed_plan
    subject.image(20)
    assert subject.has_fixed_plan


def test_a_size_that_arrives_as_data_recurs_too(rng):
    model = Model()
    source, size = model.input((1, 4, 4, 32), "float32"), model.input([2], "int32")
    resized = model.add("RESIZE_BILINEAR", [source, size], model.like(source), "ResizeBilinear")
    subject = Subject(model.build(layers.conv(model, rng, resized, 32)))
    image = random_values(rng, source.shape, "float32")
    for sides, times, is_fixed in ((9, 1, True), (5, 2 * DUE, True), (6, 1, False), (5, 1, True)):
        subject.run(image, np.int32([sides, sides]), times=times)
        assert subject.has_fixed_plan == is_fixed


def test_a_failure_to_plan_leaves_the_run_alone():
    subject = Subject(convolution())
    subject.image(24)
    subject.image(3)
    with mock.patch.object(CachedSubgraph, "plans", side_effect=MemoryError) as plans:
        subject.image(3, times=5 * DUE)
    assert plans.call_count == 1 and not subject.has_fixed_plan


def run_on_stored_plans(path):
    subject = Subject(convolution(), path, disable_tflite_runtime_fallback=True)
    subject.image(24)
    subject.image(5, times=2 * DUE)
    subject.image(3, times=3 * DUE)


def test_a_board_with_no_compiler_keeps_running(tmp_path):
    path = save(tmp_path, convolution())
    call(fill_cache, str(path), TFLITE_ACCEL_CACHE_DIR=tmp_path / "cache")
    assert "tflite-accel" not in without_compiler(tmp_path, run_on_stored_plans, path).stderr


def fill_cache(path):
    subject = Subject(convolution(), path)
    subject.image(24)
    subject.image(5)


def test_a_hundred_shapes_that_each_need_a_plan_are_planned_once():
    subject = Subject(run_time_filter())
    for width in range(100, 0, -1):
        subject.filters(width)
    with watching() as seen:
        for width in range(1, 101):
            subject.filters(width)
    assert seen.calls == 0


@pytest.mark.hands_back
@pytest.mark.parametrize("limit", ["_MAX_PROGRAMS", "_MAX_UNLISTED_BYTES"])
def test_a_full_partition_plans_only_for_shapes_that_recur(limit, monkeypatch):
    monkeypatch.setattr(programs, "_LISTED", 2)
    monkeypatch.setattr(programs, limit, 3)
    subject = Subject(run_time_filter())
    with watching() as seen:
        for width in [*range(1, 20), 1, 2, 3]:
            subject.filters(width)
            assert subject.is_handed_back == (width > 3)
        assert len(seen.plans) == 3
        subject.filters(30, times=DUE)
        assert subject.is_handed_back
        subject.filters(30, times=2)
        assert not subject.is_handed_back and len(seen.plans) == 4


def test_a_full_partition_still_plans_if_that_costs_less_than_a_run(monkeypatch):
    monkeypatch.setattr(programs, "_MAX_PROGRAMS", 3)
    monkeypatch.setattr(recurrence, "_MACS_PER_PLANNED_NODE", 1)
    subject = Subject(run_time_filter())
    for width in [*range(1, 9), 1]:
        subject.filters(width)
    assert not subject.is_handed_back


def test_more_shapes_than_the_table_has_room_for():
    model = Model()
    source = model.input([3000], "int32")
    subject = Subject(model.build(integers(model, "ADD", [source, 1], [1], "Add")))
    with watching() as seen:
        for length in range(3000, 0, -1):
            subject.run(np.arange(length, dtype="int32"))
    assert len(seen.plans) <= 3
