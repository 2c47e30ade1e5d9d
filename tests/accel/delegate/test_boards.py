"""A cache that `compile` filled serves where Numba and llvmlite are not installed."""

import os
import re
import shutil
import sys
from pathlib import Path

import cross_compiler
import numpy as np
import pytest
from command_line import assert_refused, save, spawn
from control_flow import streaming
from mock_board import MockBoard
from models import random_values
from no_compiler import uninstall_the_compiler, without_compiler
from oracle import RUNTIME_NAME, TIERS, accelerated, left_to_runtime, reference, run
from planning import watching
from processes import execute
from samples import checker, split_model, whole_model

from tflite_accel import Delegate, library_path
from tflite_accel.cache import records, storage
from tflite_accel.delegate import boards, deciding
from tflite_accel.generated.layers import Network
from tflite_accel.ops.target.cores import UNKNOWN_CORE, MemorySystem
from tflite_accel.system import host

ROOT = Path(__file__).parents[3]
BOARD_OF_TIER = {"neon": "pi4", "dotprod": "pi5", "i8mm": "graviton3"}
COMPILER = os.environ.get(cross_compiler.VARIABLE)
SHAPES = [(1, 32, 32, 8), (1, 40, 32, 8), (1, 11, 32, 8), (1, 100, 32, 8)]


def classifier():
    model = Network("int8", SHAPES[0])
    x = model.bottleneck(model.conv(model.image, 16, taps=3, stride=2), 3, 16, 1)
    return model.build(x)


def run_exactly(path):
    assert sys.modules["numba"] is sys.modules["llvmlite"] is None
    model, rng = Path(path).read_bytes(), np.random.default_rng(0)
    for given in (path, model):
        interpreter = accelerated(given, threads=2, disable_tflite_runtime_fallback=True)
        for shape in SHAPES:
            inputs = [random_values(rng, shape, "int8")]
            np.testing.assert_equal(run(interpreter, inputs), run(reference(model), inputs))


def run_on_the_board(path):
    host.cache_sizes = lambda: {"level1_bytes": 8 << 10, "level2_bytes": 8 << 20}
    os.environ["XDG_DATA_HOME"] = "/proc/nowhere"
    assert Path(library_path()).parent == storage.folder()
    run_exactly(path)


def listing(folder):
    """List all entries but a file's digest, which root can store even in a read-only folder."""
    paths = (path for path in folder.iterdir() if path.suffix != f".{storage.DIGEST}")
    return {path.name: path.stat().st_mtime_ns for path in paths}


@pytest.mark.skipif(not COMPILER, reason="it runs under emulation, by `make test-arm`")
def test_a_folder_from_another_machine_serves_the_board(tmp_path):
    path, made = save(tmp_path, classifier()), tmp_path / "made"
    flags = ["--target", BOARD_OF_TIER[TIERS[0]], "--threads", "2", "--shape", "1,40,32,8"]
    command = [COMPILER, "-m", "tflite_accel", "compile", path, *flags]
    execute(command, TFLITE_ACCEL_CACHE_DIR=made, TFLITE_ACCEL_ISA="", XDG_CACHE_HOME=tmp_path)
    folder = Path(shutil.copytree(made, tmp_path / "cache"))
    shutil.rmtree(made)
    folder.chmod(0o555)
    before = listing(folder)
    assert "tflite-accel" not in without_compiler(tmp_path, run_on_the_board, path).stderr
    assert listing(folder) == before


PROGRAM = """
import sys
import numpy as np
import tflite_accel
from ai_edge_litert.interpreter import Interpreter

for threads in (None, 2, 4, 8):
    delegate = tflite_accel.Delegate(disable_tflite_runtime_fallback=True)
    model = Interpreter("model.tflite", num_threads=threads, experimental_delegates=[delegate])
    model.allocate_tensors()
    model.set_tensor(model.get_input_details()[0]["index"], np.load("input.npy"))
    model.invoke()
    np.save(f"output{threads}", model.get_tensor(model.get_output_details()[0]["index"]))
assert "tflite_accel.graph.compile" not in sys.modules, "the start was not warm"
"""


