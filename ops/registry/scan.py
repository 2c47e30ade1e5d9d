"""A scan: nodes of fixed shapes that run for some iterations. Loops and branches expand to it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..core.algebra import Size
from ..core.node import Node
from ..core.tensor import Tensor
from .operator import Internal


class Carried(NamedTuple):
    """A loop-carried value, which each iteration hands to the next. Its tensors have one size."""

    first: Tensor  # The first iteration gets this, from outside the body.
    before: Tensor  # The body reads this.
    after: Tensor  # The body computes this.
    last: Tensor  # The last iteration leaves this, outside the body.


class Rows(NamedTuple):
    """A tensor of the body that is, in each iteration, the next equal part of one outside it."""

    whole: Tensor
    row: Tensor


class Test(NamedTuple):
    """An iteration runs only if an int32 outside the body has the wanted truth value."""

    flag: Tensor  # It is 0 or 1, and may be the `last` of a carried value.
    wanted: bool = True


class Scan(NamedTuple):
    """A loop or a branch. The body's nodes have their shapes, and may read any outer tensor."""

    iterations: Size | None  # It is at least 1, or None to run for as long as the test passes.
    body: list[Node]
    carried: Sequence[Carried] = ()
    read: Sequence[Rows] = ()
    written: Sequence[Rows] = ()
    test: Test | None = None  # A scan with a test has 1 iteration, as a branch does, or None.

    @property
    def arguments(self) -> list[Tensor]:
        """The tensors of the body that each iteration is handed."""
        return [value.before for value in self.carried] + [rows.row for rows in self.read]

    @property
    def results(self) -> list[Tensor]:
        """The tensors that each iteration must compute."""
        return [value.after for value in self.carried] + [rows.row for rows in self.written]

    @property
    def outputs(self) -> list[Tensor]:
        return [value.last for value in self.carried] + [rows.whole for rows in self.written]

    @property
    def inputs(self) -> list[Tensor]:
        """The tensors from outside that the scan reads."""
        internal = {tensor for node in self.body for tensor in node.outputs}
        internal.update(self.outputs, self.arguments)
        used = [value.first for value in self.carried] + [rows.whole for rows in self.read]
        used += [tensor for node in self.body for tensor in node.inputs] + self.results
        used += [self.test.flag] if self.test else []
        return [tensor for tensor in used if tensor not in internal]

    def as_node(self, source: Node, *otherwise: Scan) -> Node:
        """Return a SCAN node. The `otherwise` scans write the same outputs if the test fails."""
        scans = self, *otherwise
        inputs = dict.fromkeys(tensor for scan in scans for tensor in scan.inputs)
        return SCAN.replacing([source], inputs, self.outputs, scans=scans)


SCAN = Internal("SCAN")
