"""Plans and other records in the cache.

A plan's constants lie apart from it, in entries that are named by their content and are mapped.
So plans, signatures and processes share one copy of the weights.
"""

from __future__ import annotations

import hashlib
import io
import pickle
import weakref
from typing import Any

import numpy as np

from ..graph.plan.format import Plan
from ..jit import loader
from ..ops.core.buffers import ALIGNMENT, SLACK, Array
from ..ops.core.elements import UINT8
from . import storage, toolchain

_PROTOCOL = 4  # every supported Python reads it
_OWN_ENTRY_BYTES = 1 << 15  # smaller constants are gathered in one
_MOST_BYTES = storage.MAX_BYTES[storage.WEIGHTS] // 2
_IN_MODEL = ""

_weights: weakref.WeakValueDictionary[str, Array] = weakref.WeakValueDictionary()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """NumPy 1 cannot read the scalars of NumPy 2."""
        if isinstance(value, np.generic):
            return type(value.item()), (value.item(),)
        return NotImplemented


def key(*parts: object) -> str:
    return toolchain.key(toolchain.DIGESTS.plans, *parts)


def read(key: str) -> Any:
    content = storage.read(key, storage.PLAN)
    return content and pickle.loads(content)


def write(key: str, record: object) -> bool:
    _Pickler(content := io.BytesIO(), _PROTOCOL).dump(record)
    is_written = storage.write(key, content.getvalue(), kind=storage.PLAN)
    storage.trim(storage.PLAN)
    return is_written


def read_plan(key: str, model: Array, tables: object) -> Plan | None:
    """With its kernels loaded, or None if any part is missing, or if it was made with other
    `tables`. `model` is the file's content."""
    if not (record := read(key)):
        return None
    plan, places, its_tables, _ = record
    if its_tables != tables or not all(map(loader.is_at_hand, plan.kernels)):
        return None
    homes: dict[str, Any] = {_IN_MODEL: model}
    for home, offset, register in places:
        if home not in homes:
            homes[home] = _mapped(home)
        if homes[home] is None:
            return None
        plan.constants.append((homes[home][offset:], register))
    return plan  # type: ignore[no-any-return]


def request_of(key: str) -> object:
    """What a stored plan was made for, or None."""
    return (record := read(key)) and record[-1]


def write_plan(key: str, plan: Plan, model: Array, tables: object, request: object) -> bool:
    places, small, large, gathered = [], [], [], bytearray()
    for values, register in plan.constants:
        offset = values.ctypes.data - model.ctypes.data
        if 0 <= offset <= model.size - values.nbytes:
            places.append((_IN_MODEL, offset, register))
        elif values.nbytes >= _OWN_ENTRY_BYTES:
            large.append((values.reshape(-1).view(UINT8), register))
        else:
            small.append((len(gathered), register))
            gathered += values.tobytes() + bytes(-values.nbytes % ALIGNMENT + SLACK)
    if len(gathered) + sum(content.size for content, _ in large) > _MOST_BYTES:
        return False
    groups = [(gathered, small)] if small else []
    for content, users in (*groups, *((content, [(0, register)]) for content, register in large)):
        if not (home := _write_weights(content)):
            return False
        places += ((home, offset, register) for offset, register in users)
    storage.trim(storage.WEIGHTS)
    kernels: Any = {loader.cache_key(name): register for name, register in plan.kernels.items()}
    return write(key, (plan.changed(kernels=kernels, constants=[]), places, tables, request))


def _mapped(key: str) -> Array | None:
    if (found := _weights.get(key)) is None and (entry := storage.mapped(key, storage.WEIGHTS)):
        found = _weights[key] = np.frombuffer(entry, UINT8)
    return found


def _write_weights(content: Any) -> str | None:
    key = hashlib.sha256(content).hexdigest()[:32]
    is_there = storage.mapped(key, storage.WEIGHTS)
    return (
        key if is_there or storage.write(key, content, bytes(SLACK), kind=storage.WEIGHTS) else None
    )
