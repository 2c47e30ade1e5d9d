"""What a cache folder serves, and whether the entries for that are really there.

An entry's key tells nothing of its model. So `tflite-accel compile` stores a record of each start
that it has prepared, with the keys that the start will read. No start reads a record, and a record
is believed only as far as its entries are found.
"""

from __future__ import annotations

import collections
import functools
import json
from collections.abc import Iterable
from typing import NamedTuple

from . import records, storage, toolchain

A_KERNEL = "a kernel"  # `Search` names this only if the claim, plans and weights are all there.
_ELF_MACHINE = slice(18, 20)  # This is `e_machine` in a library's header.
_ARCHITECTURES = {62: "x86_64", 183: "aarch64"}


class Needs(NamedTuple):
    """The keys of what a warm start reads for one subgraph. Its plans name the other entries."""

    claim: str  # It is empty if the subgraph cannot be cached.
    plans: list[str]
    executor: list[str]  # Any plan needs these kernels.
    parallel_executor: list[str]  # A plan that shares its work among threads needs these.


class Start(NamedTuple):
    """A model on one machine, with one count of threads and one set of options and shapes."""

    model: str
    sha256: str
    board: str | None
    cpu: str | None  # This names the compiling machine, if that is what the start is for.
    threads: int
    options: dict[str, str]
    signature: str | None
    shapes: dict[str, list[int]]


def note(start: Start, needs: Iterable[Needs]) -> None:
    """Store the record of a start. It is JSON, so that another version can tell whose it is."""
    record = json.dumps([toolchain.DIGESTS.plans, start, [*needs]]).encode()
    storage.write(records.key(json.dumps(start[1:], sort_keys=True)), record, kind=storage.CONTENTS)
    storage.trim(storage.CONTENTS)


def noted() -> tuple[list[tuple[Start, list[Needs]]], int]:
    """Return this version's records, and the number that other versions have left."""
    found, others = [], 0
    for path in storage.paths(storage.CONTENTS):
        if content := storage.read(path.stem, storage.CONTENTS):
            version, *record = json.loads(content)
            if version == toolchain.DIGESTS.plans:
                start, needs = record
                found.append((Start(*start), [Needs(*each) for each in needs]))
            else:
                others += 1
    return found, others


def kernel_counts() -> dict[str, int]:
    """Return the number of kernels for each architecture."""
    libraries = filter(None, (storage.read(path.stem) for path in storage.paths(storage.KERNEL)))
    machines = (int.from_bytes(library[_ELF_MACHINE], "little") for library in libraries)
    return collections.Counter(_ARCHITECTURES.get(machine, "unknown") for machine in machines)


class Search:
    """Looks for entries in the cache. Each kernel and weight is read whole, but only once."""

    def __init__(self) -> None:
        self._is_intact = functools.cache(storage.is_intact)

    def missing(self, subgraphs: Iterable[Needs]) -> str:
        """Return the first kind of entry that is absent or damaged, or else an empty string."""
        return next(filter(None, map(self._missing, subgraphs)), "")

    def _missing(self, needs: Needs) -> str:
        claim = needs.claim and records.read(needs.claim)
        if not claim:
            return "the model's list of delegated nodes"
        kernels, weights = set(needs.executor if claim.accepted else ()), set()
        for key in needs.plans:
            if not (parts := records.parts_of(key, [*claim.libm_calls.values()])):
                return "a plan"
            kernels.update(parts.kernels, needs.parallel_executor if parts.is_parallel else ())
            weights.update(parts.weights)
        if not all(self._is_intact(key, storage.WEIGHTS) for key in weights):
            return "weights"
        return "" if all(self._is_intact(key, storage.KERNEL) for key in kernels) else A_KERNEL