@pytest.mark.skipif(not COMPILER, reason="it runs under emulation, by `make test-arm`")
@pytest.mark.tiers("neon")  # The manual's board is a Pi 4.
@pytest.mark.skipif(not shutil.which("rsync"), reason="rsync is not installed")
def test_the_manuals_commands_set_up_a_board(tmp_path, rng):
    section = (ROOT / "docs/setup.md").read_text().partition("## Compile on a laptop")[2]
    recipe, checks, *_ = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)
    checkout = tmp_path / "checkout"
    for name in ("accel", "graph", "ops"):
        shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, checkout)
    board = MockBoard(tmp_path, ["flatbuffers", "numpy", "platformdirs", "ai-edge-litert"])
    model, inputs = classifier(), [random_values(rng, SHAPES[0], "int8")]
    save(checkout, model)
    board.on_laptop(recipe + checks, checkout)
    shutil.rmtree(checkout)

    save(board.home, model)
    save(board.home, PROGRAM.encode(), "app.py")
    np.save(board.home / "input.npy", *inputs)
    ran = board.on_laptop("ssh pi venv/bin/tflite-accel exec venv/bin/python app.py", tmp_path)
    assert "tflite-accel" not in ran.stderr
    outputs = [np.load(file) for file in board.home.glob("output*.npy")]
    np.testing.assert_equal(outputs, run(reference(model), inputs) * 4)
    info = board.on_laptop("ssh pi venv/bin/tflite-accel info", tmp_path).stdout
    assert re.search("tier +neon", info) and re.search("numba +not installed", info)


def threads_taken(path, asked):
    """Check a new interpreter's results, and return the threads that its plans are for."""
    delegate = Delegate(disable_tflite_runtime_fallback=True)
    interpreter = accelerated(path, threads=asked, delegate=delegate)
    checker(Path(path).read_bytes())(interpreter)
    return delegate._state.subgraphs()[0].cached.target.threads


def run_what_was_compiled(path, stateful):
    host.usable_cores = lambda: 4
    most = boards.thread_counts()[-1]
    with watching() as seen:
        taken = [threads_taken(path, asked) for asked in (1, 2, 3, 4, 100, 100, 2)]
        assert taken == [1, 2, 3, 4, most, most, 2]
        assert [threads_taken(stateful, asked) for asked in (3, 3)] == [2, 2]
    assert not seen.plans
    # Two threads would leave half of the cores idle, so this is planned for four or declined.
    delegate = Delegate()
    checker(Path(stateful).read_bytes())(accelerated(stateful, threads=4, delegate=delegate))
    assert {subgraph.cached.target.threads for subgraph in delegate._state.subgraphs()} == {4}
    run_exactly(path)
    interpreter = accelerated(stateful, threads=2, disable_tflite_runtime_fallback=True)
    checker(Path(stateful).read_bytes())(interpreter)
    delegate = Delegate()
    checker(split_model())(accelerated(split_model(), delegate=delegate))
    assert not delegate.report().partitions


@pytest.mark.native
def test_with_no_stored_plan_the_counts_that_compile_covers_are_tried(tmp_path, monkeypatch):
    """A model with large variables, or under tflite-runtime 2.13, is planned at each start."""
    tried, present = [], deciding._try_present_shapes

    def with_kernels_for_four(context, cached, subset):
        tried.append(cached.target.threads)
        if cached.target.threads > 4:
            raise deciding.NoCompiler("Numba is not installed")
        present(context, cached, subset)

    path = save(tmp_path, whole_model())
    monkeypatch.setattr(records, "write_plan", lambda *_: False)
    assert threads_taken(path, 4) == 4
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setattr(host, "usable_cores", lambda: 6)
    monkeypatch.setattr(deciding.toolchain, "why_no_compiler", lambda: "Numba is not installed")
    monkeypatch.setattr(deciding, "_try_present_shapes", with_kernels_for_four)
    assert threads_taken(path, 12) == threads_taken(path, 12) == 4
    assert tried == [12, 8, 4, 4]


