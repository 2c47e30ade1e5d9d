"""What `verify`, `bench` and `profile` run on, and what the last two say of it."""

import json
import re
import time

import numpy as np
import pytest
from command_line import assert_plain, assert_refused, call, identity, save, small_network
from PIL import Image

from tflite_accel.cli.commands import bench
from tflite_accel.cli.common.session import Session
from tflite_accel.delegate.api import Delegate
from tflite_accel.generated.layers import Network
from tflite_accel.system import host

native = pytest.mark.native
COMMANDS = {"verify": (), "bench": ("--rounds", 1), "profile": ("--runs", 1)}


@pytest.fixture(autouse=True)
def _no_new_processes(monkeypatch):
    monkeypatch.setattr(bench, "_start_up", lambda *_: {"startup_s": 1.0, "peak_mib": 1.0})


@native
@pytest.mark.parametrize("command", COMMANDS)
def test_files_are_read_as_for_run(tmp_path, capsys, monkeypatch, command):
    network = Network("float32", (1, 8, 8, 3))
    model = save(tmp_path, network.build(network.conv(network.image, 16)))
    Image.new("RGB", (9, 9), (30, 50, 70)).save(picture := tmp_path / "in.png")
    fed, feed = [], Session.feed
    monkeypatch.setattr(Session, "feed", lambda self, x: (fed.append(x[0]), feed(self, x)))
    result = call(capsys, command, model, picture, "--mean", 10, "--scale", 20, *COMMANDS[command])
    assert result.status == 0, result.err
    assert fed and all(np.all(values == [1, 2, 3]) for values in fed)


@native
@pytest.mark.parametrize("command", COMMANDS)
def test_a_flag_for_files_needs_a_file(tmp_path, capsys, command):
    model = save(tmp_path, identity((1, 8, 8, 3), "float32"))
    assert_refused(call(capsys, command, model, "--mean", 0), "need an INPUT file")


@native
def test_a_long_profile_fits_a_screen_and_adds_up(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    network = Network("float32", (1, 32, 32, 16))
    x = network.image
    for _ in range(30):
        x = network.conv(x, 16)
    words = "profile", save(tmp_path, network.build(x)), "-o", "disable-fusion=1"
    result = call(capsys, *words)
    assert_plain(result)
    assert len(result.out.splitlines()) <= 24 and "20 more (--all)" in result.out
    steps, totals, last = result.out.split("\n\n")
    steps, totals = (re.findall(r"([\d.]+) +([\d.]+)%", table) for table in (steps, totals))
    invoke = 1e3 * float(re.search(r"takes ([\d.]+) ms", last)[1])
    assert np.array(steps, float)[:, 0].sum() == pytest.approx(float(totals[0][0]), abs=1)
    assert np.array(totals, float)[:, 0].sum() == pytest.approx(invoke, abs=1)
    assert call(capsys, *words, "--all").out.count("32x32x16  32x32x16") == 30


@native
def test_profile_says_when_most_invokes_were_interrupted(tmp_path, capsys, monkeypatch):
    """A third of the runs is slow in the first step, a third in the second, and so on."""
    runs, invoke, profile = [], Session.invoke, Delegate.profile

    def interrupted(delegate):
        found = profile(delegate)
        task = found.steps[len(runs) % 3].tasks[0]
        object.__setattr__(task, "stop_ns", task.stop_ns + 20_000_000)
        runs.append(found)
        return found

    monkeypatch.setattr(Session, "invoke", lambda self: (invoke(self), time.sleep(0.02)))
    monkeypatch.setattr(Delegate, "profile", interrupted)
    model = save(tmp_path, small_network())
    result = call(capsys, "profile", model, "--runs", 9, "-o", "disable-fusion=1")
    assert "the machine was busy" in result.err


@pytest.mark.parametrize(
    ("dtype", "flags", "applies"),
    [
        ("float32", (), True),
        ("float32", ("-o", "reduce_fp32_to_fp16=0"), False),
        ("int8", (), False),
    ],
)
def test_bench_adds_half_precision_where_it_applies(tmp_path, capsys, dtype, flags, applies):
    model = save(tmp_path, small_network(dtype))
    result = call(capsys, "bench", model, "--rounds", 1, "--json", *flags)
    half = json.loads(result.out)["results"][0]["contenders"].get("ours in fp16")
    assert bool(half) == bool(applies and host.reduced_tier(host.choose_tier(), "fp16"))
    assert not half or 1e-5 < half["error"] < 1e-2
