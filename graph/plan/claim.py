"""What was decided about a subgraph, as plain data that the cache can keep."""

from __future__ import annotations

from collections.abc import Set
from typing import Any, NamedTuple


class NodeInfo(NamedTuple):
    """What reports say of a node: the fields of `SourceNode`."""

    number: int
    name: str
    output: str
    producers: tuple[int, ...]

    def __str__(self) -> str:
        return f"node {self.number} ({self.name})"


class NodeSubset(NamedTuple):
    """A partition as the runtime describes it, by the indices of nodes and tensors."""

    nodes: tuple[int, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class PartitionIO(NamedTuple):
    """Those of a piece's tensors that its plans bind. The outputs include any inner tensors that
    are kept for the program to read."""

    inputs: tuple[int, ...]
    value_inputs: tuple[int, ...]  # the inputs whose values decide some shape
    outputs: tuple[int, ...]


class ResourceVariables(NamedTuple):
    """A model's resource variables, as one subgraph uses them."""

    initializer: int  # the number of the subgraph that gives them their first values
    values: dict[tuple[bytes, bytes], bytes] | None  # by name; None if the runtime keeps them
    handles: tuple[int, ...]  # the tensors that name them
    initial_handles: tuple[int, ...]  # and those in the initializer


class Claim(NamedTuple):
    sources: dict[int, NodeInfo]
    accepted: tuple[int, ...]
    declined: dict[int, str]  # with the reasons
    inlined: set[int]  # the numbers of the subgraphs that the accepted nodes call
    loop_bodies: list[int]  # and of those that run inside a loop
    previews: dict[tuple[int, ...], list[NodeSubset]]  # what the runtime was asked, and answered
    io: dict[NodeSubset, PartitionIO]  # filled in as partitions are made
    holding: ResourceVariables | None
    producers: dict[int, int]  # the node that writes each tensor
    tables: dict[Any, int]  # what the accepted nodes take from the C library, as `libm` records it
    libm: tuple[object, ...] = ()  # which library that was
    outputs: Set[int] = frozenset()  # the subgraph's own
    cleared: tuple[int, ...] = ()  # the inputs that start as zeros

    @property
    def replaced(self) -> set[int]:
        """The subgraphs that this one no longer runs."""
        if self.holding and self.holding.values is not None:
            return self.inlined | {self.holding.initializer}
        return self.inlined

    def declining(self, reason: str) -> Claim:
        """Every node."""
        holding = self.holding and self.holding._replace(values=None)
        declined = dict.fromkeys(self.sources, reason)
        return self._replace(accepted=(), declined=declined, inlined=set(), holding=holding)
