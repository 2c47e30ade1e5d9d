"""Real models, and the pictures and labels in the folder `inputs` beside theirs."""

import os
from pathlib import Path

import pytest

VARIABLE = "TFLITE_ACCEL_TEST_MODELS"
FOLDER = Path(os.environ[VARIABLE]) if os.environ.get(VARIABLE) else None


def _find(relative):
    if FOLDER is None:
        pytest.skip(f"{VARIABLE} does not name a folder of real models")
    path = (FOLDER / relative).resolve()
    if not path.is_file():
        pytest.skip(f"{path} is missing")
    return path


def real_model(name):
    return _find(f"{name}.tflite")


def real_input(name):
    return _find(f"../inputs/{name}")
