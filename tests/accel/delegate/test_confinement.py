"""Processes and installations that lack something which the delegate would like."""

import compileall
import ctypes
import os
import pwd
import shutil
import sys
import weakref
from pathlib import Path
from unittest import mock

import pytest
from oracle import accelerated, left_to_runtime
from processes import call, environment, execute
from samples import checker, whole_model

from tflite_accel import Delegate, library_path
from tflite_accel.cache import storage, toolchain
from tflite_accel.jit import executable
from tflite_accel.system import host

pytestmark = pytest.mark.native

ROOT = Path(__file__).parents[3]
PR_SET_MDWE, PR_GET_MDWE = 65, 66


def prctl(*arguments):
    return ctypes.CDLL(None).prctl(*map(ctypes.c_ulong, (*arguments, 0, 0, 0)))


def assert_left_to_the_runtime(cause):
    delegate = Delegate()
    interpreter = accelerated(whole_model(), delegate=delegate)
    checker(whole_model())(interpreter)
    assert [cause in declined.reason for declined in delegate.report().declined] == [True, True]
    with pytest.raises(RuntimeError, match=cause):
        accelerated(whole_model(), disable_tflite_runtime_fallback=True)


def deny_write_execute(is_warm):
    assert prctl(PR_SET_MDWE, 1) == 0
    host.cpu_features.cache_clear()
    if is_warm:
        run_whole()
    else:
        assert_left_to_the_runtime("MemoryDenyWriteExecute")


@pytest.mark.skipif(prctl(PR_GET_MDWE, 0) != 0, reason="needs Linux 6.3")
def test_cached_kernels_need_no_memory_to_be_made_executable(tmp_path):
    cache = {"TFLITE_ACCEL_CACHE_DIR": tmp_path}
    assert "tflite-accel compile" in call(deny_write_execute, False, **cache).stderr
    call(run_whole, **cache)
    assert "without the delegate" not in call(deny_write_execute, True, **cache).stderr


def test_a_refused_load_frees_its_memory(monkeypatch):
    mappings = []

    def refuse(memory, offset):
        mappings.append(weakref.ref(memory))
        raise toolchain.NoKernels

    monkeypatch.setattr(executable, "make_executable", refuse)
    with pytest.raises(toolchain.NoKernels):
        executable.load(executable.Library(bytes(16), "kernel", 0, 0, {}), None)
    assert [mapping() for mapping in mappings] == [None]


def break_numba():
    import numba.core.compiler

    del numba.core.compiler.compile_extra
    assert_left_to_the_runtime(f"Numba {numba.__version__} cannot compile")


def test_a_numba_that_has_changed_leaves_the_model_to_the_runtime(tmp_path):
    assert (
        "without the delegate: Numba" in call(break_numba, TFLITE_ACCEL_CACHE_DIR=tmp_path).stderr
    )


def run_whole():
    interpreter = accelerated(whole_model())
    assert left_to_runtime(interpreter) == []
    checker(whole_model())(interpreter)


def run_homeless():
    for name in ("HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME", "TFLITE_ACCEL_CACHE_DIR"):
        os.environ.pop(name, None)
    with mock.patch.object(pwd, "getpwuid", side_effect=KeyError):
        run_whole()
        assert storage.size() and Path(library_path()).parent == storage.folder()


def test_a_user_with_no_home_gets_a_temporary_cache(tmp_path):
    call(run_homeless, TMPDIR=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [f"tflite-accel-{os.geteuid()}"]


def installed_copy(folder):
    ignored = shutil.ignore_patterns("__pycache__")
    for source, place in (("accel", ""), ("graph", "graph"), ("ops", "ops")):
        shutil.copytree(ROOT / source, folder / "tflite_accel" / place, ignore=ignored)
    return folder


def without_source(folder):
    assert compileall.compile_dir(folder, quiet=1, legacy=True)
    for path in folder.rglob("*.py"):
        path.unlink()
    return folder


def zipped(folder):
    return shutil.make_archive(folder, "zip", folder)


def run_from(place):
    import tflite_accel

    assert tflite_accel.__file__.startswith(place)
    run_whole()


@pytest.mark.parametrize("steps", [[zipped], [without_source], [without_source, zipped]])
def test_an_installation_need_not_be_source_files(tmp_path, steps):
    place = installed_copy(tmp_path / "site")
    for step in steps:
        place = step(place)
    search_path = os.pathsep.join([str(place), environment()["PYTHONPATH"]])
    call(run_from, str(place), PYTHONPATH=search_path)


def test_the_cache_keys_follow_the_code_wherever_it_lies(tmp_path):
    program = "from tflite_accel.cache import toolchain; print(*toolchain.DIGESTS)"
    folder, found = installed_copy(tmp_path / "site"), [[*toolchain.DIGESTS]]
    for changed in ("cli/common/flags.py", "graph/pipeline.py", "ops/compute/gemm/kernel.py"):
        with (folder / "tflite_accel" / changed).open("a") as file:
            file.write("CHANGED = 1")
        result = execute([sys.executable, "-c", program], PYTHONPATH=zipped(folder))
        found.append(result.stdout.split())
    kernels, plans = zip(*found)
    assert kernels[0] == kernels[1] == kernels[2] != kernels[3]
    assert plans[0] == plans[1] != plans[2] != plans[3]


@pytest.mark.parametrize(
    "planner",
    [
        "ops/compute/gemm/step.py",
        "ops/builtins/convolution.py",
        "ops/target/cores.py",
        "graph/passes/silu.py",
    ],
)
def test_an_edit_to_a_planner_keeps_the_kernels_but_not_the_plans(tmp_path, planner):
    program = "from tflite_accel.cache import toolchain; print(*toolchain.DIGESTS)"
    folder = installed_copy(tmp_path / "site")
    path = folder / "tflite_accel" / planner
    path.write_text(path.read_text() + "CHANGED = 1")
    kernels, plans = execute([sys.executable, "-c", program], PYTHONPATH=folder).stdout.split()
    assert kernels == toolchain.DIGESTS.kernels and plans != toolchain.DIGESTS.plans


REMEMBERING = """
import sys, time
later = time.time_ns() + int(sys.argv[1]) * 10**9
time.time_ns = lambda: later
from tflite_accel.cache import toolchain
toolchain.remember()
print("tflite_accel.cache.sources" in sys.modules, toolchain.DIGESTS.kernels)
"""


def test_the_source_is_read_again_only_if_a_file_has_changed(tmp_path):
    folder = installed_copy(tmp_path / "site")

    def start(seconds_later):
        command = [sys.executable, "-c", REMEMBERING, str(seconds_later)]
        result = execute(command, PYTHONPATH=folder, TFLITE_ACCEL_CACHE_DIR=tmp_path / "cache")
        return result.stdout.split()

    digest = toolchain.DIGESTS.kernels
    assert [start(-60), start(-60)] == [["True", digest]] * 2  # The files are too new to trust.
    assert [start(60), start(60)] == [["True", digest], ["False", digest]]
    path = folder / "tflite_accel/ops/compute/gemm/kernel.py"
    before = path.stat()
    path.write_bytes(path.read_bytes().swapcase())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    was_read, changed = start(60)
    assert was_read == "True" and changed != digest
