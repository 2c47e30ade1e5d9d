"""Steps that compute several fused float operators, with no intermediate tensor in memory."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ...core.algebra import Size, estimate
from ...core.elements import FLOAT16, FLOAT32, limits
from ...core.sizes import Span, ceil_div, provably
from ...core.tensor import Tensor, constant
from ...target.tiers import Tier
from ..emitter import Emitter
from ..step import Block, Pointwise, Step
from .call import REDUCTIONS, ExpressionCall, Term, Variation

# Profiles name an expression after the first of these functions that it contains.
_NAMES = {"mean": "normalize", "sum": "normalize", "tanh": "tanh gate", "logistic": "sigmoid gate"}


class Expression(NamedTuple):
    """Fused operators over `size` elements, as `ExpressionCall` describes them."""

    terms: tuple[Term, ...]
    results: tuple[int, ...]
    numbers: list[float]
    cycles: float  # This is the estimated cost of one register of elements.
    size: Size
    width: Size | None  # This is the length of a row, or None if no term depends on rows.

    @property
    def kind(self) -> str:
        functions = {term.function for term in self.terms}
        return next((name for key, name in _NAMES.items() if key in functions), "expression")

    @property
    def variations(self) -> list[Variation]:
        """The variation of each source, and then of each target."""
        sources = [term for term in self.terms if term.function == "source"]
        return [term.variation for term in (*sources, *(self.terms[at] for at in self.results))]

    def without_float32_clamps(self) -> Expression:
        """Return the expression without the clamps that only keep a float32 finite."""

        def unclamped(term: Term) -> Term:
            values = tuple(self.numbers[number] for _, number in term.parameters)
            return term._replace(parameters=()) if values == limits(FLOAT32) else term

        return self._replace(terms=tuple(map(unclamped, self.terms)))

    def step(self, inputs: list[Tensor], outputs: list[Tensor], tier: Tier) -> Step:
        if len(outputs) == 1 and self.width is None and Variation.ALL not in self.variations:
            return PointwiseExpression(self, inputs, outputs[0], tier)
        return RowExpression(self, inputs, outputs, tier)


class _ExpressionStep(Step):
    """The code that the two kinds of expression step share."""

    def _describe(self, expression: Expression, tier: Tier) -> None:
        self.dtype = self.output.dtype  # All sources and targets have this type.
        self.expression = (
            expression.without_float32_clamps() if self.dtype == FLOAT16 else expression
        )
        self.tier = tier
        self.kind = expression.kind
        self.numbers = constant(np.array(expression.numbers), FLOAT32)
        self.cycles = (expression.cycles + 1) * estimate(expression.size) / tier.lanes

    def _lanes(self, emitter: Emitter, width: Size) -> Iterable[int]:
        """Return the elements per iteration. In a long row, several registers hide latency."""
        # The counts are estimates of what fits in 32 or 16 registers with the intermediate values.
        most = self.tier.lanes * (4 if self.tier.registers > 16 else 2)
        choices = sorted({1, 4, self.tier.lanes, min(most, 16), most})
        if isinstance(width, int):
            fitting = [lanes for lanes in choices if lanes <= width]
            # As an estimate, an iteration costs its lanes plus some overhead, and a narrow one is
            # bound by latency.
            return [min(fitting, key=lambda n: ceil_div(width, n) * (max(n, choices[-2]) + 2))]
        return emitter.cases(width, choices)

    def _compute(self, emitter: Emitter, block: Block, first_row: Size = 0) -> None:
        names = [f"source{n}" for n in range(len(self.inputs))]
        names += [f"target{n}" for n in range(len(self.outputs))]
        starts = {Variation.EACH: block.offset, Variation.ROW: first_row}
        tensors = zip(names, self.inputs + self.outputs, self.expression.variations)
        addresses = {
            name: tensor.at(starts.get(variation, 0), self.dtype)
            for name, tensor, variation in tensors
        }
        for lanes in self._lanes(emitter, block.width):
            call = ExpressionCall(
                terms=self.expression.terms,
                results=self.expression.results,
                lanes=lanes,
                numbers=self.numbers.at(),
                rows=block.rows,
                width=block.width,
                row_stride=block.row_stride,
                **addresses,
            )
            emitter.call(call)


class PointwiseExpression(_ExpressionStep, Pointwise):
    """An elementwise expression with one output, which can run as an in-place post-op.

    The grid has a row for each element.
    """

    def __init__(
        self, expression: Expression, inputs: list[Tensor], output: Tensor, tier: Tier
    ) -> None:
        super().__init__(inputs, output)
        self._describe(expression, tier)

    def emit_block(self, emitter: Emitter, block: Block) -> None:
        self._compute(emitter, block)


class RowExpression(_ExpressionStep):
    """Any other expression. The grid's rows are the expression's rows, or else its elements."""

    def __init__(
        self, expression: Expression, inputs: list[Tensor], outputs: list[Tensor], tier: Tier
    ) -> None:
        super().__init__(inputs, *outputs)
        self._describe(expression, tier)
        self.width = expression.width
        self.rows = expression.size // (1 if self.width is None else self.width)
        self.row_multiple = 64 if self.width is None else 1
        reductions = sum(term.function in REDUCTIONS.values() for term in expression.terms)
        # A reduction ends with a serial sum across lanes, estimated at 30 cycles.
        self.cycles += 30 * reductions * estimate(self.rows)

    def keeps_rows(self, source: Tensor, width: Size) -> bool:
        variations = zip(self.inputs + self.outputs, self.expression.variations)
        # The output can overwrite `source` only if both have a value for each element.
        is_dense = all(
            variation is Variation.EACH for t, variation in variations if t in (source, self.output)
        )
        has_rows = self.width is not None and provably(width == self.width)
        return is_dense and has_rows and len(self.outputs) == 1

    def emit(self, emitter: Emitter, rows: Span, columns: Span) -> None:
        if self.width is None:
            self._compute(emitter, Block(rows.start, 1, rows.length, 0))
        else:
            block = Block(rows.start * self.width, rows.length, self.width, self.width)
            self._compute(emitter, block, rows.start)