@pytest.mark.native
@pytest.mark.parametrize(
    ("cores", "beyond_four"), [(1, []), (4, []), (6, [6]), (12, [8, 12]), (192, [8, 16, 32, 64])]
)
def test_compile_covers_the_common_counts_and_the_machines_own(monkeypatch, cores, beyond_four):
    monkeypatch.setattr(os, "cpu_count", lambda: cores)
    assert boards.thread_counts() == [1, 2, 3, 4, *beyond_four]


@pytest.mark.native
@pytest.mark.skipif(RUNTIME_NAME != "ai_edge_litert", reason="LiteRT's run has done the same")
def test_a_filled_cache_needs_no_compiler_and_names_what_it_lacks(tmp_path, rng):
    path = save(tmp_path, classifier())
    stateful = save(tmp_path, streaming(rng).build(), "stateful.tflite")
    place = {"TFLITE_ACCEL_CACHE_DIR": str(tmp_path / "cache")}
    assert spawn("compile", path, "--shape", "1,40,32,8", **place).status == 0
    assert spawn("compile", stateful, "--threads", 2, **place).status == 0
    assert spawn("check", path, "--shape", "1,40,32,8", **place).status == 0
    assert spawn("check", stateful, "--threads", 1, **place).status == 1
    said = without_compiler(tmp_path, run_what_was_compiled, path, stateful).stderr
    assert said.count("without the delegate") == 1
    assert "Numba is not installed" in said and "run `tflite-accel compile MODEL" in said


def run_with_an_empty_cache():
    interpreter = accelerated(whole_model())
    assert left_to_runtime(interpreter) == ["CONV_2D"] * 2
    checker(whole_model())(interpreter)


@pytest.mark.native
def test_with_no_compiler_and_no_cache_the_runtime_runs_the_model(tmp_path):
    said = without_compiler(tmp_path, run_with_an_empty_cache).stderr
    assert f"{tmp_path / 'cache'} cannot be read" in said
    hidden = str(uninstall_the_compiler(tmp_path / "site"))
    refusal = spawn("compile", save(tmp_path, whole_model()), PYTHONPATH=hidden)
    assert_refused(refusal, "Numba is not installed")


@pytest.mark.parametrize("name", boards.BOARDS)
def test_a_marked_cache_decides_the_core_of_its_tier_alone(name, tmp_path, monkeypatch):
    monkeypatch.setenv("TFLITE_ACCEL_CACHE_DIR", str(tmp_path))
    unmarked = {other: boards.hardware(other.tier()) for other in boards.BOARDS.values()}
    boards.mark(name)
    board = boards.BOARDS[name]
    for other, own in unmarked.items():
        is_alike = other.core.tier == board.core.tier
        assert boards.hardware(other.tier()) == ((board.core, board.memory) if is_alike else own)


@pytest.mark.native
@pytest.mark.parametrize("name", [*boards.BOARDS, "unknown"])
def test_a_machine_has_its_own_caches_and_the_bandwidth_of_its_core(name, tmp_path, monkeypatch):
    board = boards.BOARDS.get(name, boards.Board(UNKNOWN_CORE, MemorySystem()))
    caches = {"level2_bytes": 3 << 20, "level2_sharers": 2}
    monkeypatch.setenv("TFLITE_ACCEL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(host, "arm_cores", lambda: {(host.ARM_LIMITED, board.core.part)})
    monkeypatch.setattr(host, "cache_sizes", lambda: caches)
    tier = board.tier() if board.core.tier else host.choose_tier()
    assert boards.hardware(tier) == (board.core, board.memory._replace(**caches))


@pytest.mark.native
def test_the_docs_list_every_board():
    text = (ROOT / "docs/command-line.md").read_text()
    assert [name for name in boards.BOARDS if f"`{name}`" not in text] == []
