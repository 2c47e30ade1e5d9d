"""What this machine can run: its tiers, its cores and their caches."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import platform
import re
import sys
from collections.abc import Iterator, Sequence, Set
from pathlib import Path

from ..jit.executable import NoKernels, place
from ..ops.target.dots import BFMMLA, FMLA_FLOAT16
from ..ops.target.tiers import TIERS, Tier, with_reduced
from ..tflite.abi import libc

ISA_VARIABLE = "TFLITE_ACCEL_ISA"
# A core is known by its implementer and its part number, which means nothing without the former.
Core = tuple[int, int]
ARM_LIMITED, _QUALCOMM = 0x41, 0x51
# The Cortex-A34, A53, A35, A55, A510 and A520, and the Kryo Silver cores, which derive from them.
IN_ORDER_CORES = frozenset(
    [(ARM_LIMITED, part) for part in (0xD02, 0xD03, 0xD04, 0xD05, 0xD46, 0xD80)]
    + [(_QUALCOMM, part) for part in (0x801, 0x803, 0x805)]
)
_AT_HWCAP, _AT_HWCAP2 = 16, 26
_ARM_FEATURES = {
    "neon": (_AT_HWCAP, 1),
    "lse": (_AT_HWCAP, 8),
    "fphp": (_AT_HWCAP, 9),
    "asimdhp": (_AT_HWCAP, 10),
    "dotprod": (_AT_HWCAP, 20),
    "i8mm": (_AT_HWCAP2, 13),
    "bf16": (_AT_HWCAP2, 14),
}
# By format: its Dot, LLVM's name for the feature, and the system's names for it.
_REDUCED_FLOATS = {
    "fp16": (FMLA_FLOAT16, "fullfp16", {"fphp", "asimdhp"}),
    "bf16": (BFMMLA, "bf16", {"bf16"}),
}
# By name: the CPUID leaf, 0 to 2 for ebx to edx, the bit, and what the system must save.
_YMM, _ZMM, _TMM, _OSXSAVE = 0x06, 0xE6, 0x60000, 27
_X86_FEATURES = {
    "fma": (1, 1, 12, _YMM),
    "avx2": (7, 0, 5, _YMM),
    "bmi": (7, 0, 3, 0),
    "bmi2": (7, 0, 8, 0),
    "avx512f": (7, 0, 16, _ZMM),
    "avx512dq": (7, 0, 17, _ZMM),
    "avx512bw": (7, 0, 30, _ZMM),
    "avx512vl": (7, 0, 31, _ZMM),
    "avx512vnni": (7, 1, 11, _ZMM),
    "avx512vbmi": (7, 1, 1, _ZMM),
    "amx-tile": (7, 2, 24, _TMM),
    "amx-int8": (7, 2, 25, _TMM),
}
_LINUX_NAMES = {"bmi": "bmi1", "avx512vnni": "avx512_vnni"}
_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18
_CPUID = "53 89f8 31c9 0fa2 891e 894e04 895608 5b c3"  # returns eax, and stores the others
_XGETBV = "31c9 0f01d0 c3"
_ROOT = Path("/")


def require_supported_platform() -> None:
    bits, machine = 8 * ctypes.sizeof(ctypes.c_void_p), platform.machine()
    if (
        sys.platform != "linux"
        or bits != 64
        or machine not in {tier.architecture for tier in TIERS}
    ):
        raise RuntimeError(
            "tflite-accel needs 64-bit Python on Linux, on aarch64 or x86-64, "
            f"but this is {bits}-bit Python on {sys.platform}, on {machine or 'an unknown CPU'}."
        )


@functools.cache
def cpu_features() -> frozenset[str]:
    if platform.machine() == "aarch64":  # LLVM's own detection misses dotprod and i8mm
        libc.getauxval.restype, libc.getauxval.argtypes = ctypes.c_ulong, [ctypes.c_ulong]
        return frozenset(
            n for n, (word, bit) in _ARM_FEATURES.items() if libc.getauxval(word) >> bit & 1
        )
    try:
        return _x86_features()
    except NoKernels:
        return _listed_x86_features()


def _x86_features() -> frozenset[str]:
    """From the CPU itself, since under an emulator /proc/cpuinfo may describe another."""
    function = ctypes.CFUNCTYPE(ctypes.c_uint32, ctypes.c_uint32, ctypes.c_void_p)
    cpuid, saved_state = (function(place(bytes.fromhex(code))) for code in (_CPUID, _XGETBV))
    leaves = {leaf: (ctypes.c_uint32 * 3)() for leaf in (0, 1, 7)}
    highest = cpuid(0, leaves[0])
    for leaf in (1, 7):
        if leaf <= highest:
            cpuid(leaf, leaves[leaf])
    state = saved_state(0, None) if leaves[1][1] >> _OSXSAVE & 1 else 0
    return frozenset(
        name
        for name, (leaf, word, bit, needed) in _X86_FEATURES.items()
        if leaves[leaf][word] >> bit & 1 and state & needed == needed
    )


def _listed_x86_features() -> frozenset[str]:
    names = {name: _LINUX_NAMES.get(name, name.replace("-", "_")) for name in _X86_FEATURES}
    words = set(_cpuinfo().split())
    return frozenset(name for name, listed in names.items() if listed in words)


@functools.cache
def _may_use_amx() -> bool:
    """Linux wants to be asked. It refuses if a thread's signal stack has no room for the state."""
    request = map(ctypes.c_long, (_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    return not libc.syscall(*request)


@functools.cache
def _cpuinfo() -> str:
    try:
        return (_ROOT / "proc/cpuinfo").read_text(errors="replace")
    except OSError:
        return ""


def arm_cores() -> set[Core]:
    """The kinds of core that this machine has."""
    if platform.machine() != "aarch64":
        return set()
    implementers, parts = (
        [int(number, 16) for number in re.findall(rf"CPU {name}\s*: (0x[0-9a-f]+)", _cpuinfo())]
        for name in ("implementer", "part")
    )
    return set(zip(implementers, parts))


def missing_features(tier: Tier) -> list[str]:
    wanted = [feature.removeprefix("+") for feature in tier.features.split(",") if feature]
    missing = [feature for feature in wanted if feature not in cpu_features()]
    return missing or ["amx-tile"] * ("amx-tile" in wanted and not _may_use_amx())


def available_tiers() -> list[Tier]:
    """Best first."""
    return [tier for tier in TIERS if _is_available(tier)]


def _is_available(tier: Tier) -> bool:
    return tier.architecture == platform.machine() and not missing_features(tier)


def choose_tier(name: str | None = None) -> Tier:
    """The named tier, or the one that TFLITE_ACCEL_ISA names, or the best."""
    require_supported_platform()
    name = name or os.environ.get(ISA_VARIABLE, "").strip().lower()
    named = [tier for tier in TIERS if name in ("", tier.name)]
    if chosen := next(filter(_is_available, named), None):
        return chosen
    problem = "needs instructions that this CPU lacks" if named else "is not a tier"
    available = ", ".join(tier.name for tier in available_tiers())
    raise ValueError(f"{ISA_VARIABLE}={name} {problem}; here it can be {available}.")


def reduced_tier(tier: Tier, float_format: str, features: Set[str] | None = None) -> Tier | None:
    """The tier with leave to compute in "fp16" or "bf16", if this CPU's or other features allow."""
    dot, feature, needed = _REDUCED_FLOATS[float_format]
    is_able = tier.is_arm and needed <= (cpu_features() if features is None else features)
    return with_reduced(tier, dot, feature) if is_able else None


@functools.cache
def cache_sizes() -> dict[str, int]:
    """A big core's share of the data caches, as arguments of Target. Linux may not know them."""
    cores = [_ROOT / f"sys/devices/system/cpu/cpu{n}" for n in sorted(os.sched_getaffinity(0))]
    biggest = max(cores, key=lambda core: _numbers(core / "cpu_capacity"))
    sizes = {}
    for folder in (biggest / "cache").glob("index*"):
        try:
            level, kind, size, sharers = (
                (folder / name).read_text().strip()
                for name in ("level", "type", "size", "shared_cpu_map")
            )
            share = (
                int(size.removesuffix("K")) * 1024 // int(sharers.replace(",", ""), 16).bit_count()
            )
        except (OSError, ValueError, ZeroDivisionError):
            continue
        if kind != "Instruction" and level in ("1", "2") and share:
            sizes[f"level{level}_bytes"] = share
    return sizes


def in_order() -> bool:
    """Whether there is no core but those that run their instructions in order."""
    return bool(cores := arm_cores()) and cores <= IN_ORDER_CORES


def usable_cores() -> int:
    """By affinity and cgroup quota. A part of a core is left out, as it would stall the rest."""
    return max(math.floor(min(len(os.sched_getaffinity(0)), math.inf, *_quotas())), 1)


def spare_bytes() -> int:
    """The memory that other processes could yet take, within this one's cgroup too."""
    try:
        free_kib = int((_ROOT / "proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])
    except (OSError, IndexError):
        return 0
    files = ("memory.max", "memory.current", "memory.limit_in_bytes", "memory.usage_in_bytes")
    return min([free_kib << 10, *(limit - used for limit, used in _cgroup_pairs(files))])


def _quotas() -> Iterator[float]:
    """In cores."""
    pairs = _cgroup_pairs(("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
    return (quota / period for quota, period in pairs)


def _cgroup_pairs(files: Sequence[str]) -> Iterator[list[int]]:
    """Of this process's cgroup and those above it, wherever the files give two positive numbers.
    Only those of one version of cgroups exist."""
    with contextlib.suppress(OSError):
        for line in (_ROOT / "proc/self/cgroup").read_bytes().splitlines():
            _, controllers, path = os.fsdecode(line).split(":", 2)
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                folder = _ROOT / "sys/fs/cgroup" / controllers / level
                pair = [number for name in files for number in _numbers(folder / name)]
                if len(pair) == 2 and min(pair) > 0:
                    yield pair


def _numbers(path: Path) -> list[int]:
    """None if the file is missing, or says "max"."""
    try:
        return [int(word) for word in path.read_text().split()]
    except (OSError, ValueError):
        return []
