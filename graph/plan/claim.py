"""A claim says which nodes of a subgraph the delegate runs, and in which partitions.

It is plain data that the cache stores, so a warm start needs neither the nodes nor the operators.
Nodes and tensors go by their indices in the subgraph.
"""

from collections.abc import Callable, Hashable, Mapping, Set
from typing import NamedTuple


class NodeInfo(NamedTuple):
    """What reports say of a node. These are the fields of the public `SourceNode`."""

    number: int
    name: str
    output: str
    producers: tuple[int, ...]

    def __str__(self) -> str:
        return f"node {self.number} ({self.name})"


class NodeSubset(NamedTuple):
    """A partition as the runtime describes it."""

    nodes: tuple[int, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


# A Preview returns the partitions that the runtime would make if the delegate claimed some nodes.
Preview = Callable[[tuple[int, ...]], list[NodeSubset]]


class PartitionIO(NamedTuple):
    """The tensors that a partition's plans read and write.

    Unlike a NodeSubset's, the inputs leave out constants, and the outputs include any inner tensors
    that are kept for the program to read.
    """

    inputs: tuple[int, ...]
    value_inputs: tuple[int, ...]  # The values of these inputs decide some shape.
    outputs: tuple[int, ...]


class ResourceVariables(NamedTuple):
    """A model's resource variables, as one subgraph uses them."""

    initializer: int  # This subgraph gives them their first values.
    # These are the first values, by container and name, or None if the runtime keeps the variables.
    values: dict[tuple[bytes, bytes], bytes] | None
    handles: tuple[int, ...]  # These tensors name the variables in this subgraph.
    initializer_handles: tuple[int, ...]


class Claim(NamedTuple):
    nodes: dict[int, NodeInfo]
    producers: dict[int, int]  # This gives the node that writes each tensor.
    loop_bodies: list[int]  # These subgraphs are called from inside a loop.
    variables: ResourceVariables | None
    accepted: tuple[int, ...]
    declined: dict[int, str]  # This gives the reason for each node.
    # These are the sets of nodes that the runtime was asked to partition, with its answers.
    previews: dict[tuple[int, ...], list[NodeSubset]]
    io: dict[NodeSubset, PartitionIO]
    inlined: Set[int] = frozenset()  # The accepted nodes call these subgraphs.
    outputs: Set[int] = frozenset()  # These are the outputs of the whole subgraph.
    cleared: tuple[int, ...] = ()  # These inputs hold indices, and so must start as zeros.
    # If set, the claim follows from the model alone, and not from the interpreter's history.
    is_reusable: bool = False
    # These are the tables that were taken from the C library, and which library that was.
    libm_calls: Mapping[tuple[Hashable, ...], int] = {}
    libm_identity: tuple[object, ...] = ()

    @property
    def subsets(self) -> list[NodeSubset]:
        """The partitions that the accepted nodes make."""
        return self.previews[self.accepted] if self.accepted else []

    @property
    def replaced_subgraphs(self) -> Set[int]:
        """The subgraphs that the runtime no longer runs for this one."""
        if self.variables and self.variables.values is not None:
            return {*self.inlined, self.variables.initializer}
        return self.inlined

    def declining_all(self, reason: str) -> "Claim":
        """Return the claim that leaves every node to the runtime."""
        return self._replace(
            accepted=(),
            declined=dict.fromkeys(self.nodes, reason),
            inlined=frozenset(),
            variables=self.variables and self.variables._replace(values=None),
            is_reusable=False,
        )
