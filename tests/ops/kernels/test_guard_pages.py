"""No kernel reads or writes past a tensor that the runtime owns."""

import signal
import subprocess

import pytest
from catalogue import CASES, sample
from guard_pages import guarded
from oracle import TIERS, accelerated, assert_same, random_inputs, reference, run
from processes import TIMEOUT, command, environment, own_process

from tflite_accel.ops.steps.move import Move


def run_guarded(case, tier, at_end):
    print(*case, flush=True)  # a crash leaves no other trace
    model = sample(*case).build()
    inputs = random_inputs(reference(model))
    with guarded(at_end) as guard:
        interpreter = accelerated(
            model,
            tier,
            disable_tflite_runtime_fallback=True,
            enable_fast_math=case[0] == "winograd",
        )
        interpreter.allocate_tensors()
        assert_same(guard.run(interpreter, inputs), run(reference(model), inputs))


@pytest.mark.parametrize("name", TIERS)
@own_process
def test_every_family_of_kernels(name):
    for case in CASES:
        for at_end in (False, True):
            run_guarded(case, name, at_end)


def copy_astray(offset):
    unshifted = Move.walk

    def shifted(step, *arguments):
        step.source_offset += offset
        unshifted(step, *arguments)

    Move.walk = shifted
    run_guarded(("reshape", "uint8"), TIERS[0], at_end=offset > 0)


@pytest.mark.native
@pytest.mark.parametrize("offset", [-1, 1])
def test_the_guard_notices_one_byte(offset, tmp_path):
    settings = {"env": environment(), "cwd": tmp_path, "capture_output": True, "timeout": TIMEOUT}
    assert subprocess.run(command(copy_astray, offset), **settings).returncode == -signal.SIGSEGV
