"""A scan: nodes of fixed shapes that run for a number of turns. It is what loops expand to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..core.algebra import Size
from ..core.node import Node
from ..core.tensor import Tensor
from .operator import Internal


class Carried(NamedTuple):
    """A value that each turn hands to the next. All four are as large as each other."""

    first: Tensor  # outside: what the first turn gets
    before: Tensor  # the body reads this
    after: Tensor  # and computes this
    last: Tensor  # outside: what the last turn leaves


class Rows(NamedTuple):
    """A tensor of the body that is, at each turn, the next equal part of one outside."""

    whole: Tensor
    row: Tensor


class Test(NamedTuple):
    """A turn runs only if an int32 outside the body is as wanted. It may be a carried `last`."""

    flag: Tensor  # 0 or 1
    wanted: bool = True


class Scan(NamedTuple):
    """The body's nodes have their shapes. They may also read any tensor from outside."""

    iterations: Size | None  # at least 1, or None for as long as the test passes
    body: list[Node]
    carried: Sequence[Carried] = ()
    read: Sequence[Rows] = ()
    written: Sequence[Rows] = ()
    test: Test | None = None  # goes with one turn, or with None

    @property
    def arguments(self) -> list[Tensor]:
        """The tensors of the body that each iteration is handed."""
        return [each.before for each in self.carried] + [each.row for each in self.read]

    @property
    def results(self) -> list[Tensor]:
        """What each turn must compute."""
        return [each.after for each in self.carried] + [each.row for each in self.written]

    @property
    def outputs(self) -> list[Tensor]:
        return [each.last for each in self.carried] + [each.whole for each in self.written]

    @property
    def inputs(self) -> list[Tensor]:
        internal = {tensor for node in self.body for tensor in node.outputs} | {*self.outputs}
        internal.update(self.arguments)
        used = [each.first for each in self.carried] + [each.whole for each in self.read]
        used += [tensor for node in self.body for tensor in node.inputs] + self.results
        used += [self.test.flag] if self.test else []
        return [tensor for tensor in used if tensor not in internal]

    def as_node(self, source: Node, *otherwise: Scan) -> Node:
        """Further scans write the same outputs, when this one's test fails."""
        scans = self, *otherwise
        inputs = dict.fromkeys(tensor for scan in scans for tensor in scan.inputs)
        return SCAN.replacing([source], inputs, self.outputs, scans=scans)


SCAN = Internal("SCAN")
