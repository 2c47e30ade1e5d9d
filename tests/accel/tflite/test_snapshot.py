"""An interpreter keeps the model that it loaded, whatever becomes of the file."""

import hashlib
import os
from pathlib import Path
from unittest import mock

import layers
import numpy as np
import pytest
from control_flow import apply
from models import Model, random_values
from oracle import accelerated, assert_same, reference, run, runtime
from processes import call
from samples import checker

from tflite_accel import install
from tflite_accel.cache import storage, toolchain
from tflite_accel.cache.subgraphs import CachedSubgraph
from tflite_accel.cache.toolchain import NoKernels
from tflite_accel.tflite.internals import origin, snapshot

pytestmark = pytest.mark.native


def convolutions(seed, is_split=False):
    """The constant of the last node is read from the file at each run."""
    model, rng = Model(), np.random.default_rng(seed)
    value = model.input((1, 16, 16, 32), "float32")
    for _ in range(2):
        value = layers.conv(model, rng, value, 32, (3, 3))
    if is_split:  # XNNPACK takes this, so tflite-runtime delegates anew at each resize.
        model.output(apply(model, "ROUND", model.constant([1], "float32")))
    return model.build(apply(model, "MUL", value, random_values(rng, 32, "float32")))


def assert_is_the_first(interpreter, side):
    image = [random_values(np.random.default_rng(side), (1, side, side, 32), "float32")]
    assert_same(run(interpreter, image), run(reference(convolutions(0)), image))


def overwrite_and_resize(path, way):
    if way == "a large model":
        origin._LARGEST_HASHED = 100
    elif way == "no room in the cache":
        snapshot._LARGEST_IN_CACHE = 0
        storage.MODEL = "absent"
    for content in (convolutions(1), b"short", convolutions(1)):  # Start cold, then warm.
        Path(path).write_bytes(convolutions(0))
        interpreter = accelerated(path, resolver="AUTO")
        assert_is_the_first(interpreter, 16)
        Path(path).write_bytes(content)
        for side in (16, 3, 24):
            assert_is_the_first(interpreter, side)


@pytest.mark.parametrize("way", ["as usual", "a large model", "no room in the cache"])
def test_a_file_that_is_overwritten(way, tmp_path):
    call(overwrite_and_resize, str(tmp_path / "model.tflite"), way)


def overwrite_under_install(path):
    install()
    Path(path).write_bytes(convolutions(0))
    assert_is_the_first(interpreter := runtime.Interpreter(path), 16)
    Path(path).write_bytes(b"short")
    with mock.patch.object(CachedSubgraph, "plans", side_effect=NoKernels("none")):
        assert_is_the_first(interpreter, 5)


def resize_often_under_install(path):
    install()
    Path(path).write_bytes(model := convolutions(0, is_split=True))
    interpreter = runtime.Interpreter(path)
    for side in range(16, 8, -1):
        image = [random_values(np.random.default_rng(side), (1, side, side, 32), "float32")]
        assert_same(run(interpreter, image), run(reference(model), image))
        if side == 16:
            Path(path).write_bytes(b"short")


def test_install_never_falls_back_to_another_file(tmp_path):
    call(resize_often_under_install, str(tmp_path / "other.tflite"))
    call(overwrite_under_install, str(tmp_path / "model.tflite"))


def test_with_no_copy_two_files_are_still_never_mixed(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "map_copy", lambda *_: False)
    (path := tmp_path / "model.tflite").write_bytes(convolutions(0))
    os.utime(path, (1000, 1000))
    assert_is_the_first(interpreter := accelerated(path), 16)
    path.write_bytes(convolutions(1))
    with pytest.raises(RuntimeError, match="has been overwritten"):
        assert_is_the_first(interpreter, 3)


@pytest.fixture
def old_file(tmp_path, monkeypatch):
    """Give a model's file that counts as settled, and that one start has seen."""
    accelerated(convolutions(0)).allocate_tensors()  # This takes its kernels from the shared cache.
    monkeypatch.setenv("TFLITE_ACCEL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(toolchain, "has_settled", lambda _: True)
    (path := tmp_path / "model.tflite").write_bytes(convolutions(0))
    assert is_hashed_by_a_start(path)
    return path


def is_hashed_by_a_start(path):
    with mock.patch.object(origin, "hashlib", wraps=hashlib) as watched:
        checker(path.read_bytes())(accelerated(path))
    return watched.sha256.called


def test_a_file_is_hashed_only_once(old_file):
    assert not is_hashed_by_a_start(old_file)


def test_a_new_file_is_hashed_at_each_start(old_file, monkeypatch):
    monkeypatch.setattr(toolchain, "has_settled", lambda _: False)
    assert is_hashed_by_a_start(old_file) and is_hashed_by_a_start(old_file)


def test_a_stored_digest_is_not_taken_for_other_bytes(old_file, monkeypatch):
    """This imitates a file system whose times do not show a change."""
    monkeypatch.setattr(origin.Origin, "_digest_key", lambda _: "0" * 32)
    assert is_hashed_by_a_start(old_file) and not is_hashed_by_a_start(old_file)
    old_file.write_bytes(convolutions(1))
    assert is_hashed_by_a_start(old_file) and not is_hashed_by_a_start(old_file)


@pytest.mark.parametrize("entries", ["*.model", "*.digest"])
def test_a_file_is_hashed_again_after_damage_to_the_cache(old_file, entries):
    for entry in [*storage.folder().glob(entries)]:
        whole = entry.read_bytes()
        entry.unlink()
        entry.write_bytes(whole[:9] + bytes([whole[9] ^ 1]) + whole[10:])
    assert is_hashed_by_a_start(old_file) and not is_hashed_by_a_start(old_file)
