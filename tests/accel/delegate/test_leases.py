"""A new interpreter starts on what a dead one has left, and behaves as if it were the first."""

import gc
import weakref
from unittest import mock

import layers
import numpy as np
import pytest
from command_line import save
from control_flow import streaming
from models import Model, random_values
from oracle import accelerated, assert_same, declining, random_inputs, reference, run, runtime
from planning import watching
from processes import in_child, own_process, wait_until, workers
from reloading import assert_looks_up, copy_of, lookup, overwrite
from samples import checker, shared_weights, split_model, whole_model

import tflite_accel
from tflite_accel.cache import recent
from tflite_accel.cache.subgraphs import CachedSubgraph
from tflite_accel.delegate import callbacks, leases, state

pytestmark = [pytest.mark.one_tier, pytest.mark.usefixtures("recent_models")]


def spares():
    return [lease for model in recent._models for lease in model.spare_leases]


def leave_a_lease(model, check=None, load=accelerated):
    """The first interpreter leaves the claim, and the second a lease."""
    for _ in range(2):
        (check or checker(model))(load(model))
    assert spares()


def image(rng, height):
    return [random_values(rng, (1, height, 32, 16), "float32")]


@pytest.mark.parametrize("is_file", [False, True])
@pytest.mark.parametrize("make", [whole_model, split_model])
def test_nothing_is_decided_or_linked_again(make, is_file, tmp_path):
    check = checker(content := make())
    model = save(tmp_path, content) if is_file else content
    leave_a_lease(model, check)
    (lease,) = spares()
    for area in lease.workspace._areas.values():
        area[:] = 0xFF
    with (
        mock.patch.object(state, "decide") as decide,
        mock.patch("tflite_accel.delegate.partition.Program") as link,
    ):
        for _ in range(2):
            check(accelerated(model if is_file else copy_of(model)))
    assert spares() == [lease] and not (decide.called or link.called)


def test_live_interpreters_share_no_lease():
    check = checker(model := whole_model())
    leave_a_lease(model)
    delegates = [tflite_accel.Delegate() for _ in range(2)]
    interpreters = [accelerated(model, delegate=each) for each in delegates]
    for interpreter in interpreters * 2:
        check(interpreter)
    first, second = (each._state.subgraphs()[0].lease for each in delegates)
    assert first is not second and not spares()


def test_a_report_shows_nothing_of_an_earlier_run():
    leave_a_lease(model := whole_model())
    old, new = tflite_accel.Delegate(), tflite_accel.Delegate()
    checker(model)(accelerated(model, delegate=old))
    interpreter = accelerated(model, delegate=new)
    assert not old.report().partitions
    assert not (new.report().partitions[0].steps or new._state.partitions()[0].has_run)
    interpreter.allocate_tensors()
    assert new.report().partitions[0].steps


def test_a_profile_comes_from_timed_programs():
    leave_a_lease(model := whole_model())
    delegate = tflite_accel.Delegate(enable_internal_profiling=1)
    checker(model)(interpreter := accelerated(model, delegate=delegate))
    assert delegate.profile().steps and interpreter


def test_variables_start_from_their_first_values(rng):
    model = streaming(rng).build()

    def check(interpreter):
        expected = reference(model)
        for seed in range(3):
            inputs = random_inputs(expected, seed)
            assert_same(run(interpreter, inputs), run(expected, inputs))

    leave_a_lease(model, check)
    with watching() as seen:
        for _ in range(2):
            check(accelerated(model))
    assert not seen.plans


def test_constants_are_read_from_the_new_interpreters_own_bytes():
    leave_a_lease(copy_of(lookup()), lambda each: assert_looks_up(each, 0))
    interpreter = accelerated(copy_of(lookup()))
    assert_looks_up(interpreter, 0)
    overwrite(interpreter, (256, 16), 5)
    (rows,) = run(interpreter, [np.array([0, 255, 7], "int32")])
    assert (rows == 5).all()
    del interpreter
    assert_looks_up(accelerated(copy_of(lookup())), 0)


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_weights_that_are_edited_before_the_first_allocation(rng, is_interrupted):
    model = Model()
    original = model.build(layers.fully_connected(model, rng, model.input((1, 21), "float32"), 50))
    leave_a_lease(original)
    interpreter = accelerated(content := copy_of(original))
    overwrite(interpreter, (50, 21), 0.5)
    if is_interrupted:
        with (
            mock.patch.object(recent.RecentModel, "equals", side_effect=KeyboardInterrupt),
            pytest.raises((KeyboardInterrupt, RuntimeError)),
        ):
            interpreter.allocate_tensors()
    checker(content)(interpreter)
    del interpreter
    assert content != original
    checker(original)(accelerated(original))


@pytest.mark.native
def test_a_failure_to_keep_an_inner_tensor_before_the_first_run():
    leave_a_lease(model := whole_model())
    delegate = tflite_accel.Delegate()
    (interpreter := accelerated(model, delegate=delegate)).allocate_tensors()
    (partition,) = delegate._state.partitions()
    with (
        mock.patch.object(CachedSubgraph, "plans", side_effect=MemoryError),
        pytest.raises(MemoryError),
    ):
        partition.keep(frozenset(partition.subgraph.claim.producers))
    checker(model)(interpreter)


@pytest.mark.hands_back
def test_an_edit_that_the_delegate_cannot_run_goes_to_the_runtime(rng):
    model = Model()
    source = model.input((4, 6), "float32")
    begin, size = model.constant([0, 0], "int32"), model.constant([2, 3], "int32")
    original = model.build(model.add("SLICE", [source, begin, size], model.like(source, (2, 3))))
    leave_a_lease(original)
    interpreter = accelerated(content := copy_of(original))
    interpreter.set_tensor(begin.index, np.int32([1, 1]))
    with declining("SLICE"):  # This stands for values that a check refuses.
        checker(content)(interpreter)


