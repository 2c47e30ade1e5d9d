import ctypes
import os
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
    program = """
import ctypes, sys
sys.modules["tflite_accel"] = None
try:
    ctypes.pydll.LoadLibrary(sys.argv[1]).tflite_plugin_create_delegate(None, None, 0, None)
except ImportError as error:
    print(error)
"""
    result = execute([sys.executable, "-c", program, tflite_accel.library_path()])
    assert "tflite_accel" in result.stdout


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
