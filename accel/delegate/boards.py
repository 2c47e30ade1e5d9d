"""The boards that `compile --target` knows, and the Target for a board or for this machine.

Compiling for a board leaves a mark in the cache. A machine that finds the mark of a board like
itself plans as that board, and so asks for the very kernels that were compiled.
"""

import os
from collections.abc import Iterator
from typing import NamedTuple

from ..cache import storage, toolchain
from ..ops.target import cores
from ..ops.target.cores import Core, MemorySystem
from ..ops.target.tiers import TIERS, Target, Tier
from ..system import host

ALGORITHM_VARIABLE = "TFLITE_ACCEL_ALGORITHM"  # This is for tests and benchmarks, not for users.
# Programs ask for up to this many threads whatever the machine has, so each count gets its plans.
COMMON_THREADS = 4
_MOST_THREADS = 64


class Board(NamedTuple):
    core: Core
    memory: MemorySystem
    # These are the CPU features beyond its tier's, as `host` names them.
    features: frozenset[str] = frozenset()
    most_threads: int = COMMON_THREADS  # `compile` plans for no more, unless it is told to.

    def tier(self, name: str | None = None) -> Tier:
        wanted = "aarch64", name or self.core.tier
        return next(tier for tier in TIERS if (tier.architecture, tier.name) == wanted)


_KIB, _MIB = 1 << 10, 1 << 20
_FP16 = frozenset({"fphp", "asimdhp"})
_BF16 = _FP16 | {"bf16"}
# The rates are published bandwidths over each board's clock: 2.1 GB/s at 1.4 GHz for a Pi 3, 3.6 at
# 1.8 for a Pi 4, and 8 at 2.4 for a Pi 5. The Gravitons' are estimates for four cores.
_PI3 = MemorySystem(
    32 * _KIB, 128 * _KIB, 4, 0, dram_bytes_per_cycle=1.5, fetched_bytes_per_cycle=8
)
_PI4 = _PI3._replace(level2_bytes=256 * _KIB, dram_bytes_per_cycle=2)
_PI5 = MemorySystem(64 * _KIB, 512 * _KIB, 1, 2 * _MIB, dram_bytes_per_cycle=3.3)
_GRAVITON = MemorySystem(
    64 * _KIB, _MIB, 1, 8 * _MIB, dram_bytes_per_cycle=23, fetched_bytes_per_cycle=32
)
_GRAVITON2 = _GRAVITON._replace(fetched_bytes_per_cycle=16)
_GRAVITON4 = _GRAVITON._replace(level2_bytes=2 * _MIB)
BOARDS = {
    "pi3": Board(cores.CORTEX_A53, _PI3),
    "zero2": Board(cores.CORTEX_A53, _PI3),
    "pi4": Board(cores.CORTEX_A72, _PI4),
    "pi5": Board(cores.CORTEX_A76, _PI5, _FP16),
    "graviton2": Board(cores.NEOVERSE_N1, _GRAVITON2, _FP16, _MOST_THREADS),
    "graviton3": Board(cores.NEOVERSE_V1, _GRAVITON, _BF16, _MOST_THREADS),
    "graviton4": Board(cores.NEOVERSE_V2, _GRAVITON4, _BF16, _MOST_THREADS),
    "graviton5": Board(cores.NEOVERSE_V3, _GRAVITON4, _BF16, _MOST_THREADS),
}


def make_target(
    tier: Tier,
    threads: int = 1,
    fuse: bool = True,
    fast_math: bool | None = None,
    board: Board | None = None,
) -> Target:
    """Return the Target for a board, or else for this machine."""
    core, memory = (board.core, board.memory) if board else hardware(tier)
    return Target(tier, threads, core, memory, fuse, fast_math, _forced_algorithm())


def thread_counts(board: Board | None = None) -> list[int]:
    """Return the counts that `compile` plans for by default, on a board or on this machine.

    Any other count up to the number of cores is less than twice one of them.
    """
    most = board.most_threads if board else min(os.cpu_count() or 1, _MOST_THREADS)
    powers = (1 << exponent for exponent in range(most.bit_length()))
    return sorted({*range(1, COMMON_THREADS + 1), *powers, most})


