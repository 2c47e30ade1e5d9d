"""A plan is plain data, and its steps may have several outputs and persistent state."""

import pickle
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from catalogue import sample
from oracle import accelerated, assert_same, random_inputs, reference, run
from planning import watching
from processes import call
from variants import plans_for

from tflite_accel.graph.pipeline import plan_steps
from tflite_accel.graph.plan.assembler import Assembler
from tflite_accel.jit import loader
from tflite_accel.ops.compute.copy.call import MoveCall
from tflite_accel.ops.compute.copy.move import Move
from tflite_accel.ops.compute.copy.update import WriteBack
from tflite_accel.ops.compute.elementwise.step import Formula, map_elements
from tflite_accel.ops.compute.step import Step
from tflite_accel.ops.core.algebra import Algebra
from tflite_accel.ops.core.elements import FLOAT32
from tflite_accel.ops.core.tensor import Persistent, Tensor
from tflite_accel.ops.target.tiers import TIERS, Target
from tflite_accel.runtime.linker import Program
from tflite_accel.runtime.workspace import Workspace
from tflite_accel.system import host

pytestmark = pytest.mark.native


def run_stored(path):
    plan, inputs, want = pickle.loads(Path(path).read_bytes())
    got = [np.zeros_like(values) for values in want]
    target = Target(host.choose_tier())
    assert Program(plan, Workspace(target), {}).run([*inputs, *got])
    assert_same(got, want)


def test_a_stored_plan_runs_in_another_process(tmp_path):
    model = sample("block", "int8").build()
    inputs = random_inputs(reference(model))
    with watching() as seen:
        accelerated(model).allocate_tensors()
    stored = tmp_path / "plan"
    stored.write_bytes(pickle.dumps((*seen.plans, inputs, run(reference(model), inputs))))
    call(run_stored, str(stored))


@pytest.mark.parametrize("foreign", [t for t in TIERS if t not in host.available_tiers()], ids=repr)
def test_planning_for_another_machine_runs_none_of_its_code(foreign):
    with mock.patch.object(loader, "is_at_hand", wraps=loader.is_at_hand) as fetch:
        (plan,) = plans_for(sample("block", "int8").build(), foreign)
    assert {variant.tier for variant in plan.kernels} == {foreign}
    assert foreign not in {fetched.args[0].tier for fetched in fetch.call_args_list}


def test_a_plan_does_not_grow_with_its_shapes():
    def words(batch):
        model = sample("grouped", "int8")
        model.raw.tensors[0].shape = [batch, 40, 40, 6]
        (plan,) = plans_for(model.build(), host.choose_tier(), threads=2)
        return len(plan.code) + len(plan.registers) + len(plan.tasks)

    assert words(5000) < 1.5 * words(5)


class Halves(Step):
    def emit(self, emitter, rows, columns):
        for number, half in enumerate(self.outputs):
            source = self.inputs[0].at(number * half.size)
            emitter.call(MoveCall(source=source, target=half.at(), count=half.nbytes))


@pytest.mark.parametrize("fuse", [False, True])
def test_several_outputs_and_persistent_state(fuse):
    """`state += first half`, and the result is the old state times the second half."""
    target, persistent = Target(host.choose_tier(), fuse=fuse), {}

    def program():
        source, state = Tensor(FLOAT32, (8,)), Tensor(FLOAT32, (4,), state=Persistent("total"))
        first, second, old, total, result = (Tensor(FLOAT32, (4,)) for _ in range(5))
        unclamped = {"low": -np.inf, "high": np.inf}
        steps = [
            Halves([source], first, second),
            Move(state, old),
            *map_elements(Formula("add", unclamped), [state, first], total, target),
            *map_elements(Formula("multiply", unclamped), [old, second], result, target),
            WriteBack(total, state),
        ]
        assembler = Assembler(Algebra(), target.tier)
        assembler.add_input(source)
        plan = plan_steps(assembler, steps, [source], [result], target)
        return Program(plan, Workspace(target), persistent)

    source, result = np.arange(8, dtype=FLOAT32), np.zeros(4, FLOAT32)
    for runs in range(3):  # Each run has a plan of its own.
        assert program().run([source, result])
        np.testing.assert_array_equal(result, runs * source[:4] * source[4:])
