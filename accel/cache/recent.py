"""The models that this process has loaded lately, with their claims and plans.

A program may make an interpreter for each request. All but the first then find their claims and
plans here, with the weights packed and the kernels linked.

A model is held as bytes that cannot change: a copy of the program's, or our mapping of the file's
snapshot. The next model is compared with those. A held plan's constants point into them, and never
into an interpreter's memory.

There is no lock, which a fork could leave held. Each change is one operation on a dict, and two
threads that race only do the same work twice.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from ..graph.plan.claim import Claim
from ..graph.plan.request import InputSpec, Request
from ..ops.core.buffers import ALIGNMENT, SLACK, Array, allocate
from ..ops.core.elements import UINT8
from ..ops.target.tiers import Target
from ..system import host
from ..tflite.abi import libc
from . import storage
from .records import FoundPlan
from .stamps import Stamp

# These limits are estimates. Most programs load a model once, so little is held for such models.
MAX_MODELS = 16
_LOADED_ONCE_BYTES = 64 << 20
_RELOADED_BYTES = 256 << 20
_SPARE_SHARE = 8  # Neither limit exceeds the spare memory over this.
_LEAST_SPARE_BYTES = 128 << 20  # A sandbox may hide how much is spare.
# If the latest model has come back, it may take some times its size, and a larger share.
_LATEST_FACTOR, _LATEST_SPARE_SHARE = 4, 3
_MAX_PLANS = 32  # This many are held for a partition.
_MAX_SPARE_LEASES = 8  # This many are held for a model.
_MAX_DROPPED = 256
# Python takes about this much for a claim's node, and for each number in a plan once it is linked.
_NODE_BYTES, _WORD_BYTES = 1024, 48
_COMPARED_FIRST = 64  # Constants are compared only if they start with the same bytes.


HeldPlans = dict[tuple[InputSpec, ...], FoundPlan]  # They go by the request that each was made for.


class RecentModel:
    """`place` is the cache's folder and whether it is a file, since those decide what is stored."""

    def __init__(self, digest: str, content: Array, place: Hashable) -> None:
        self.digest = digest
        self.content = content
        self.address: int = content.ctypes.data
        self.place = place
        self.stamp: Stamp = ()  # A file with this stamp has the model's bytes.
        self.is_reloaded = digest in _dropped
        self.last_use = next(_uses)
        self.nbytes = content.size
        self.claims: dict[str, Claim] = {}
        self.signature_subgraphs: set[int] = set()  # It is empty until they have been read.
        self.targets: dict[Hashable, Target] = {}  # They go by the options and the threads.
        # `delegate/leases.py` describes these.
        self.spare_leases: collections.deque[Any] = collections.deque(maxlen=_MAX_SPARE_LEASES)
        self._plans: dict[Hashable, HeldPlans] = {}
        self._constants: dict[tuple[int, bytes], Array] = {}

    def equals(self, address: int, nbytes: int) -> bool:
        return nbytes == self.content.size and _are_equal(self.address, address, nbytes)

    def hold_claim(self, key: str, claim: Claim) -> None:
        if self._is_held and key not in self.claims:
            values = claim.variables and claim.variables.values
            self.claims[key] = claim
            self.nbytes += _NODE_BYTES * len(claim.nodes) + sum(map(len, (values or {}).values()))
            _trim()

    def plans(self, partition: Hashable) -> HeldPlans:
        return self._plans.get(partition, {})

    def hold_plan(
        self, partition: Hashable, request: Request, found: FoundPlan, loaded: Array
    ) -> FoundPlan:
        """Hold a plan if there is room, and return the one to use in its place.

        `loaded` is the model in the memory of the interpreter that has made the plan.
        """
        plans = self.plans(partition)
        if held := plans.get(tuple(request)):
            return held
        if self._is_held and len(plans) < _MAX_PLANS:
            plan, start = found.plan, loaded.ctypes.data
            constants = [(self._held(values, start), at) for values, at in plan.constants]
            found = found._replace(plan=plan.changed(constants=constants))
            self._plans.setdefault(partition, {})[tuple(request)] = found
            self.nbytes += _WORD_BYTES * (len(plan.code) + len(plan.registers) + len(plan.tasks))
            _trim()
        return found

    @property
    def _is_held(self) -> bool:
        return self in _models

    def drop(self) -> None:
        """Free the claims and plans, though a live interpreter may still refer to this object."""
        _models.pop(self, None)
        self.claims, self._plans, self._constants = {}, {}, {}
        self.spare_leases.clear()
        self.spare_leases = collections.deque(maxlen=0)  # Live leases know only the old one.

    def _held(self, values: Array, loaded_address: int) -> Array:
        """Return a constant in memory that outlives the interpreter, and that plans share."""
        offset = values.ctypes.data - loaded_address
        if 0 <= offset <= self.content.size - values.nbytes:
            return self.content[offset : offset + values.nbytes]
        values = values.reshape(-1).view(UINT8)
        key = values.size, values[:_COMPARED_FIRST].tobytes()
        earlier = self._constants.get(key)
        if earlier is not None and _are_equal(earlier.ctypes.data, values.ctypes.data, values.size):
            return earlier
        if not _is_our_buffer(values):  # The runtime copies unaligned constants out of the model.
            values, original = allocate(values.size), values
            values[:] = original
        self._constants[key] = values
        self.nbytes += values.size
        return values


