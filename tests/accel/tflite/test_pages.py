import hashlib
from pathlib import Path

import layers
import numpy as np
import pytest
from models import Model
from oracle import accelerated, runtime
from samples import checker

from tflite_accel import Delegate
from tflite_accel.cache import toolchain

pytestmark = pytest.mark.native


def large_layer():
    model = Model()
    source = model.input((1, 2048), "float32")
    return model.build(layers.fully_connected(model, np.random.default_rng(0), source, 1024))


def test_packed_weights_leave_the_files_pages_behind(tmp_path):
    path, model = tmp_path / "large.tflite", large_layer()
    path.write_bytes(model)
    interpreter = runtime.Interpreter(str(path), experimental_delegates=[Delegate()])
    checker(model)(interpreter)
    copy = f"{toolchain.key(hashlib.sha256(model).hexdigest())}.model"
    mapping = Path("/proc/self/smaps").read_text().partition(copy)[2]
    resident_kib = int(mapping.partition("Rss:")[2].split()[0])
    assert resident_kib * 1024 < len(model) / 3


def test_a_model_in_memory_is_left_whole():
    model = large_layer()
    checker(model)(accelerated(model))
    assert model == large_layer()
