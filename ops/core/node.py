"""A node of a model's graph."""

from __future__ import annotations

from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import NamedTuple

from .tensor import Memo, Tensor


class Parameters(SimpleNamespace):
    """A node's options. They never change, so nodes with equal options share one object."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def updated(self, **changes: object) -> Parameters:
        """Return a copy in which these options are added or replaced."""
        return Parameters(**vars(self) | changes)


@dataclass(eq=False, slots=True)
class Node:
    index: int
    name: str  # This names the builtin operator, such as CONV_2D.
    version: int
    operands: list[Tensor | None]  # They are in the model's order, with None for an absent one.
    outputs: list[Tensor]
    options: Parameters = field(default_factory=Parameters)
    # The border is what an absorbed PAD adds around the first input, as (before, after) for the
    # height and the width. For a convolution it is more zero padding. For a pool it holds
    # `options.fill` and, unlike SAME padding, takes part in each maximum and average.
    border: tuple[tuple[int, int], ...] = ((0, 0), (0, 0))
    absorbed: tuple[int, ...] = ()  # These are the indices of nodes that were merged into it.
    memo: Memo = field(default_factory=Memo)
    intermediates: tuple[Tensor, ...] = ()  # They hold no value, only scales for inner results.
    inputs: list[Tensor] = field(init=False)  # These are the operands that are present.

    def __post_init__(self) -> None:
        self.inputs = [tensor for tensor in self.operands if tensor is not None]

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    def optional(self, position: int) -> Tensor | None:
        """Return the operand at that position, or None if the model leaves it out."""
        return self.operands[position] if position < len(self.operands) else None

    def __str__(self) -> str:
        return f"node {self.index} ({self.name})"


class Body(NamedTuple):
    """A subgraph that a node calls, such as the body of a WHILE."""

    nodes: list[Node]
    inputs: list[Tensor]
    outputs: list[Tensor]
