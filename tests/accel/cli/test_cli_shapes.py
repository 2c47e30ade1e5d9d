"""`--shape` and `--signature`, in every command."""

import json

import numpy as np
import pytest
from command_line import assert_refused, call, save
from control_flow import unknown_shape
from models import Model
from samples import pointwise, shared_weights

pytestmark = pytest.mark.native

COMMANDS = ["bench", "profile", "inspect", "verify", "compile"]


@pytest.fixture
def run(capsys):
    def in_brief(command, *arguments):
        return call(capsys, command, *arguments, *["--rounds", 1] * (command == "bench"))

    return in_brief


@pytest.fixture
def any_length(tmp_path):
    """Return a function that writes a model with a placeholder length and a fixed second input."""

    def write(can_run_at_one=True):
        model = Model()
        source = model.input((1, 1, 1, 16), "float32", name="serving_default_frames:0")
        model.raw.tensors[source.index].shapeSignature = [-1, -1, 1, 16]
        bias = model.input((16,), "float32")
        result = model.add("ADD", [pointwise(model, source), bias], model.like(source), "Add")
        if not can_run_at_one:
            operands = [result, model.constant([-1, 32], "int32")]
            result = unknown_shape(
                model, model.add("RESHAPE", operands, model.like(result, (1, 32)))
            )
        model.signature("serving_default", model, {"frames": source, "bias": bias}, {"y": result})
        return save(tmp_path, model.build(result))

    return write


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_takes_a_shape_and_prints_it(run, any_length, command):
    result = run(command, any_length(can_run_at_one=False), "--shape", "frames=1,64,1,16")
    assert result.status == 0 and "placeholder" not in result.err
    assert "Inputs: frames 1x64x1x16, bias 16" in result.out


@pytest.mark.parametrize("command", COMMANDS)
def test_a_placeholder_gets_a_message_that_names_the_flag(run, any_length, command):
    advice = "is a placeholder. Give --shape frames=1,N,1,16"
    assert_refused(run(command, any_length(can_run_at_one=False)), advice)
    result = run(command, any_length())
    assert advice in result.err
    # Times at a placeholder shape would mislead, so the commands that time refuse it.
    assert result.status == (2 if command in ("bench", "profile") else 0)


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_takes_a_signature(run, tmp_path, command):
    result = run(command, save(tmp_path, shared_weights()), "--signature", "1")
    assert result.status == 0
    assert "Input: x 50x100; signature 1 (--signature also takes 0)" in result.out


def test_the_named_signature_is_the_one_that_runs(run, tmp_path):
    path = save(tmp_path, shared_weights())
    for flags, key, rows in [
        ([], "0", 1),
        (["--signature", "1"], "1", 50),
        (["--signature", "1", "--shape", "7x100"], "1", 7),
    ]:
        found = json.loads(run("profile", path, "--json", *flags).out)
        assert (found["signature"], found["shapes"]) == (key, {"x": [rows, 100]})
        assert sum(step["macs"] for step in found["steps"]) == rows * 200 * 100
    np.save(tmp_path / "in.npy", np.ones((50, 100)))
    assert "50x200" in run("run", path, tmp_path / "in.npy", "--signature", "1").out
    assert_refused(run("run", path, tmp_path / "in.npy"), "takes 1x100")


def test_bench_times_each_shape(run, any_length):
    flags = ["--shape", "serving_default_frames:0=1,8,1,16", "--shape", "frames=2,9,1,16"]
    results = json.loads(run("bench", any_length(), *flags, "--json").out)["results"]
    assert [each["shapes"]["frames"] for each in results] == [[1, 8, 1, 16], [2, 9, 1, 16]]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--shape 1,8,1,16", "it needs a name, as in NAME=1,128. The inputs are 'frames', 'bias'"),
        ("--shape ids=1,8", "no input 'ids'"),
        ("--shape frames=1,8", "has 4 dimensions (NxNx1x16), so it cannot be 1x8"),
        ("--shape frames=1,-1,1,16", "is not a shape"),
        ("--shape frames=1,0,1,16", "is not a shape"),
        ("--shape frames=1,N,1,16", "is not a shape"),
        ("--shape frames=99999,99999,1,16", "the limit is 2 GiB"),
        ("--shape frames=1,8,1,5", "cannot be prepared at 1x8x1x5, 16"),
        ("--shape frames=1,8,1,16 --shape frames=1,9,1,16", "takes one shape for each input"),
        ("--signature decode", "has no signature 'decode'; it has 'serving_default'"),
    ],
)
def test_a_bad_flag_gets_one_line(run, any_length, flags, cause):
    assert_refused(run("inspect", any_length(), *flags.split()), cause)
