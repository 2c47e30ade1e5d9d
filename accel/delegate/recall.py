"""A subgraph's claim from the cache, and the means to read its nodes later if a plan needs them."""

from __future__ import annotations

import functools
from collections.abc import Set
from typing import TYPE_CHECKING, Any

from ..cache import records, storage, toolchain
from ..graph.plan.claim import Claim
from ..jit import loader
from ..ops.target.tiers import Target
from ..tflite import abi
from ..tflite.contexts import is_undelegated, prepare_functions, preview_partitions, using
from ..tflite.internals.origin import Origin
from . import libm_tables

if TYPE_CHECKING:
    from .choosing import Choice

# One runtime delegates anew at each resize, which must not wear out a memory card.
_MOST_SHAPES = 4
_MOST_BYTES = 4 << 20  # of the first values of variables, which a claim holds
_seen: dict[tuple[str, int], set[str]] = {}  # the keys that this process has had, by subgraph


class Recall:
    """Made while the delegate's Prepare runs. Without a `key` the cache has nothing for it."""

    def __init__(
        self, context: abi.Context, origin: Origin, in_loop: bool, ahead: bool, keeps_all: bool
    ) -> None:
        self._context, self.origin, self._in_loop = context, origin, in_loop
        self.functions = prepare_functions(context)
        self._kept = frozenset(range(context.tensors_size if keeps_all else 0))
        self._shapes: dict[int, tuple[int, ...]] = {}
        self.key, self._writes = "", False
        if is_undelegated(context) and (name := origin.name_of(context)):
            dims = (context.tensors[index].dims for index in range(context.tensors_size))
            self._shapes = {at: tuple(abi.read_array(each)) for at, each in enumerate(dims) if each}
            self.key = records.key(name, in_loop, keeps_all, self._shapes)
            if len(keys := _seen.setdefault(name, set())) < _MOST_SHAPES:
                keys.add(self.key)
            self._writes = ahead or (origin.is_file and self.key in keys)

    def may_write(self) -> bool:
        return (
            self._writes
            and _planning()[1]
            and self.origin.is_file_unchanged
            and storage.is_writable()
        )

    def claim(self) -> Claim | None:
        """The runtime's options, and its version, may have it partition the nodes otherwise."""
        claim: Claim | None = records.read(self.key) if self.key else None
        answers = claim.previews.items() if claim else ()
        holds = all(preview_partitions(self._context, asked) == was for asked, was in answers)
        if claim and claim.holding:
            store = loader.late_import("delegate.variable_memory")
            holds = holds and store.can_take(self._context, claim.holding)
        return claim if claim and holds and libm_tables.hold_here(claim) else None

    def remember(self, claim: Claim) -> None:
        """Unless the runtime keeps its variables, which can follow from the runtime's state."""
        values = claim.holding.values if claim.holding else {}
        is_persistent = values is not None and sum(map(len, values.values())) <= _MOST_BYTES
        if is_persistent and self.may_write():
            records.write(self.key, claim)

    def choice(self, target: Target, host: Target) -> Choice:
        given = self._context, self.origin, target, host, self._in_loop, self._kept
        return _planning()[0](*given)  # type: ignore[no-any-return]

    def choice_again(self, claim: Claim, target: Target, kept: Set[int]) -> Choice:
        """The one that made the claim. The runtime keeps the nodes that a delegate has replaced."""
        earlier = len(claim.sources), self._shapes
        with using(self._context, self.functions):
            given = self._context, self.origin, target, target, self._in_loop, self._kept | kept
            choice: Choice = _planning()[0](*given, earlier)
        if choice.select(claim.previews.__getitem__).accepted != claim.accepted:
            raise RuntimeError("the model has changed since its nodes were claimed")
        return choice


@functools.cache
def _planning() -> tuple[Any, bool]:
    """`Choice`, and whether it is of the version that the cache's keys are."""
    with loader.undisturbed():
        return loader.late_import("delegate.choosing").Choice, toolchain.is_unchanged()
