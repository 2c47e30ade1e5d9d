"""A model's file finds its stored plans without being read, and never another file's."""

import contextlib
import mmap
import os
import shutil
import time
from unittest import mock

import numpy as np
import pytest
from command_line import call, save
from models import Model
from oracle import accelerated, assert_same, run
from planning import watching
from samples import checker

from tflite_accel.cache import records, seals, stamps, storage, toolchain
from tflite_accel.tflite.internals import identity, snapshot

pytestmark = pytest.mark.native
_TICK = 0.02  # A file's times move in steps of at most half this.


def dense(last=1.0):
    """Its weights are large enough to be sealed, and no sample covers the last of them."""
    model, weights = Model(), np.ones((128, 128), "float32")
    weights[-1, -1] = last
    source = model.input((1, 128), "float32")
    operands = [source, model.constant(weights), None]
    return model.build(model.add("FULLY_CONNECTED", operands, model.like(source), "FullyConnected"))


def work_of_a_start(path, as_bytes=False):
    """Check a new interpreter's results, and return which slow things it did."""
    content = path.read_bytes()
    check = checker(content)
    records._weights.clear()  # An earlier interpreter may not have been collected yet.
    with contextlib.ExitStack() as stack:
        seen = stack.enter_context(watching())
        slow = {
            word: stack.enter_context(mock.patch.object(module, name, wraps=getattr(module, name)))
            for word, module, name in [
                ("hash", snapshot, "digest_of"),
                ("compare", snapshot, "_holds"),
                ("checksum", storage, "_is_intact"),
            ]
        }
        check(accelerated(content if as_bytes else path))
    checked = sum(len(call.args[1]) for call in slow.pop("checksum").call_args_list)
    done = {word for word, function in slow.items() if function.called}
    return done | ({"plan"} if seen.plans else set()) | ({"checksum"} if checked > 2**16 else set())


