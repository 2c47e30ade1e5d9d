"""A node of a model's graph."""

from __future__ import annotations

from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import NamedTuple

from .tensor import Memo, Tensor


class Parameters(SimpleNamespace):
    """A node's options. They never change, and like nodes share them."""

    __hash__ = object.__hash__  # type: ignore[assignment]


@dataclass(eq=False, slots=True)
class Node:
    index: int
    name: str  # the builtin operator, such as CONV_2D
    version: int
    operands: list[Tensor | None]  # as the model lists them, with None for an absent one
    outputs: list[Tensor]
    options: Parameters = field(default_factory=Parameters)
    # (before, after) for height and width: a PAD that was absorbed into this node's window.
    border: tuple[tuple[int, int], ...] = ((0, 0), (0, 0))
    absorbed: tuple[int, ...] = ()  # the nodes that were absorbed into this one
    memo: Memo = field(default_factory=Memo)
    intermediates: tuple[Tensor, ...] = ()  # they hold no value, only scales for inner results
    inputs: list[Tensor] = field(init=False)  # the operands that are present

    def __post_init__(self) -> None:
        self.inputs = [tensor for tensor in self.operands if tensor is not None]

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    def optional(self, position: int) -> Tensor | None:
        return self.operands[position] if position < len(self.operands) else None

    def __str__(self) -> str:
        return f"node {self.index} ({self.name})"


class Body(NamedTuple):
    """Another subgraph, which a node calls."""

    nodes: list[Node]
    inputs: list[Tensor]
    outputs: list[Tensor]
