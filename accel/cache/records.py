"""Store claims, plans and tuned choices in the cache, as pickles.

A plan's constants lie apart from it, in entries that are named by their content and are mapped
into memory. So plans, signatures and processes share one copy of the weights.
"""

import hashlib
import io
import pickle
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from ..graph.plan.format import Plan
from ..graph.plan.request import Request
from ..ops.compute.call import Variant
from ..ops.core.buffers import ALIGNMENT, SLACK, Array
from ..ops.core.elements import UINT8
from . import storage, toolchain

_PROTOCOL = 4  # Every supported Python reads it.
_OWN_ENTRY_BYTES = 1 << 15  # A plan's smaller constants share one entry. The size is an estimate.
_IN_MODEL = ""  # This takes the place of an entry's name if a constant lies in the model's file.

_weights: weakref.WeakValueDictionary[str, Array] = weakref.WeakValueDictionary()


class FoundPlan(NamedTuple):
    plan: Plan
    request: Request | None  # `CachedSubgraph._store` says which request this is.


class PlanParts(NamedTuple):
    """The keys of a stored plan's kernels and weights, and whether it needs worker threads."""

    kernels: set[str]
    weights: set[str]
    is_parallel: bool


class _StoredPlan(NamedTuple):
    plan: Plan  # It has keys in place of its kernels, and no constants.
    # Each is the name of an entry, an offset, a size in bytes and a register.
    constants: list[tuple[str, int, int, int]]
    libm_checksums: list[int]
    request: Request | None


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Store NumPy's scalars as Python's, since NumPy 1 cannot read those of NumPy 2."""
        if isinstance(value, np.generic):
            return type(value.item()), (value.item(),)
        return NotImplemented


def key(*parts: object) -> str:
    return toolchain.key(toolchain.DIGESTS.plans, *parts)


def read(key: str, kind: str = storage.PLAN) -> Any:
    content = storage.read(key, kind)
    return content and pickle.loads(content)


def write(key: str, record: object, kind: str = storage.PLAN) -> bool:
    content = io.BytesIO()
    _Pickler(content, _PROTOCOL).dump(record)
    is_written = storage.write(key, content.getvalue(), kind=kind)
    storage.trim(kind, content.tell())
    return is_written


def read_plan(
    key: str,
    model: Array,
    libm_checksums: list[int],
    load_kernels: Callable[[Iterable[Variant]], bool],
) -> FoundPlan | None:
    """Return a stored plan, or None if a part is missing or it was made with other libm tables.

    `model` holds the bytes of the model's file, in which some of the plan's constants may lie.
    """
    stored: _StoredPlan | None = read(key)
    if not (stored and stored.libm_checksums == libm_checksums):
        return None
    if not load_kernels(stored.plan.kernels):
        return None
    entries: dict[str, Array | None] = {_IN_MODEL: model}
    for name, offset, nbytes, register in stored.constants:
        if name not in entries:
            entries[name] = _mapped(name)
        if (entry := entries[name]) is None:
            return None
        stored.plan.constants.append((entry[offset : offset + nbytes], register))
    return FoundPlan(stored.plan, stored.request)


def request_of(key: str) -> Request | None:
    """Return the request that was stored with a plan."""
    stored: _StoredPlan | None = read(key)
    return stored.request if stored else None


def parts_of(key: str, libm_checksums: list[int]) -> PlanParts | None:
    """Return what a stored plan needs, or None if it is missing or has other libm tables."""
    stored: _StoredPlan | None = read(key)
    if not (stored and stored.libm_checksums == libm_checksums):
        return None
    weights = {name for name, *_ in stored.constants} - {_IN_MODEL}
    return PlanParts({*map(str, stored.plan.kernels)}, weights, stored.plan.is_parallel)


def write_plan(key: str, found: FoundPlan, model: Array, libm_checksums: list[int]) -> bool:
    """Store a plan and its constants, and return whether that worked."""
    plan, request = found
    constants = []
    small, large = [], []
    gathered = bytearray()  # The small constants lie here, one after another.
    for values, register in plan.constants:
        offset = values.ctypes.data - model.ctypes.data
        if 0 <= offset <= model.size - values.nbytes:
            constants.append((_IN_MODEL, offset, values.nbytes, register))
        elif values.nbytes >= _OWN_ENTRY_BYTES:
            large.append((values.reshape(-1).view(UINT8), register))
        else:
            small.append((len(gathered), values.nbytes, register))
            padding = -values.nbytes % ALIGNMENT
            gathered += values.tobytes() + bytes(padding + SLACK)
    # Each entry comes with the offset, the size and the register of every constant in it.
    entries: list[tuple[Any, list[tuple[int, int, int]]]] = [(gathered, small)] if small else []
    entries += ((content, [(0, content.size, register)]) for content, register in large)
    names = [hashlib.sha256(content).hexdigest()[:32] for content, _ in entries]
    contents = {name: content for name, (content, _) in zip(names, entries)}
    if not _write_weights(contents):
        return False
    for name, (_, members) in zip(names, entries):
        constants += ((name, *member) for member in members)
    kernels = {toolchain.kernel_key(kernel): register for kernel, register in plan.kernels.items()}
    stripped = plan.changed(kernels=kernels, constants=[])
    return write(key, _StoredPlan(stripped, constants, libm_checksums, request))


def _mapped(key: str) -> Array | None:
    """Return an entry of weights, which all the plans in this process map just once."""
    found = _weights.get(key)
    if found is None and (entry := storage.mapped(key, storage.WEIGHTS)):
        found = _weights[key] = np.frombuffer(entry, UINT8)
    return found


def _write_weights(contents: dict[str, Any]) -> bool:
    """Store the entries that the cache lacks, and return whether it now has them all."""
    missing = [name for name in contents if not storage.mapped(name, storage.WEIGHTS)]
    if not storage.has_room(sum(len(contents[name]) for name in missing)):
        return False
    is_written = all(
        storage.write(name, contents[name], bytes(SLACK), kind=storage.WEIGHTS) for name in missing
    )
    storage.trim(storage.WEIGHTS, sum(map(len, contents.values())))
    return is_written
