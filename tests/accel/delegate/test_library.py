import ctypes
import os
import platform
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from oracle import RUNTIME_NAME, accelerated, assert_same, random_inputs, reference, run, runtime
from processes import execute, own_process
from samples import whole_model

import tflite_accel
from tflite_accel import plugin
from tflite_accel.cache import storage
from tflite_accel.delegate import installation, library
from tflite_accel.delegate.installation import Installation
from tflite_accel.system import host

APPLICATION = f"""
import sys
import numpy as np
from {RUNTIME_NAME}.interpreter import Interpreter, load_delegate

library, folder = sys.argv[1:]
assert "tflite_accel" not in sys.modules
options = {{"backends": "GpuAcc,CpuAcc,CpuRef", "logging-severity": "info", "number-of-threads": 2}}
delegate = load_delegate(library, options)
interpreter = Interpreter(folder + "/model.tflite", experimental_delegates=[delegate])
interpreter.allocate_tensors()
interpreter.set_tensor(0, np.load(folder + "/input.npy"))
interpreter.invoke()
(output,) = interpreter.get_output_details()
np.save(folder + "/output.npy", interpreter.get_tensor(output["index"]))
"""


@pytest.fixture(autouse=True)
def data_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))


def test_a_program_that_knows_only_the_path(tmp_path):
    model = whole_model()
    inputs = random_inputs(reference(model))
    # Compile in this process, which under emulation has a native Python to do it.
    run(accelerated(model, threads=2), inputs)
    (tmp_path / "model.tflite").write_bytes(model)
    np.save(tmp_path / "input.npy", inputs[0])
    result = execute([sys.executable, "-c", APPLICATION, tflite_accel.library_path(), tmp_path])
    assert "threads 2: claimed 2 of 2 nodes" in result.stderr
    assert "'GpuAcc' is not available" in result.stderr
    assert_same([np.load(tmp_path / "output.npy")], run(reference(model), inputs))


def test_a_program_that_cannot_import_the_package():
    program = f"""
import sys
from {RUNTIME_NAME}.interpreter import load_delegate
sys.modules["tflite_accel"] = None
try:
    load_delegate(sys.argv[1])
except ValueError as error:
    print(error)
"""
    result = execute([sys.executable, "-c", program, tflite_accel.library_path()])
    assert "cannot import tflite_accel: ModuleNotFoundError" in result.stdout


def test_a_copy_that_only_imports_the_capsule_still_finds_it():
    """Earlier copies of the library make just these two calls, by this name."""
    find = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int)
    address = find(("PyCapsule_Import", ctypes.pythonapi))(b"tflite_accel.plugin.create", 0)
    delegate = ctypes.CFUNCTYPE(ctypes.c_void_p, *[ctypes.c_void_p] * 4)(address)(0, 0, 0, 0)
    assert delegate in plugin._loaded
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(ctypes.c_void_p.from_address(delegate).value)(delegate)
    assert delegate not in plugin._loaded


def test_a_python_program_ignores_the_installation_that_a_copy_names(monkeypatch):
    gone = Installation("/gone/python", "/gone/libpython.so", [], "")
    monkeypatch.setattr(installation, "current", lambda: gone)
    assert runtime.load_delegate(tflite_accel.library_path())


@own_process
def test_a_bad_option_is_a_value_error():
    with pytest.raises(ValueError, match="'backend'; the nearest is 'backends'"):
        runtime.load_delegate(tflite_accel.library_path(), {"backend": "CpuAcc"})


@own_process
def test_create_and_destroy_without_the_interpreter_lock():
    library = ctypes.CDLL(tflite_accel.library_path())
    library.tflite_plugin_create_delegate.restype = ctypes.c_void_p
    address = library.tflite_plugin_create_delegate(None, None, 0, None)
    assert list(plugin._loaded) == [address]
    library.tflite_plugin_destroy_delegate(ctypes.c_void_p(address))
    assert not plugin._loaded


def test_the_path_is_stable_and_its_file_is_repaired(tmp_path, monkeypatch):
    path = Path(tflite_accel.library_path())
    content, inode = path.read_bytes(), path.stat().st_ino
    monkeypatch.setenv("TFLITE_ACCEL_CACHE_DIR", str(tmp_path / "cache"))
    assert os.stat(tflite_accel.library_path()).st_ino == inode
    path.write_bytes(content[:100])
    assert tflite_accel.library_path() == str(path) and path.read_bytes() == content


