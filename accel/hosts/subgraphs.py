"""What `install` knows of one interpreter's subgraphs, from the delegate's claims on them."""

from __future__ import annotations

import ctypes
import functools
import re
import weakref

from ..delegate.partition import Partition, held_partitions
from ..delegate.state import DelegateState
from ..delegate.subgraph import Subgraph
from ..tflite.internals.origin import Origin

# Operators that may remember something between runs. Only custom ones have lower-case letters.
_STATEFUL = re.compile("VAR|CALL_ONCE|LSTM|RNN|SVDF|HASHTABLE|RANDOM|MULTINOMIAL|RNG|[a-z]")
_is_stateful = functools.lru_cache(maxsize=256)(_STATEFUL.search)


class Subgraphs:
    """Watches a delegate from before it is applied. The delegate must serve one interpreter."""

    def __init__(self, state: DelegateState) -> None:
        self.policy = state.policy
        state.on_offer, state.on_claim = self._number, self._note
        self.has_state = False
        self._origin: Origin | None = None  # The first origin knows the file as it was loaded.
        # `_numbers` maps a context's address to its subgraph's number, since the runtime delegates
        # subgraphs in order. It may delegate one again, and `_latest` has the newest by number.
        self._numbers: dict[int, int] = {}
        self._latest: dict[int, weakref.ref[Subgraph]] = {}

    def __len__(self) -> int:
        return len(self._numbers)

    def _number(self, address: int) -> None:
        self._numbers.setdefault(address, len(self._numbers))

    def _note(self, subgraph: Subgraph) -> None:
        self._latest[self._numbers[ctypes.addressof(subgraph.context)]] = weakref.ref(subgraph)
        if self._origin is None and subgraph.origin.is_file:
            self._origin = subgraph.origin
        names = {node.name for node in subgraph.claim.nodes.values()}
        self.has_state |= any(map(_is_stateful, names))

    @property
    def is_file_unchanged(self) -> bool:
        return self._origin is None or self._origin.is_file_unchanged

    def save_runs(self, most_bytes: int) -> None:
        """Have each partition copy its inputs and state as it runs, if they fit `most_bytes`."""
        self.policy.save_limit = most_bytes
        for subgraph in filter(None, [reference() for reference in self._latest.values()]):
            for partition in held_partitions(subgraph):
                partition.follow_policy()

    def partition_of(self, number: int, index: int) -> Partition | None:
        """Return the partition that computes a tensor, unless that is an output of the subgraph."""
        subgraph = reference() if (reference := self._latest.get(number)) else None
        if subgraph is None or index in subgraph.claim.outputs:
            return None
        node = subgraph.claim.producers.get(index)
        return next((p for p in held_partitions(subgraph) if node in p.subset.nodes), None)