@pytest.fixture
def new_file(tmp_path, monkeypatch):
    """Give a model's file that counts as settled, and an empty cache."""
    accelerated(dense()).allocate_tensors()  # This takes its kernels from the shared cache.
    monkeypatch.setenv("TFLITE_ACCEL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(toolchain, "has_settled", lambda _: True)
    path = save(tmp_path, dense())
    with path.open("rb") as file:
        if not stamps.of(file.fileno()):
            pytest.skip("this file system gives no stamps")
    time.sleep(_TICK)
    return path


@pytest.fixture
def old_file(new_file):
    assert work_of_a_start(new_file) == {"hash", "plan"}
    return new_file


def test_a_warm_start_reads_neither_model_nor_weights(old_file):
    assert not work_of_a_start(old_file)


@pytest.mark.parametrize("doubt", ["it is new", "its file system", "it cannot be flushed"])
def test_a_file_with_no_stamp_is_compared(new_file, monkeypatch, doubt):
    module, name = {
        "it is new": (toolchain, "has_settled"),
        "its file system": (stamps, "_is_timed"),
        "it cannot be flushed": (stamps, "arm"),
    }[doubt]
    monkeypatch.setattr(module, name, lambda _: False)
    work_of_a_start(new_file)
    assert work_of_a_start(new_file) == work_of_a_start(new_file) == {"compare"}


def test_a_time_from_a_disk_image_gives_no_stamp(new_file):
    with new_file.open("rb") as file, mock.patch("os.fstat") as status:
        status.return_value.st_ctime_ns = 1_700_000_000 * 10**9
        assert not stamps.of(file.fileno())


@pytest.mark.parametrize("way", ["in place", "by renaming"])
def test_other_weights_with_the_same_size_times_and_sample(old_file, way):
    samples = {identity._sample_key(np.frombuffer(dense(last), "uint8")) for last in (1, 99)}
    assert len(samples) == 1
    before = old_file.stat()
    other = old_file if way == "in place" else old_file.with_name("other")
    other.write_bytes(dense(99))
    os.utime(other, ns=(before.st_atime_ns, before.st_mtime_ns))
    other.rename(old_file)
    assert {"hash", "plan"} <= work_of_a_start(old_file)
    assert not work_of_a_start(old_file)


def test_writes_through_a_mapping(new_file):
    """The first write leaves the page dirty, and so the second would set no time."""
    with new_file.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        for last in (50, 99):
            mapped[:] = dense(last)
            assert "plan" in work_of_a_start(new_file)
            time.sleep(_TICK)


def test_delegating_anew_after_an_overwrite(old_file):
    """tflite-runtime may do so at a resize. It then has the snapshot mapped, and not the file."""
    interpreter, first = accelerated(old_file), old_file.read_bytes()
    old_file.write_bytes(dense(99))
    time.sleep(_TICK)
    interpreter._interpreter.ModifyGraphWithDelegate(
        (later := type(interpreter._delegates[0])())._get_native_delegate_pointer()
    )
    checker(first)(interpreter)
    assert "plan" in work_of_a_start(old_file)
    del interpreter, later


def test_a_file_that_changes_after_it_is_hashed_leaves_no_snapshot(new_file, monkeypatch):
    def digest_then_overwrite(*arguments, digest_of=snapshot.digest_of):
        digest = digest_of(*arguments)
        with new_file.open("r+b") as file:
            file.write(dense(99))
        return digest

    monkeypatch.setattr(snapshot, "digest_of", digest_then_overwrite)
    with pytest.raises(RuntimeError, match="has been overwritten"):
        accelerated(new_file)
    assert not [*storage.folder().glob("*.model*")]


def test_bytes_find_the_plans_of_their_file(old_file):
    assert work_of_a_start(old_file, as_bytes=True) == {"compare"}


@pytest.mark.parametrize("is_writable", [True, False])
def test_a_model_and_a_cache_from_another_machine(old_file, tmp_path, monkeypatch, is_writable):
    shipped = shutil.copytree(storage.folder(), tmp_path / "shipped")
    path = shutil.copy2(old_file, tmp_path / "shipped.tflite")
    monkeypatch.setenv("TFLITE_ACCEL_CACHE_DIR", str(shipped))
    if not is_writable:  # Root could write whatever the folder's mode.
        monkeypatch.setattr(storage, "is_writable", lambda: False)
    assert work_of_a_start(path) == {"compare", "checksum"}
    seals._checked.clear()
    assert work_of_a_start(path) == (set() if is_writable else {"compare", "checksum"})


def test_new_entries_are_checked_once_after_a_restart(old_file, monkeypatch):
    for boot, work in [(b"second", {"compare", "checksum"}), (b"third", set())]:
        monkeypatch.setattr(seals, "_boot_id", lambda boot=boot: boot)
        assert work_of_a_start(old_file) == work


@pytest.mark.parametrize("entries", ["*.model", "*.weights", "*.digest"])
def test_an_entry_that_is_damaged_in_place(old_file, entries):
    for entry in [*storage.folder().glob(entries)]:
        entry.chmod(0o644)
        with entry.open("r+b") as file:
            file.seek(entry.stat().st_size // 2)
            file.write(b"\x7f" * 4)
    assert work_of_a_start(old_file)
    assert not work_of_a_start(old_file)


def test_a_model_that_is_larger_than_every_limit(new_file, tmp_path, monkeypatch):
    for kind in (storage.WEIGHTS, storage.MODEL):
        monkeypatch.setitem(storage.MAX_BYTES, kind, 1000)
    work_of_a_start(new_file)
    work_of_a_start(save(tmp_path, dense(2), "other.tflite"))
    assert not work_of_a_start(new_file)
    for last in range(3, 9):
        work_of_a_start(save(tmp_path, dense(last), f"{last}.tflite"))
    assert len([*storage.folder().glob("*.model")]) <= 4


def test_a_full_disk_gets_no_large_entry(new_file, monkeypatch):
    monkeypatch.setattr(os, "statvfs", lambda _: mock.Mock(f_bavail=1, f_frsize=2**17, f_flag=0))
    interpreter = accelerated(new_file)
    assert_same(run(interpreter, [np.ones((1, 128), "float32")]), [np.full((1, 128), 128, "f4")])
    assert {entry.suffix for entry in storage.folder().iterdir()}.isdisjoint({".model", ".weights"})


def test_the_start_after_compile_reads_nothing(new_file, capsys):
    assert "some plans are not" not in call(capsys, "compile", new_file, "--threads", 1).out
    assert not work_of_a_start(new_file)


def test_compile_says_if_a_plan_is_not_stored(new_file, capsys, monkeypatch):
    monkeypatch.setattr(storage, "has_room", lambda _: False)
    assert "some plans are not" in call(capsys, "compile", new_file, "--threads", 1).out
