"""Operators that normalize along the last axis."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from .fixed_point import Factor, exp_of_negative
from .model import FLOAT32, INT8, INT32, SCRATCH, Array, Node, Shape, constant, require
from .quantization import quantize_multiplier, require_quantized
from .registry import Operator, register, require_same_type
from .step import Argument, Block, Call, Step, kernel
from .tiers import Target

_SHORT = 8  # rows under this length go side by side, one in each lane


class Rows(Step):
    """Applies a function of `kernels.normalization` to each run along the last axis."""

    takes_epilogue = True

    def __init__(
        self, node: Node, target: Target, function: str, cycles: float, **arguments: Argument
    ) -> None:
        super().__init__(node.inputs, node.output)
        self.function, self.arguments, self.kind = function, arguments, function.replace("_", " ")
        self.dtype, self.width, self.lanes = (
            node.output.dtype,
            node.output.shape[-1],
            target.tier.lanes,
        )
        self.rows = node.output.size // self.width
        self.cycles = cycles * node.output.size / self.lanes + 40 * self.rows
        self.row_multiple = self.lanes if self.width < _SHORT else 1
        if "scratch" in arguments:
            self.scratch = 4 * self.width * self.row_multiple

    def calls(self, rows: range, columns: range) -> Iterator[Call]:
        short = self.width if self.width < _SHORT else 0
        room = len(rows) if short else self.width
        lanes = max(n for n in (1, _SHORT, self.lanes, 2 * self.lanes) if n <= room)
        lanes = (self.lanes if room >= self.lanes else 1) if short else lanes
        start = rows.start * self.width
        yield kernel("normalization.rows", function=self.function, short=short, lanes=lanes)(
            source=self.inputs[0].at(start, self.dtype),
            target=self.output.at(start, self.dtype),
            rows=len(rows),
            width=self.width,
            **self.arguments,
        )
        yield from self.finish(Block(start, len(rows), self.width, self.width))


class Normalization(Operator):
    def check(self, node: Node) -> None:
        require_same_type(node.inputs[0], node.output)
        require_quantized(node.inputs[0], node.output)

    def shapes(self, node: Node) -> list[Shape]:
        require(node.inputs[0].rank, "its input is a scalar")
        return super().shapes(node)


def _exponent_factor(node: Node, beta: float) -> Factor:
    """From a difference of inputs to Q5.26."""
    real = min(beta * float(node.inputs[0].scale) * 2**26, 2.0**31 - 1)
    require(real > 1, "its beta or its input's scale is too small")
    multiplier, left = map(int, quantize_multiplier(real))
    return Factor(multiplier, left, 0)


def _exponents(scaling: Factor) -> Array:
    """In Q5.26, for each distance below a row's maximum that the reference does not ignore."""
    return scaling.times(-np.arange(min((31 << 26 >> scaling.left) + 1, 256)))


def _table(entries: Array) -> Argument:
    return constant(np.pad(entries, (0, 256 - len(entries))), INT32).at()


class Softmax(Normalization):
    options = (("beta", "f4"),)

    def check(self, node: Node) -> None:
        super().check(node)
        output = node.output
        require(0 <= node.options.beta < np.inf, "its beta is negative or not finite")
        if output.dtype != FLOAT32:
            _exponent_factor(node, node.options.beta)
        if output.dtype == INT8:
            is_standard = output.zero_point == -128 and abs(output.scale * 256 - 1) <= 0.001
            require(is_standard, "its output does not have scale 1/256 and zero point -128")

    def lower(self, node: Node, target: Target) -> list[Step]:
        if node.output.dtype == FLOAT32:
            return [Rows(node, target, "softmax", 12, beta=node.options.beta)]
        powers = _table(exp_of_negative(_exponents(_exponent_factor(node, node.options.beta))))
        scratch = SCRATCH.at(0, INT32)
        return [Rows(node, target, "quantized_softmax", 20, powers=powers, scratch=scratch)]


register(Softmax("SOFTMAX", 25, 3))
