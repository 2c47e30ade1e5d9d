"""What Linux says about cores, read from a made-up root."""

import os
import platform

import llvmlite.binding as llvm
import pytest

from tflite_accel.system import host

pytestmark = pytest.mark.native


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))

    def write_files(folder, files):
        for name, text in files.items():
            (tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / folder / name).write_text(f"{text}\n")

    return write_files


@pytest.mark.parametrize(
    ("group", "files", "cores"),
    [
        ("0::/", {}, 8),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("0::/a/b", {"a/cpu.max": "350000 100000", "a/b/cpu.max": "500000 100000"}, 3),
        ("4:cpu:/docker/1", {"cpu/cpu.cfs_quota_us": 200, "cpu/cpu.cfs_period_us": 100}, 2),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, 8),
    ],
)
def test_usable_cores(write, group, files, cores):
    write("proc/self", {"cgroup": group})
    write("sys/fs/cgroup", files)
    assert host.usable_cores() == cores


@pytest.mark.parametrize(
    ("files", "spare"),
    [
        ({}, 2 << 20),
        ({"memory.max": "max", "memory.current": 100}, 2 << 20),
        ({"memory.max": 1000, "memory.current": 100}, 900),
        ({"memory.limit_in_bytes": 2**60, "memory.usage_in_bytes": 100}, 2 << 20),
    ],
)
def test_spare_memory(write, files, spare):
    assert host.spare_bytes() == 0
    write("proc", {"self/cgroup": "0::/", "meminfo": "MemFree: 1 kB\nMemAvailable:   2048 kB"})
    write("sys/fs/cgroup", files)
    assert host.spare_bytes() == spare


def test_caches_are_those_of_a_big_core(write):
    for core in range(8):
        folder, is_big = f"sys/devices/system/cpu/cpu{core}", core >= 4
        write(folder, {"cpu_capacity": 1024 if is_big else 414})
        facts = {"level": 2, "type": "Unified", "shared_cpu_map": f"{1 << core:x}"}
        write(f"{folder}/cache/index2", facts | {"size": "512K" if is_big else "128K"})
    assert host.cache_sizes.__wrapped__() == {"level2_bytes": 512 << 10}


@pytest.mark.parametrize(
    ("implementer", "parts", "in_order"),
    [
        ("0x41", ["0xd03"] * 4, True),
        ("0x41", ["0xd08"] * 4, False),
        ("0x41", ["0xd05", "0xd0b"], False),
        ("0x41", [], False),
        ("0x48", ["0xd02"], False),  # HiSilicon's TaiShan v120 has the Cortex-A34's number
        ("0x51", ["0x801"], True),
    ],
)
def test_a_board_runs_in_order_if_all_its_cores_do(
    write, monkeypatch, implementer, parts, in_order
):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(host, "_cpuinfo", host._cpuinfo.__wrapped__)
    cores = (f"CPU implementer\t: {implementer}\nCPU part\t: {part}\n" for part in parts)
    write("proc", {"cpuinfo": "\n".join(cores) + "Revision\t: a02082"})
    assert host.in_order() == in_order


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Arm's features come from the system")
def test_x86_features_are_those_that_llvm_finds():
    found = llvm.get_host_cpu_features()
    assert host.cpu_features() == {name for name in host._X86_FEATURES if found[name]}
    assert host._listed_x86_features() == host.cpu_features()