_models: dict[RecentModel, None] = {}
_dropped: dict[str, None] = {}  # These are the digests of models that were held, the oldest first.
_uses = itertools.count()


def find(address: int, nbytes: int, place: Hashable) -> RecentModel | None:
    """Return the model that has these bytes."""
    return _reload(place, lambda model: model.equals(address, nbytes))


def find_stamped(stamp: Stamp, place: Hashable) -> RecentModel | None:
    return _reload(place, lambda model: model.stamp == stamp)


def find_digest(digest: str, place: Hashable) -> RecentModel | None:
    return _reload(place, lambda model: model.digest == digest)


def _reload(place: Hashable, is_wanted: Callable[[RecentModel], bool]) -> RecentModel | None:
    for model in reversed([*_models]):
        if model.place == place and is_wanted(model):
            model.is_reloaded, model.last_use = True, next(_uses)
            return model
    return None


def add(
    digest: str, content: Array, place: Hashable, must_copy: bool = False
) -> RecentModel | None:
    """Start to hold a model, unless it is too large. Bytes that may change need `must_copy`."""
    is_reloaded = digest in _dropped
    if not MAX_MODELS or content.size > _room(content.size if is_reloaded else 0)[is_reloaded]:
        _note_dropped(digest)
        return None
    if must_copy:
        content, original = allocate(content.size), content
        content[:] = original
    model = RecentModel(digest, content, place)
    _models[model] = None
    _trim()
    return model if model in _models else None


def clear() -> None:
    for model in [*_models]:
        model.drop()


def _is_our_buffer(values: Array) -> bool:
    """Whether an array keeps its memory alive, and is aligned and followed by SLACK."""
    block, start = values, values.ctypes.data
    while isinstance(block.base, np.ndarray):
        block = block.base
    is_ours = block.flags.owndata or storage.is_mapping(block.base)
    has_slack = start + values.size + SLACK <= block.ctypes.data + block.nbytes
    return bool(is_ours and has_slack and start % ALIGNMENT == 0)


def _are_equal(first: int, second: int, nbytes: int) -> bool:
    return first == second or not libc.memcmp(first, second, nbytes)


def _room(latest_bytes: int) -> dict[bool, int]:
    """Return the bytes for models, by `is_reloaded`. `latest_bytes` is 0 unless it came back."""
    spare = _spare_bytes()
    for_latest = min(_LATEST_FACTOR * latest_bytes, spare // _LATEST_SPARE_SHARE)
    return {
        False: min(_LOADED_ONCE_BYTES, spare // _SPARE_SHARE),
        True: max(min(_RELOADED_BYTES, spare // _SPARE_SHARE), for_latest),
    }


def _trim() -> None:
    """Drop the models that do not fit, from those that were loaded longest ago."""
    models = sorted([*_models], key=lambda model: -model.last_use)
    room = _room(sum(model.content.size for model in models[:1] if model.is_reloaded))
    for number, model in enumerate(models):
        if number < MAX_MODELS and model.nbytes <= room[model.is_reloaded]:
            room[model.is_reloaded] -= model.nbytes
        else:
            model.drop()
            _note_dropped(model.digest)


def _note_dropped(digest: str) -> None:
    _dropped[digest] = None
    for oldest in [*_dropped][:-_MAX_DROPPED]:
        _dropped.pop(oldest, None)


@functools.cache
def _spare_bytes() -> int:
    return max(host.spare_bytes(), _LEAST_SPARE_BYTES)
