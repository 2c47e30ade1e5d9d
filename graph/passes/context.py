"""What the passes over one graph share besides the graph, and how they name a node in an error."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ...ops.core.errors import Unsupported
from ...ops.core.node import Node
from ...ops.core.tensor import Tensor
from ...ops.target.tiers import Target
from ..analysis.folding import Evaluate, FoldingBudget


class VariableUpdate(NamedTuple):
    """The value that a tensor of state must hold after the run, and the node that computes it."""

    variable: Tensor
    value: Tensor
    node: Node


@dataclass
class Context:
    target: Target
    # `evaluate` runs a node's kernels on the machine that plans, which need not be the target.
    evaluate: Evaluate
    budget: FoldingBudget
    # By a node's index, this names the algorithm that tuning chose for it.
    algorithms: Mapping[int, str] = field(default_factory=dict)
    in_loop: bool = False  # The graph is the body of a loop or a branch.
    # The `expand` pass collects the updates.
    updates: list[VariableUpdate] = field(default_factory=list)
    # The `precision` pass gives a target of its own to each node that works in 16 bits.
    node_targets: dict[Node, Target] = field(default_factory=dict)


class Blaming(NamedTuple):
    """A context manager that names a node in any error.

    It is a class because `contextlib.contextmanager` would slow down long graphs.
    """

    node: Node

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, Unsupported):
            raise Unsupported(f"{self.node} cannot run: {error}") from None
        if isinstance(error, MemoryError):
            raise MemoryError(f"{self.node} is out of memory: {error}") from None
