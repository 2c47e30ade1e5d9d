"""Test the detection of features, cores and caches, mostly on a made-up /proc and /sys."""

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
    assert host.cache_sizes.__wrapped__() == {"level2_bytes": 512 << 10, "level2_sharers": 1}


@pytest.mark.parametrize(("level1_map", "level2_map", "sharers"), [("1", "f", 4), ("3", "3", 1)])
def test_hardware_threads_are_not_cores_that_share_a_cache(write, level1_map, level2_map, sharers):
    caches = [("32K", level1_map), ("1024K", level2_map), ("2048K", "f")]
    for core in range(8):
        for level, (size, cores) in enumerate(caches, 1):
            facts = {"level": level, "type": "Unified", "size": size, "shared_cpu_map": cores}
            write(f"sys/devices/system/cpu/cpu{core}/cache/index{level}", facts)
    assert host.cache_sizes.__wrapped__()["level2_sharers"] == sharers


@pytest.mark.parametrize(
    ("implementer", "parts", "in_order"),
    [
        ("0x41", ["0xd03"] * 4, True),
        ("0x41", ["0xd08"] * 4, False),
        ("0x41", ["0xd05", "0xd0b"], False),
        ("0x41", [], False),
        ("0x48", ["0xd02"], False),  # HiSilicon's TaiShan v120 has the Cortex-A34's number.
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
    numpy_1 = {name: has for name, has in host._numpy_features().items() if name[:3] != "BMI"}
    assert host._x86_features(numpy_1) == host.cpu_features()


EVERY_FLAG = "fma avx2 bmi1 bmi2 avx512f avx512_vnni amx_tile amx_int8"


@pytest.mark.parametrize(
    ("detected", "flags", "features"),
    [
        ({"AVX2": True}, "bmi1 bmi2", "avx2 bmi bmi2"),
        ({"AVX2": True}, "avx2", "avx2"),  # A hypervisor hides BMI.
        ({"AVX2": True}, None, "avx2"),  # There is no /proc.
        ({"AVX2": True, "BMI": True, "BMI2": False}, "bmi2", "avx2 bmi"),
        ({"AVX512FP16": True}, "amx_tile amx_int8", "amx-tile amx-int8"),
        ({"AVX512FP16": True}, "avx512_fp16", ""),  # Linux is too old for AMX.
        # An emulator has less than the real CPU, which /proc/cpuinfo describes.
        ({"AVX2": True, "AVX512F": False, "AVX512FP16": False}, EVERY_FLAG, "avx2 bmi bmi2"),
        ({"AVX2": False}, EVERY_FLAG, ""),
        ({}, EVERY_FLAG, ""),
    ],
)
def test_linux_only_adds_x86_features_that_numpy_does_not_know(write, detected, flags, features):
    if flags is not None:
        write("proc", {"cpuinfo": f"processor\t: 0\nflags\t\t: fpu {flags}\nbugs\t\t:"})
    assert host._x86_features(detected) == set(features.split())
