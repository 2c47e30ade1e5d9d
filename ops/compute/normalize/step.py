"""The steps for softmax and the other functions of whole rows. Costs here are estimates."""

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


class NormalizeRows(Step):
    """Applies a function from `kernel.py` along the last axis. The grid's rows are the tensor's.

    `cycles` is the cost of one register of elements, and `parameters` are arguments of
    `NormalizeCall`.
    """

    takes_post_ops = True
    # Rows shorter than this take one lane each, since a reduction across lanes would cost too much.
    short_below = 8

    def __init__(
        self, node: Node, target: Target, function: str, cycles: float, **parameters: Any
    ) -> None:
        super().__init__(list(node.inputs), node.output)
        self.function = function
        self.parameters = parameters
        self.kind = function.replace("_", " ")
        self.dtype, self.output_type = node.inputs[0].dtype, node.output.dtype
        self.width = node.output.shape[-1]
        # `short_width` is 0 for long rows, and for any of variable width.
        self.short_width = fixed_or(self.width, 0) if provably(self.width < self.short_below) else 0
        self.rows = product(node.output.shape[:-1])
        self.row_multiple = target.tier.lanes if self.short_width else 1
        self.cycles = cycles * estimate(node.output.size) / target.tier.lanes
        self.cycles += 40 * estimate(self.rows) / self.row_multiple
        self.lane_choices = [1, 4, 16] if varies(self.width) else [1, 4, 8, 16]
        if self.dtype == FLOAT32:
            # More registers at a time hide latency, but a row's last vector then repeats more work.
            most = min(target.tier.lanes * target.tier.registers // 4, 64)
            self.lane_choices += [
                n for n in (32, 64) if n <= min(most, fixed_or(self.width, 0) / 4)
            ]
        elif self.dtype == INT16 and target.tier.lanes == 16 and fixed_or(self.width, 0) > 64:
            # A whole AVX-512 register of int16s looks up its table with permutes, and needs no
            # gather.
            self.lane_choices.append(32)
        # A group passes `GROUP_ELEMENTS` by at most one row, and an element takes 4 bytes.
        self.scratch = 4 * (self.width + GROUP_ELEMENTS) if "scratch" in parameters else 0

    def keeps_rows(self, source: Tensor, width: Size) -> bool:
        in_place = source is self.inputs[0] and self.dtype == self.output_type
        return in_place and provably(width == self.width) and not self.short_width

    def emit(self, emitter: Emitter, rows: Span, columns: Span) -> None:
        if self.short_width:
            choices = emitter.cases(rows.length, (1, self.row_multiple))
        else:
            # Most functions hide latency with a second vector, so the lanes stay below the width.
            # The 8-bit softmax hides it among the rows of a group instead.
            spare = 0 if self.function == "quantized_softmax" else 1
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


class LocalResponseNorm(NormalizeRows):
    """LOCAL_RESPONSE_NORMALIZATION. Its scratch memory holds a row's squares and two margins."""

    short_below = 0  # Its kernel takes only the layout of long rows.

    def __init__(self, node: Node, target: Target) -> None:
        radius = smaller(node.options.radius, node.output.shape[-1] - 1)
        arguments = vars(node.options) | {"radius": radius, "scratch": SCRATCH.at(0, FLOAT32)}
        cycles = 30 + 2 * estimate(radius)
        super().__init__(node, target, "local_response", cycles, **arguments)
        self.scratch += 4 * (2 * radius + 1)
