"""Test that no kernel reads or writes outside a tensor, the arena or its scratch."""

import signal
import subprocess

import pytest
from catalogue import CASES, sample
from guard_pages import guarded, guarded_workspace
from machines import pose_as_small_machine
from oracle import EVERY_OPERATOR, TIERS, accelerated, assert_same, random_inputs, reference, run
from planning import watching
from processes import TIMEOUT, command, environment, own_process
from random_graphs import random_graph

from tflite_accel.generated.layers import Network
from tflite_accel.ops.compute.copy.move import Move
from tflite_accel.ops.core.buffers import ALIGNMENT, SLACK
from tflite_accel.runtime.workspace import Workspace


def run_model_guarded(model, tier, at_end, **options):
    inputs = random_inputs(reference(model))
    with guarded(at_end) as guard, guarded_workspace(at_end):
        interpreter = accelerated(model, tier, **options)
        interpreter.allocate_tensors()
        got = guard.run(interpreter, inputs)
    assert_same(got, run(reference(model), inputs))


def run_guarded(case, tier, at_end):
    print(*case, flush=True)  # a crash leaves no other trace
    run_model_guarded(
        sample(*case).build(),
        tier,
        at_end,
        resolver=EVERY_OPERATOR,
        disable_tflite_runtime_fallback=True,
        enable_fast_math=case[0] == "winograd",
    )


@own_process
def test_every_family_of_kernels(tier):
    for case in CASES:
        for at_end in (False, True):
            run_guarded(case, tier, at_end)


@pytest.mark.native
@own_process
def test_graphs_that_fill_the_arena():
    for dtype in ("float32", "uint8", "int8"):
        for case in range(10):
            print(dtype, case, flush=True)
            for at_end in (False, True):
                run_model_guarded(random_graph(dtype, case).model, TIERS[0], at_end)


@pytest.mark.native
@own_process
def test_bands_that_lie_in_scratch():
    with pytest.MonkeyPatch.context() as monkeypatch:
        pose_as_small_machine(monkeypatch, level2_bytes=16 << 10)
        for dtype in ("float32", "int8"):
            model = Network(dtype, (1, 60, 24, 8))
            built = model.build(model.bottleneck(model.image, 6, 8, 1))
            for at_end in (False, True):
                with watching() as seen:
                    run_model_guarded(built, TIERS[0], at_end)
                assert any(">" in summary.kind for summary in seen.plans[-1].summaries)


def finished(folder, function, *arguments):
    """Return a finished process that ran the function in `folder`, where it may dump core."""
    settings = {"env": environment(), "cwd": folder, "capture_output": True, "timeout": TIMEOUT}
    return subprocess.run(command(function, *arguments), text=True, **settings)


def copy_astray(offset):
    unshifted = Move.emit

    def shifted(step, *arguments):
        step.source_offset += offset
        unshifted(step, *arguments)

    Move.emit = shifted
    run_guarded(("reshape", "uint8"), TIERS[0], at_end=offset > 0)


@pytest.mark.native
@pytest.mark.parametrize("offset", [-1, 1])
def test_the_guard_notices_one_byte(offset, tmp_path):
    assert finished(tmp_path, copy_astray, offset).returncode == -signal.SIGSEGV


def run_cramped(area, missing):
    """Run with an area that lacks `missing` bytes, or starts early if `missing` is negative."""
    reserve = Workspace.reserve

    def reserve_badly(workspace, *sizes):
        sizes = dict(zip(("arena", "threads"), sizes, strict=True))
        sizes[area] -= max(missing, 0)
        reserve(workspace, *sizes.values())
        workspace.record[area] = workspace._areas[area].ctypes.data + min(missing, 0)

    Workspace.reserve = reserve_badly
    run_guarded(("block" if area == "arena" else "conv", "float32"), TIERS[0], at_end=missing > 0)


# The last tensor in the arena is rounded up, and a step's scratch ends in a slack of its own.
UNUSED = {"arena": ALIGNMENT, "threads": ALIGNMENT + SLACK}


@pytest.mark.native
@pytest.mark.parametrize("area", UNUSED)
def test_the_guard_notices_a_store_into_the_slack(area, tmp_path):
    result = finished(tmp_path, run_cramped, area, UNUSED[area])
    assert "AssertionError: a store went into the slack" in result.stderr


@pytest.mark.native
@pytest.mark.parametrize("area", UNUSED)
@pytest.mark.parametrize("at_end", [False, True])
def test_the_guard_notices_an_access_outside_the_workspace(area, at_end, tmp_path):
    missing = UNUSED[area] + SLACK if at_end else -ALIGNMENT
    assert finished(tmp_path, run_cramped, area, missing).returncode == -signal.SIGSEGV
