"""Steps that work on whole runs along the last axis."""

from __future__ import annotations

from typing import Any

from ...core.algebra import Size, estimate, smaller
from ...core.elements import FLOAT32, INT16
from ...core.node import Node
from ...core.sizes import Span, fixed_or, product, provably, varies
from ...core.tensor import SCRATCH, Tensor
from ...target.tiers import Target
from ..emitter import Emitter
from ..step import Block, Step
from .call import GROUP_ELEMENTS, NormalizeCall


class Rows(Step):
    """Applies a function of `kernels.normalization` to each run along the last axis."""

    takes_passes = True
    short_below = 8  # shorter rows go side by side, one in each lane

    def __init__(
        self, node: Node, target: Target, function: str, cycles: float, **parameters: Any
    ) -> None:
        super().__init__(list(node.inputs), node.output)
        self.function, self.parameters, self.kind = function, parameters, function.replace("_", " ")
        self.dtype, self.output_type = node.inputs[0].dtype, node.output.dtype
        self.width = node.output.shape[-1]
        self.short_width = fixed_or(self.width, 0) if provably(self.width < self.short_below) else 0
        self.rows = product(node.output.shape[:-1])
        self.row_multiple = target.tier.lanes if self.short_width else 1
        self.cycles = cycles * estimate(node.output.size) / target.tier.lanes
        self.cycles += 40 * estimate(self.rows) / self.row_multiple
        self.lane_choices = [1, 4, 16] if varies(self.width) else [1, 4, 8, 16]
        if self.dtype == FLOAT32:
            # More registers at a time hide latencies, but the last of them may overlap more.
            most = min(target.tier.lanes * target.tier.registers // 4, 64)
            self.lane_choices += [
                n for n in (32, 64) if n <= min(most, fixed_or(self.width, 0) / 4)
            ]
        elif self.dtype == INT16 and target.tier.lanes == 16 and fixed_or(self.width, 0) > 64:
            self.lane_choices.append(32)  # a whole register, for which curves need no gather
        self.scratch = 4 * (self.width + GROUP_ELEMENTS) if "scratch" in parameters else 0

    def keeps_rows(self, source: Tensor, width: Size) -> bool:
        in_place = source is self.inputs[0] and self.dtype == self.output_type
        return in_place and provably(width == self.width) and not self.short_width

    def emit(self, emitter: Emitter, rows: Span, columns: Span) -> None:
        if self.short_width:
            choices = emitter.cases(rows.length, (1, self.row_multiple))
        else:
            # Floats hide latencies with a second vector. Bytes hide them among several rows.
            spare = int(self.function != "quantized_softmax")
            choices = emitter.cases(self.width - spare, self.lane_choices)
        start = rows.start * self.width
        for lanes in choices:
            call = NormalizeCall(
                function=self.function,
                short_width=self.short_width,
                lanes=lanes,
                source=self.inputs[0].at(start, self.dtype),
                target=self.output.at(start, self.output_type),
                rows=rows.length,
                width=self.width,
                **self.parameters,
            )
            emitter.call(call)
        self.finish(emitter, Block(start, rows.length, self.width, self.width))


class Neighbourhoods(Rows):
    """Each row's squares go to scratch memory, between margins of zeros."""

    short_below = 0

    def __init__(self, node: Node, target: Target) -> None:
        radius = smaller(node.options.radius, node.output.shape[-1] - 1)
        arguments = vars(node.options) | {"radius": radius, "scratch": SCRATCH.at(0, FLOAT32)}
        super().__init__(node, target, "local_response", 30 + 2 * estimate(radius), **arguments)
        self.scratch += 4 * (2 * radius + 1)
