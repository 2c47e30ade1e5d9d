"""A stored plan's tables follow the C library of the process that runs it."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from models import Model
from oracle import accelerated, reference, run
from planning import watching
from processes import call

pytestmark = [pytest.mark.native, pytest.mark.skipif(not shutil.which("cc"), reason="it needs cc")]

OTHER_LIBRARY = """
#include <math.h>
float erfcf(float x) { return erfc(x) * FACTOR; }
float tanhf(float x) { return tanh(x) * FACTOR; }
"""


def library(folder, factor):
    path = folder / f"libm-{factor}.so"
    command = ["cc", "-shared", "-fPIC", "-fno-builtin", f"-DFACTOR={factor}", "-xc", "-", "-lm"]
    subprocess.run([*command, "-o", path], input=OTHER_LIBRARY, text=True, check=True)
    return path


def activations(dtype, name, scales):
    model = Model()
    model.constant([0], "int32")  # The delegate finds the model's file through a constant.
    for scale in scales:
        source = model.input([1 << 8 * np.dtype(dtype).itemsize], dtype, scale)
        result = model.like(source, scale=scale if name == "GELU" else 1 / 128)
        model.output(model.add(name, [source], result, "Gelu" if name == "GELU" else None))
    return model.build()


def run_every_value(path, has_compiler, plans):
    if not has_compiler:
        sys.modules["numba"] = None
    expected = reference(Path(path).read_bytes())
    details = expected.get_input_details()
    inputs = [np.arange(each["shape"][0]).astype(each["dtype"]) for each in details]
    with watching() as seen:
        got = run(accelerated(path, disable_tflite_runtime_fallback=True), inputs)
    np.testing.assert_equal(got, run(expected, inputs))
    assert len(seen.plans) == plans


@pytest.mark.parametrize(
    ("dtype", "name", "scales"),
    [("int16", "GELU", (1e-4, 2e-4)), ("int8", "GELU", (0.03,)), ("int8", "TANH", (0.03,))],
)
def test_a_library_that_gives_other_tables_gets_its_own_plan(dtype, name, scales, tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(activations(dtype, name, scales))
    call(run_every_value, str(path), True, 1)
    call(run_every_value, str(path), False, 1, LD_PRELOAD=library(tmp_path, 0.99))
    call(run_every_value, str(path), False, 1)


def test_a_library_that_gives_the_same_tables_uses_the_stored_plan(tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(activations("int8", "TANH", [0.03]))
    call(run_every_value, str(path), True, 1)
    call(run_every_value, str(path), False, 0, LD_PRELOAD=library(tmp_path, 1))