@pytest.mark.parametrize(
    ("steps", "has_variables"),
    [
        ([(8, "run")], False),
        ([(32, "allocate"), (8, "run")], False),
        ([(4, "allocate"), (8, "run")], False),
        ([(32, "run"), (8, "run")], True),
    ],
)
def test_an_inherited_plan_counts_only_once_it_has_run(rng, steps, has_variables):
    leave_a_lease(model := whole_model())
    delegate = tflite_accel.Delegate()
    interpreter = accelerated(model, delegate=delegate)
    for height, step in steps:
        inputs = image(rng, height)
        interpreter.resize_tensor_input(0, inputs[0].shape)
        interpreter.allocate_tensors()
        if step == "run":
            assert_same(run(interpreter, inputs), run(reference(model), inputs))
    assert delegate._state.partitions()[0].program.plan.has_variables == has_variables


def test_a_signature_that_never_runs_leaves_the_others_their_leases(rng):
    model, source = shared_weights(), random_values(rng, (50, 100), "float32")
    expected = reference(model).get_signature_runner("1")(x=source)["y"]
    for _ in range(4):
        assert_same([accelerated(model).get_signature_runner("1")(x=source)["y"]], [expected])
    assert len(spares()) == 1


def test_a_spare_lease_has_no_large_workspace():
    leave_a_lease(model := whole_model())
    (lease,) = spares()
    interpreter = accelerated(model)
    lease.workspace.reserve(2 << 20, 0)
    freed = weakref.ref(lease.workspace._areas["arena"])
    del interpreter
    assert freed() is None and spares() == [lease]
    checker(model)(accelerated(model))


@pytest.mark.parametrize(("cycles_to_start", "counts"), [(0, [2, 2]), (10**9, [0, 2])])
@own_process
def test_workers_end_with_each_interpreter_and_start_if_they_repay_it(cycles_to_start, counts):
    recent.MAX_MODELS, leases._CYCLES_TO_START_A_THREAD = 16, cycles_to_start
    check = checker(model := whole_model())
    leave_a_lease(model, load=lambda model: accelerated(model, threads=3))

    def request():
        wait_until(lambda: not workers())
        interpreter = accelerated(model, threads=3)
        for count in counts:
            check(interpreter)
            assert len(workers()) == count

    request()
    request()
    in_child(request)


def test_a_spare_lease_keeps_no_interpreter_and_goes_with_its_model():
    leave_a_lease(model := whole_model())
    delegate = tflite_accel.Delegate()
    checker(model)(interpreter := accelerated(model, delegate=delegate))
    origin = weakref.ref(delegate._state.subgraphs()[0].origin)
    del interpreter
    assert origin() is None
    lease = weakref.ref(*spares())
    recent.clear()
    assert lease() is None


@pytest.mark.native
@pytest.mark.parametrize("case", range(4))
def test_random_lives_of_interpreters(case, rng, request):
    """Under `install`, interpreters come and go, resize, run and give up their inner tensors."""
    tflite_accel.install()
    request.addfinalizer(tflite_accel.uninstall)
    model, live = (whole_model, split_model)[case % 2](), {}
    expected = reference(model)
    (inner,) = expected._get_ops_details()[0]["outputs"]
    for _ in range(60):
        place, action = rng.integers(3), rng.choice(["new", "run", "read"], p=[0.5, 0.4, 0.1])
        if action == "new" or place not in live:
            live[place] = runtime.Interpreter(model_content=copy_of(model))
        inputs = image(rng, rng.choice([32, 5, 9], p=[0.8, 0.1, 0.1]))
        assert_same(run(live[place], inputs), run(expected, inputs))
        if action == "read":
            assert_same([live[place].get_tensor(inner)], [expected.get_tensor(inner)])
    live.clear()
    gc.collect()
    assert spares() and not callbacks._partitions


@pytest.mark.native
@pytest.mark.parametrize(("length", "is_kept"), [(100, True), (1 << 19, False)])
def test_a_small_room_for_saved_runs_passes_on_without_its_run(length, is_kept, request):
    tflite_accel.install()
    request.addfinalizer(tflite_accel.uninstall)
    model = Model()
    source = model.input([length], "float32")
    operands = [source, model.constant([3], "float32")]
    content = model.build(model.add("MUL", operands, model.like(source), "Mul"))
    leave_a_lease(content, load=lambda content: runtime.Interpreter(model_content=content))
    (first,) = spares()[0].first_programs.values()
    assert bool(first.programs.saved.size) == is_kept
    interpreter = runtime.Interpreter(model_content=content)
    (partition,) = interpreter._interpreter._fallback._delegate._state.partitions()
    assert not partition.saved_run()
    run(interpreter, [values := np.arange(length, dtype="float32")])
    ((_, saved),) = partition.saved_run().inputs.values()
    assert saved.tobytes() == values.tobytes()


@pytest.mark.native
def test_a_lease_that_was_claimed_on_other_shapes_of_the_same_sizes(rng):
    """The delegate can be applied to an interpreter that has already been resized."""
    leave_a_lease(model := whole_model())
    inputs, delegate = [random_values(rng, (1, 16, 64, 16), "float32")], tflite_accel.Delegate()
    interpreter = runtime.Interpreter(model_content=model)
    interpreter.resize_tensor_input(0, inputs[0].shape)
    interpreter._interpreter.ModifyGraphWithDelegate(delegate._get_native_delegate_pointer())
    assert not spares()
    assert_same(run(interpreter, inputs), run(reference(model), inputs))
    assert delegate._state.partitions()[0].has_run
