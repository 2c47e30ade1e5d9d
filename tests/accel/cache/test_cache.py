import ctypes
import errno
import os
import pty
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
from oracle import TIERS, accelerated
from processes import TIMEOUT, call, command, environment
from samples import checker, whole_model
from variants import variants_for

from tflite_accel.cache import storage
from tflite_accel.cache.subgraphs import CachedSubgraph
from tflite_accel.delegate import boards
from tflite_accel.jit import compiling, helper_pool, loader
from tflite_accel.ops.compute.call import Kernel, Variant
from tflite_accel.ops.compute.copy.call import MoveCall
from tflite_accel.system import host

pytestmark = pytest.mark.native

KEY, OTHER_KEY = "a" * 32, "b" * 32


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TFLITE_ACCEL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def overwrite(entry, content):
    entry.chmod(0o644)
    entry.write_bytes(content)


def start(warm=False):
    checker(whole_model())(accelerated(whole_model()))
    assert not warm or {"numba", "llvmlite.binding", "tqdm"}.isdisjoint(sys.modules)


def start_in_batches(can_share, count):
    helper_pool.can_share = lambda: can_share
    with mock.patch.object(compiling, "compile_all", wraps=compiling.compile_all) as batches:
        start()
    assert batches.call_count == count


@pytest.mark.parametrize(("can_share", "batches"), [(True, 1), (False, 2)])
def test_a_cold_start_compiles_early_only_for_a_spare_core(folder, can_share, batches):
    call(start_in_batches, can_share, batches)


def start_after_a_fault():
    helper_pool.can_share = lambda: True
    with mock.patch.object(CachedSubgraph, "compile_kernels", side_effect=MemoryError) as early:
        start()
    assert early.called


def test_a_fault_in_compiling_early_costs_only_time(folder):
    call(start_after_a_fault)


def test_racing_starts_then_a_warm_one_then_a_damaged_one(folder):
    racers = [subprocess.Popen(command(start), env=environment()) for _ in range(2)]
    assert [racer.wait(TIMEOUT) for racer in racers] == [0, 0]
    assert {path.suffix for path in folder.iterdir()} - {".plan", ".lock"} == {".kernel"}
    assert "compiling" not in call(start, True).stderr
    entry = min(folder.glob("*.kernel"), key=os.path.getsize)
    whole = entry.read_bytes()
    overwrite(entry, whole[:-200] + bytes(200))
    call(start)
    assert storage.read(entry.stem) and entry.read_bytes() != whole[:-200] + bytes(200)


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"!"])
def test_a_damaged_entry_is_a_miss(folder, damage):
    storage.write(KEY, b"code")
    assert storage.read(KEY) == b"code"
    (entry,) = folder.iterdir()
    overwrite(entry, damage(entry.read_bytes()))
    assert storage.read(KEY) is None


@pytest.mark.parametrize(
    "make", [os.mkfifo, os.mkdir, lambda to: to.hardlink_to(*to.parent.iterdir())]
)
def test_something_else_under_an_entrys_name_is_a_miss(folder, make):
    storage.write(KEY, b"code")
    make(folder / f"{OTHER_KEY}.kernel")
    assert storage.read(OTHER_KEY) is None


@pytest.mark.parametrize("part", ["", f"{KEY}.kernel"])
@pytest.mark.parametrize("mode", [0o775, 0o757])
def test_code_that_others_can_write_is_not_loaded(folder, part, mode):
    storage.write(KEY, b"code")
    assert folder.stat().st_mode & 0o777 == 0o700
    (folder / part).chmod(mode)
    assert storage.read(KEY) is None


def test_code_that_another_user_owns_is_not_loaded(folder, monkeypatch):
    storage.write(KEY, b"code")
    if os.geteuid() == 0:
        os.chown(folder / f"{KEY}.kernel", 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 0)
    assert storage.read(KEY) is None