def test_environments_share_the_path_and_the_latest_comes_first(tmp_path, monkeypatch):
    def ask_from(name):
        executable = tmp_path / name
        executable.parent.mkdir(exist_ok=True)
        executable.touch()
        monkeypatch.setattr(sys, "executable", str(executable))
        executable.chmod(0o755)
        path = tflite_accel.library_path()
        assert path == first_path == library.written_path()
        named = library._installations_in(Path(path).read_bytes())
        return "".join(Path(i.executable).parent.name for i in named)

    first_path = tflite_accel.library_path()
    os.unlink(first_path)
    assert [ask_from(f"{name}/python") for name in "abca"] == ["a", "ba", "cba", "acb"]
    assert ask_from("a/python3") == "acb"
    (tmp_path / "c/python").unlink()
    assert [ask_from(f"{name}/python") for name in "def"] == ["dab", "edab", "feda"]


def test_a_copy_that_cannot_be_replaced_is_used_as_it_is(tmp_path, monkeypatch):
    monkeypatch.setenv("TFLITE_ACCEL_CACHE_DIR", str(tmp_path / "cache"))
    library.write_to_cache(platform.machine())
    assert library.written_path() is None  # `library_path` can write a better one.
    (tmp_path / "data").touch()
    (path,) = (tmp_path / "cache").iterdir()
    content = path.read_bytes()
    path.parent.chmod(0o555)
    assert tflite_accel.library_path() == library.written_path() == str(path)
    assert path.read_bytes() == content and runtime.load_delegate(str(path))
    path.chmod(0o644)
    os.truncate(path, 100)
    with pytest.raises(OSError, match="read-only"):
        tflite_accel.library_path()


def test_without_a_data_folder_it_lies_in_the_cache_and_survives_there(tmp_path, monkeypatch):
    (tmp_path / "data").touch()
    monkeypatch.setenv("TFLITE_ACCEL_CACHE_DIR", str(tmp_path / "cache"))
    path = Path(tflite_accel.library_path())
    monkeypatch.setitem(storage.MAX_BYTES, storage.KERNEL, 0)
    storage.trim()
    storage.clear()
    assert path.parent == tmp_path / "cache" and path.exists()
    path.parent.chmod(0o777)
    with pytest.raises(OSError, match=r"cannot write its library.*another user"):
        tflite_accel.library_path()


def test_a_noexec_folder_is_passed_over(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    monkeypatch.setenv("TFLITE_ACCEL_CACHE_DIR", str(tmp_path / "cache"))
    assert Path(tflite_accel.library_path()).is_relative_to(tmp_path / "data")

    def mount(path):
        return SimpleNamespace(f_flag=os.ST_NOEXEC * path.is_relative_to(tmp_path / "data"))

    monkeypatch.setattr(os, "statvfs", mount)
    assert Path(tflite_accel.library_path()).parent == tmp_path / "cache"


@pytest.mark.parametrize(("mode", "is_safe"), [(0o755, True), (0o1777, True), (0o777, False)])
@pytest.mark.parametrize("linked", [False, True])
def test_every_folder_on_the_way_counts(tmp_path, monkeypatch, mode, is_safe, linked):
    (tmp_path / "outer/inner").mkdir(parents=True)
    (tmp_path / "outer").chmod(mode)
    (tmp_path / "link").symlink_to(tmp_path / "outer/inner")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / ("link" if linked else "outer/inner")))
    monkeypatch.setenv("TFLITE_ACCEL_CACHE_DIR", str(tmp_path / "cache"))
    assert Path(tflite_accel.library_path()).is_relative_to(tmp_path / "outer") == is_safe


@pytest.mark.parametrize(
    ("options", "given", "used"),
    [
        ({"backends": "CpuAcc"}, 1, 5),
        ({"backends": "CpuAcc"}, 2, 2),
        ({"backends": "CpuAcc", "number-of-threads": 1}, 1, 1),
        ({}, 1, 1),
    ],
)
def test_a_program_for_arm_nn_gets_every_core(options, given, used, monkeypatch, caplog):
    monkeypatch.setattr(host, "usable_cores", lambda: 5)
    caplog.set_level("INFO", "tflite_accel")
    loaded = runtime.load_delegate(tflite_accel.library_path(), options)
    accelerated(whole_model(), threads=given, delegate=loaded)
    assert f"threads {used}: claimed" in caplog.text
    direct = tflite_accel.Delegate(options)
    _alive = accelerated(whole_model(), threads=given, delegate=direct)
    assert direct.report().threads == given
