import functools

import pytest
from real_files import FOLDER

from tflite_accel.generated.networks import mobilenet_v2

generated = functools.cache(mobilenet_v2)
REAL = sorted(FOLDER.glob("*.tflite")) if FOLDER else []


@pytest.mark.parametrize("dtype", ["int8", "uint8", "float32"])
def test_generated(time_model, dtype):
    time_model("Whole models", f"generated MobileNetV2 {dtype}", generated(dtype))


@pytest.mark.parametrize("path", REAL, ids=[path.stem for path in REAL])
def test_real(time_model, path):
    time_model("Whole models", path.stem, path.read_bytes())