def substitute_counts(asked: int, board: Board | None = None) -> Iterator[int]:
    """Yield a count of threads, and then the smaller ones whose plans may serve in its place.

    They keep over half of the cores busy. On fewer, XNNPACK would often be faster.
    """
    yield asked
    cores = board.most_threads if board else host.usable_cores()
    yield from range(asked - 1, min(asked, cores) // 2, -1)


def _forced_algorithm() -> str:
    name = os.environ.get(ALGORITHM_VARIABLE, "").strip().lower()
    if name and name not in (names := algorithm_names()):
        raise ValueError(
            f"{ALGORITHM_VARIABLE}={name} is not an algorithm; it can be {', '.join(names)}."
        )
    return name


def algorithm_names() -> list[str]:
    """Return the names that can be forced. The imports are here to keep them off a warm start."""
    from ..ops.compute.conv.algorithms import CONV_ALGORITHMS
    from ..ops.compute.depthwise.algorithms import DEPTHWISE_ALGORITHMS
    from ..ops.compute.gemm.algorithms import GEMM_ALGORITHMS

    tables = CONV_ALGORITHMS, DEPTHWISE_ALGORITHMS, GEMM_ALGORITHMS
    return sorted({entry.name for table in tables for entry in table})


def mark(name: str) -> None:
    """Record in the cache that it was filled for this board."""
    storage.write(_key(name), kind=storage.BOARD)


def stand_in(name: str) -> str | None:
    """Return the board whose mark that board would follow in this cache, as `hardware` does."""
    core = BOARDS[name].core
    alike = [other for other, board in BOARDS.items() if board.core.tier == core.tier]
    alike.sort(key=lambda other: BOARDS[other].core.part != core.part)
    return next((n for n in alike if storage.read(_key(n), storage.BOARD) is not None), None)


def hardware(tier: Tier) -> tuple[Core, MemorySystem]:
    """Return the core and the memory system to plan for.

    They affect which kernels a plan calls. So if the cache was filled for a matching board, that
    board's records take precedence over what this machine reports.
    """
    matching = _matching_boards(tier)
    marked = [name for name in matching if storage.read(_key(name), storage.BOARD) is not None]
    if marked:
        return BOARDS[marked[0]].core, BOARDS[marked[0]].memory
    # Linux says nothing of bandwidth, nor of how much level 3 cache other programs leave us. So
    # those are taken from the board that is most like this machine.
    memory = BOARDS[matching[0]].memory if matching else MemorySystem()
    return _host_core(), memory._replace(**host.cache_sizes())


def _host_core() -> Core:
    """Return the record of this machine's core. Among big and little cores, it is a big one's."""
    present, in_order = host.arm_cores(), host.in_order()
    for core in cores.ARM_CORES:
        if (host.ARM_LIMITED, core.part) in present and core.in_order == in_order:
            return core
    return cores.UNKNOWN_CORE._replace(in_order=in_order)


def advice(target: Target, reason: str) -> str:
    """Return the message for a process that lacks a kernel, and cannot compile it for `reason`."""
    flags = "".join(f" --target {name}" for name in _matching_boards(target.tier)[:1])
    refusal = storage.refusal()
    state = f"cannot be read ({refusal})" if refusal else "lacks some for this version"
    return (
        f"it needs kernels, but {reason}, and {storage.folder()} {state}. On a machine with "
        f"Numba and this version, run `tflite-accel compile MODEL{flags}` with the program's "
        "options as -o and its input sizes as --shape, and copy the cache folder here"
    )


def _matching_boards(tier: Tier) -> list[str]:
    """Return the boards that run this tier's kernels. Any with this machine's core come first."""
    if tier.architecture != "aarch64":
        return []
    # The portable tier runs on any board, so this machine's best tier tells which it is like.
    best = tier.name if tier.is_arm else host.available_tiers()[0].name
    names = (name for name, board in BOARDS.items() if board.core.tier == best)
    present = host.arm_cores()
    return sorted(names, key=lambda name: (host.ARM_LIMITED, BOARDS[name].core.part) not in present)


def _key(name: str) -> str:
    return toolchain.key(toolchain.DIGESTS.plans, name)
