"""A scan: nodes of fixed shapes that run for a number of turns. It is what loops expand to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .algebra import Size
from .model import Node, Tensor
from .registry import Internal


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


class Scan(NamedTuple):
    """The body's nodes have their shapes. They may also read any tensor from outside."""

    turns: Size  # at least 1
    body: list[Node]
    carried: Sequence[Carried] = ()
    read: Sequence[Rows] = ()
    written: Sequence[Rows] = ()

    def as_node(self, source: Node) -> Node:
        inner = {tensor for node in self.body for tensor in node.outputs}
        inner |= {each.before for each in self.carried} | {each.row for each in self.read}
        used = [tensor for node in self.body for tensor in node.inputs]
        used += [each.after for each in self.carried] + [each.row for each in self.written]
        inputs = [each.first for each in self.carried] + [each.whole for each in self.read]
        inputs += [tensor for tensor in used if tensor not in inner]
        outputs = [each.last for each in self.carried] + [each.whole for each in self.written]
        return SCAN.replacing([source], dict.fromkeys(inputs), outputs, scan=self)


SCAN = Internal("SCAN")
