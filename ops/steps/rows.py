"""Steps that work on whole runs along the last axis."""

from __future__ import annotations

from collections.abc import Iterator

from ..core.model import FLOAT32, SCRATCH, Node
from ..core.step import Argument, Block, Call, Step, kernel
from ..core.tiers import Target


class Rows(Step):
    """Applies a function of `kernels.normalization` to each run along the last axis."""

    takes_epilogue = True
    short_below = 8  # shorter rows go side by side, one in each lane

    def __init__(
        self, node: Node, target: Target, function: str, cycles: float, **arguments: Argument
    ) -> None:
        super().__init__(node.inputs, node.output)
        self.function, self.arguments, self.kind = function, arguments, function.replace("_", " ")
        self.dtype, self.width = node.output.dtype, node.output.shape[-1]
        self.short = self.width if self.width < self.short_below else 0
        self.rows = node.output.size // self.width
        self.row_multiple = target.tier.lanes if self.short else 1
        self.cycles = cycles * node.output.size / target.tier.lanes
        self.cycles += 40 * self.rows / self.row_multiple
        self.scratch = 4 * self.width if "scratch" in arguments else 0

    def calls(self, rows: range, columns: range) -> Iterator[Call]:
        if self.short:
            lanes = self.row_multiple if len(rows) >= self.row_multiple else 1
        else:
            lanes = max((n for n in (4, 8, 16) if n < self.width), default=1)
        start = rows.start * self.width
        yield kernel("normalization.rows", function=self.function, short=self.short, lanes=lanes)(
            source=self.inputs[0].at(start, self.dtype),
            target=self.output.at(start, self.dtype),
            rows=len(rows),
            width=self.width,
            **self.arguments,
        )
        yield from self.finish(Block(start, len(rows), self.width, self.width))


class Neighbourhoods(Rows):
    """Each row's squares go to scratch memory, between margins of zeros."""

    short_below = 0

    def __init__(self, node: Node, target: Target) -> None:
        radius = min(node.options.radius, node.output.shape[-1] - 1)
        arguments = vars(node.options) | {"radius": radius, "scratch": SCRATCH.at(0, FLOAT32)}
        super().__init__(node, target, "local_response", 30 + 2 * radius, **arguments)
        self.scratch += 4 * (2 * radius + 1)
