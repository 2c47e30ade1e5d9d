"""The machines that `compile --target` knows, and how one finds what was compiled for it."""

from __future__ import annotations

from typing import NamedTuple

from ..cache import storage, toolchain
from ..ops.target.cores import Core, MemorySystem
from ..ops.target.tiers import TIERS, Target, Tier
from ..system import host


class Board(NamedTuple):
    tier_name: str
    part: int  # Arm's number for its core
    level1_kib: int
    level2_kib: int  # one core's share
    features: frozenset[str] = frozenset()  # beyond its tier's, as `host` names them

    def tier(self, name: str | None = None) -> Tier:
        wanted = "aarch64", name or self.tier_name
        return next(tier for tier in TIERS if (tier.architecture, tier.name) == wanted)

    @property
    def core(self) -> Core:
        return Core(in_order=(host.ARM_LIMITED, self.part) in host.IN_ORDER_CORES)

    @property
    def memory(self) -> MemorySystem:
        return MemorySystem(self.level1_kib << 10, self.level2_kib << 10)


_FP16 = frozenset({"fphp", "asimdhp"})
BOARDS = {
    "pi3": Board("neon", 0xD03, 32, 128),
    "zero2": Board("neon", 0xD03, 32, 128),
    "pi4": Board("neon", 0xD08, 32, 256),
    "pi5": Board("dotprod", 0xD0B, 64, 512, _FP16),
    "graviton2": Board("dotprod", 0xD0C, 64, 1024, _FP16),
    "graviton3": Board("i8mm", 0xD40, 64, 1024, _FP16 | {"bf16"}),
    "graviton4": Board("i8mm", 0xD4F, 64, 2048, _FP16 | {"bf16"}),
}


def mark(name: str) -> None:
    """Say in the cache that it is for this board."""
    storage.write(_key(name), kind=storage.BOARD)


def hardware(tier: Tier) -> tuple[Core, MemorySystem]:
    """The one to plan for. It chooses among kernels, so a like board's comes before what this
    machine reports, if the cache was filled for one."""
    marked = [name for name in _alike(tier) if storage.read(_key(name), storage.BOARD) is not None]
    if marked:
        return BOARDS[marked[0]].core, BOARDS[marked[0]].memory
    return Core(in_order=host.in_order()), MemorySystem(**host.cache_sizes())


def advice(target: Target, hindrance: str) -> str:
    """For a process that lacks a kernel and cannot compile it."""
    flags = "".join(f" --target {name}" for name in _alike(target.tier)[:1])
    refusal = storage.refusal()
    state = f"cannot be read ({refusal})" if refusal else "lacks some, or has another version's"
    return (
        f"it needs kernels, but {hindrance}, and {storage.folder()} {state}. Where Numba and this "
        f"version are installed, run `tflite-accel compile MODEL{flags} --threads {target.threads}`"
        " with the program's options as -o and its input sizes as --shape, and copy the cache "
        "folder here"
    )


def _alike(tier: Tier) -> list[str]:
    """The boards whose kernels are this tier's, and first any with this machine's core."""
    if tier.architecture != "aarch64":
        return []
    best = tier.name if tier.is_arm else host.available_tiers()[0].name
    names = (name for name, board in BOARDS.items() if board.tier_name == best)
    cores = host.arm_cores()
    return sorted(names, key=lambda name: (host.ARM_LIMITED, BOARDS[name].part) not in cores)


def _key(name: str) -> str:
    return toolchain.key(toolchain.DIGESTS.plans, name)
