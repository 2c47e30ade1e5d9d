"""The schedule that step passes work on: steps in execution order, and which tensors alias."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from ...ops.compute.step import Step
from ...ops.core.algebra import Size
from ...ops.core.tensor import Persistent, Tensor
from ...ops.target.tiers import Target


class Aliases:
    """The tensors that lie inside others. A tensor that lies inside no other owns its bytes."""

    def __init__(self) -> None:
        self._parents: dict[Tensor, tuple[Tensor, Size]] = {}

    def put(self, inner: Tensor, outer: Tensor, offset: Size = 0) -> None:
        """Place one tensor inside another, at an offset in bytes."""
        self._parents[inner] = outer, offset

    def resolve(self, tensor: Tensor) -> tuple[Tensor, Size]:
        """Return the tensor that owns this one's bytes, and the offset into it."""
        path = []
        while tensor in self._parents:
            path.append(tensor)
            tensor = self._parents[tensor][0]
        offset: Size = 0
        for child in reversed(path):  # Compress the path, or long chains would take quadratic time.
            offset += self._parents[child][1]
            self._parents[child] = tensor, offset
        return tensor, offset

    def owner(self, tensor: Tensor) -> Tensor:
        return self.resolve(tensor)[0] if tensor in self._parents else tensor

    def sharing(self) -> set[Tensor]:
        """Return the tensors that lie inside another, or that have another inside them."""
        return {*self._parents, *(parent for parent, _ in self._parents.values())}


@dataclass(eq=False)
class Schedule:
    """The steps of a partition, or of one loop's body."""

    steps: list[Step]
    target: Target
    aliases: Aliases  # A partition and all its loops share one set of aliases.
    inputs: Collection[Tensor]  # The inputs hold values before the first step, as constants do.
    outputs: Collection[Tensor]  # The outputs must hold values after the last step.
    # The runtime, or the schedule around a loop, has already chosen where these tensors lie.
    external: set[Tensor]
    # No padding follows these tensors, so a kernel must not load past their ends.
    without_slack: set[Tensor]

    def may_place(self, tensor: Tensor) -> bool:
        """Whether this schedule chooses where the tensor lies, in the arena or inside another."""
        is_persistent = isinstance(tensor.state, Persistent)
        return not (tensor in self.external or tensor.is_known or is_persistent)

    def touched(self, step: Step) -> list[Tensor]:
        """Return the owner of each tensor that the step reads or writes."""
        return [self.aliases.owner(tensor) for tensor in (*step.reads(), *step.outputs)]

    def count_touches(self, once_per_step: bool = False) -> Counter[Tensor]:
        """Count the reads and writes of each owner's bytes. Being external counts as one more.

        So a tensor that is touched twice is private to the step that writes it and one reader.
        """
        counts = Counter(self.external)
        for owners in map(self.touched, self.steps):
            counts.update(set(owners) if once_per_step else owners)
        return counts