def test_a_full_disk_leaves_nothing_behind(folder, monkeypatch, caplog):
    def fail(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", fail)
    storage.write(KEY, b"code")
    storage.write(OTHER_KEY, b"code")
    assert not list(folder.iterdir())
    assert ["No space left" in message for message in caplog.messages] == [True]


def test_an_unusable_folder_costs_only_time(folder):
    folder.touch()
    assert call(start).stderr.count("kernels are not cached") == 1


def test_the_oldest_entries_go_first_and_other_files_stay(folder, monkeypatch):
    keys = [f"{number:032x}" for number in range(5)]
    for age, key in enumerate(keys):
        storage.write(key, bytes(996))
        os.utime(folder / f"{key}.kernel", (1000 - age, 1000))
    (folder / "my.kernel").write_text("mine")
    monkeypatch.setitem(storage.MAX_BYTES, storage.KERNEL, 4500)
    storage.write(KEY, bytes(996), kind=storage.WEIGHTS)  # Weights have their own limit.
    storage.trim()
    assert storage.size() == 4000
    assert [key for key in keys if storage.read(key)] == keys[:3]
    with mock.patch.object(storage, "_entries", side_effect=AssertionError("listed again")):
        storage.write(keys[4], bytes(996))
        storage.trim()
    storage.clear()
    assert [path.name for path in folder.iterdir()] == ["my.kernel"]


def test_eviction_follows_use_where_the_system_records_no_reads(folder, monkeypatch):
    keys, plain_open = [f"{number:032x}" for number in range(5)], os.open
    monkeypatch.setattr(os, "open", lambda n, flags, **k: plain_open(n, flags | os.O_NOATIME, **k))
    boards.mark("pi4")
    for key in keys:
        storage.write(key, bytes(996), kind=storage.PLAN)
    for age, entry in enumerate([*folder.glob("*.board"), *sorted(folder.glob("*.plan"))]):
        os.utime(entry, (1000 + age, 1000 + age))
    assert storage.read(keys[0], storage.PLAN) and storage.mapped(keys[1], storage.PLAN)
    monkeypatch.setitem(storage.MAX_BYTES, storage.PLAN, 3000)
    storage.trim(storage.PLAN)
    assert [key for key in keys if storage.read(key, storage.PLAN)] == keys[:2]
    board = boards.BOARDS["pi4"]
    assert boards.hardware(board.tier()) == (board.core, board.memory)


def run_while_the_folder_is_copied(model, source):
    """The copies are made without root's power to write a read-only file."""
    check, interpreter = checker(Path(model).read_bytes()), accelerated(model)
    check(interpreter)
    shutil.copytree(storage.folder(), source, dirs_exist_ok=True)
    unprivileged = ["setpriv", "--bounding-set=-dac_override"] * (os.geteuid() == 0)
    for tool in ("cp -r", "cp -rf", "cp -a", "cp -r --remove-destination"):
        copy = [*unprivileged, *tool.split(), f"{source}/.", storage.folder()]
        subprocess.run(copy, capture_output=True, check=False)
        check(interpreter)
    check(accelerated(model))


def test_a_copy_of_the_folder_over_itself_spares_a_running_process(folder, tmp_path):
    (tmp_path / "model.tflite").write_bytes(whole_model())
    arguments = str(tmp_path / "model.tflite"), str(tmp_path / "copy")
    call(run_while_the_folder_is_copied, *arguments)
    for entry in folder.iterdir():
        entry.chmod(0o644)  # A zip archive loses the mode.
    call(run_while_the_folder_is_copied, *arguments)


def test_a_kernel_is_a_library_that_debuggers_can_name():
    (variant, *_) = variants_for(whole_model(), host.choose_tier(TIERS[0]))
    (entry,) = loader.entry_points([variant])
    found = (ctypes.c_char_p * 4)()  # A Dl_info has the file, its base, the symbol and its address.
    assert ctypes.CDLL(None).dladdr(ctypes.c_void_p(entry + 4), found)
    assert found[0].endswith(b".kernel") and found[2].startswith(b"accel_gemm_")


def test_keys_tell_apart_tiers_and_settings():
    variants = [
        Variant(tier, Kernel(MoveCall, (("n", n),)), ()) for tier in host.TIERS for n in (1, 2)
    ]
    keys = set(map(loader.cache_key, variants))
    assert len(keys) == len(variants)


def test_keys_tell_apart_tiers_and_dots_that_print_alike():
    tier = host.TIERS[0]
    dots = tier.floats, tier.floats._replace(loop=tier.floats.loop._replace(unroll=99))
    tiers = tier, tier._replace(lanes=99), tier._replace(floats=dots[1])
    variants = [Variant(t, Kernel(MoveCall, (("dot", dot),)), ()) for t in tiers for dot in dots]
    assert len(set(map(repr, variants))) == 1
    assert len(set(map(loader.cache_key, variants))) == len(variants)


def announce():
    assert list(compiling._announced(TIERS[:1] * 7, 7)) == TIERS[:1] * 7
    assert threading.active_count() == 1


def test_a_long_compile_logs_a_line_when_piped():
    assert call(announce).stderr.startswith("tflite-accel: compiling 7 kernels, to be cached in")


def test_a_long_compile_shows_a_bar_on_a_terminal():
    screen, terminal = pty.openpty()
    variables = environment(TQDM_NCOLS=80, TQDM_NROWS=24)  # A new terminal has no size.
    subprocess.run(command(announce), env=variables, stderr=terminal, check=True, timeout=TIMEOUT)
    os.write(terminal, b"\n")
    shown = os.read(screen, 4096).decode()
    os.close(screen)
    os.close(terminal)
    assert "tflite-accel: compiling" in shown and "0/7" in shown
