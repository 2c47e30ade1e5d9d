"""Under emulation, where there is no C compiler, the library starts Python in a process with none.

A preloaded library from our own assembler takes the place of some other program's `main`.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from processes import TIMEOUT

import tflite_accel
from tflite_accel.delegate import installation
from tflite_accel.delegate.assembler import Assembler
from tflite_accel.ops.codegen.libraries import shared_library
from tflite_accel.ops.codegen.linking import Image

QEMU = Path(sys.executable).with_name("qemu-aarch64-static")
pytestmark = pytest.mark.skipif(not QEMU.exists(), reason="it runs by `make test-arm`")


def output_of_create(folder):
    """Create and destroy a delegate, and return what the program printed."""
    code = Assembler("aarch64")
    with code.function("__libc_start_main", 0):
        library = code.call("dlopen", os.fsencode(tflite_accel.library_path()), os.RTLD_NOW)
        create = code.call("dlsym", library, b"tflite_plugin_create_delegate")
        delegate = code.call(create, 0, 0, 0, code.call("dlsym", 0, b"puts"))
        code.call(code.call("dlsym", library, b"tflite_plugin_destroy_delegate"), delegate)
        with code.when(delegate):
            code.call("puts", b"created")
        code.call("dlclose", library)
        code.call("exit", 0)
    main = folder / "main.so"
    main.write_bytes(shared_library("aarch64", Image(0, *code.finish()), code.exports, True))
    root = QEMU.parents[2]
    emulator = [QEMU, "-cpu", "cortex-a72", "-L", root / "cpu/cortex-a72"]
    command = [*emulator, "-E", f"LD_PRELOAD={main}", root / "bin/tar"]
    variables = {"TFLITE_ACCEL_CACHE_DIR": folder}
    return subprocess.check_output(command, env=variables, text=True, timeout=TIMEOUT)


@pytest.fixture(autouse=True)
def data_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))


def test_python_is_started(tmp_path):
    if not os.path.exists(installation.current().libpython):
        pytest.skip("the emulated Python has no shared library")
    assert output_of_create(tmp_path) == "created\n"


def test_a_missing_libpython_is_reported(tmp_path, monkeypatch):
    lacking = installation.current()._replace(libpython="/gone/libpython3.11.so.1.0")
    monkeypatch.setattr(installation, "current", lambda: lacking)
    assert output_of_create(tmp_path).startswith("cannot start Python: /gone/libpython3.11.so.1.0")
