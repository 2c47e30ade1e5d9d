"""The step that a scan lowers to: other steps, which the executor runs turn after turn."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from ...ops.compute.copy.move import Move
from ...ops.compute.copy.update import Carry, WriteBack
from ...ops.compute.step import Step
from ...ops.core.algebra import Size
from ...ops.core.node import Node
from ...ops.core.tensor import Tensor
from ...ops.registry.scan import Scan

if TYPE_CHECKING:
    from .depth_first import DepthFirstGroup


class Window(NamedTuple):
    """A tensor of the body that lies inside one outside, and moves on after each turn."""

    inner: Tensor
    outer: Tensor
    stride: Size  # in bytes


class Loop(Step):
    """To the steps around it, it is one step that reads and writes all that its own do."""

    def __init__(self, scan: Scan, steps: list[Step], windows: list[Window]) -> None:
        own = {tensor for step in steps for tensor in step.outputs}
        own.update(window.inner for window in windows)
        read = [tensor for step in steps for tensor in step.reads() if tensor not in own]
        read += [each.whole for each in scan.read] + [each.last for each in scan.carried]
        read += [scan.test.flag] if scan.test else []
        super().__init__([*dict.fromkeys(read)], *scan.outputs)
        self.iterations, self.test, self.steps, self.windows = (
            scan.iterations,
            scan.test,
            steps,
            windows,
        )
        self.units: list[Step | DepthFirstGroup] = []  # the steps, once they are fused
        self.macs = sum(step.macs for step in steps) * (
            1 if scan.iterations is None else scan.iterations
        )

    @property
    def fused_kind(self) -> str:
        kinds = (step.fused_kind for unit in self.units for step in steps_of(unit))
        name = "branch" if self.test and self.iterations else "loop"
        return f"{name} ({', '.join(dict.fromkeys(kinds))})"


def steps_of(unit: Step | DepthFirstGroup) -> list[Step]:
    return [unit] if isinstance(unit, Step) else unit.steps


def lower_scan(scan: Scan, lower: Callable[[list[Node], list[Tensor]], list[Step]]) -> list[Step]:
    """`lower` gives the steps with which some nodes compute some results."""
    # What the body makes of a tensor does not outlast its turn, and a branch may not run at all.
    derived = {
        tensor: tensor.quantized_copies and dict(tensor.quantized_copies) for tensor in scan.inputs
    }
    steps = lower(scan.body, scan.results)
    for tensor, earlier in derived.items():
        tensor.quantized_copies = earlier

    windows = [Window(each.before, each.last, 0) for each in scan.carried]
    windows += [Window(row, whole, row.nbytes) for whole, row in scan.read]
    for whole, row in scan.written:
        windows.append(Window(row.like(row.shape), whole, row.nbytes))
        steps.append(Move(row, windows[-1].inner))
    steps += [WriteBack(each.after, each.before) for each in scan.carried]
    return [*(Carry(each.first, each.last) for each in scan.carried), Loop(scan, steps, windows)]
