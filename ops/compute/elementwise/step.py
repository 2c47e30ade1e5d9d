"""Steps that apply a function of `functions_kernel.py` to each element, with broadcasting.

`map_elements` is the entry point, and `rows.py` makes its choices. The costs here are estimates.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...core.algebra import Size, bounded, estimate, larger, lowest
from ...core.broadcasting import lined_up
from ...core.elements import FLOAT32, INT16, Bounds, dispatch, limits
from ...core.sizes import Shape, Span, floor_power, is_one, product, provably
from ...core.tensor import SCRATCH, Ref, Tensor, constant, size_table
from ...target.tiers import Target, Tier
from ..emitter import Emitter
from ..step import CACHED_ELEMENTS, Block, Pointwise, Step
from .call import OPERANDS, AnyInRangeCall, BroadcastCall, FunctionCall, MapCall, SpreadCall
from .rows import (
    CHUNK_ELEMENTS,
    WIDEST_NARROW_ROW,
    chunk_rows,
    merge_axes,
    row_cycles,
    row_lanes,
    rows_to_join,
    suits_narrow_broadcast,
)

# Threads take at least this many elements of a long row, which amortizes the cost of a call.
_COLUMN_ELEMENTS = 1024


class Formula(NamedTuple):
    """An elementwise function with its parameters, which are fields of `FunctionCall`.

    If the parameters include `low` and `high`, the function ends by clamping to them.
    """

    function: str
    arguments: dict[str, Any]
    cycles: float = 1  # This is the estimated cost of one register of elements.

    @property
    def bounds(self) -> Bounds | None:
        return (self.arguments["low"], self.arguments["high"]) if "low" in self.arguments else None


def map_elements(
    formula: Formula,
    operands: list[Tensor],
    output: Tensor,
    target: Target,
    shapes: Sequence[Shape] = (),
) -> list[Step]:
    """Return the steps that apply a formula to operands that broadcast to the output's shape.

    `shapes` replace the operands' own shapes, if those do not line up at their last axes.
    """
    tier = target.tier
    shapes = shapes or [operand.shape for operand in operands]
    shapes = [lined_up(shape, output.shape) for shape in shapes]
    full = [provably(product(shape) == output.size) for shape in shapes]
    if all(is_full or (t.is_constant and t.size == 1) for t, is_full in zip(operands, full)):
        return [Map(formula, operands, tuple(not is_full for is_full in full), output, tier)]
    merged = merge_axes([*shapes, output.shape])
    *_, height, width = merged[-1]
    joined = rows_to_join(merged, tier)
    is_narrow = suits_narrow_broadcast(merged, joined, output.dtype, tier)
    if is_narrow:
        joined = chunk_rows(height, int(width))
    steps: list[Step] = []
    if joined > 1:  # An operand that repeats down the rows is tiled over a whole joined row.
        operands = [
            _tiled(operand, int(width), joined, tier, steps)
            if is_one(rows) and not is_one(columns)
            else operand
            for operand, (*_, rows, columns) in zip(operands, merged)
        ]
    if is_narrow:
        return [*steps, NarrowBroadcast(formula, operands, merged, output, tier)]
    if joined > 1:
        merged = [
            (
                *outer,
                1 if is_one(rows) else height // joined,
                1 if is_one(columns) else joined * width,
            )
            for *outer, rows, columns in merged
        ]
    return [*steps, Broadcast(formula, operands, merged, output, tier)]


def _tiled(source: Tensor, width: int, copies: int, tier: Tier, steps: list[Step]) -> Tensor:
    """Return `source` with each row repeated. Unless it is constant, a step is added to `steps`."""
    if source.is_constant:
        return constant(np.tile(source.value.reshape(-1, width), copies))
    rows = source.size // width
    tiled = Tensor(source.dtype, (rows, copies, width))
    shapes = [(rows, 1, width), tiled.shape]
    steps.append(Broadcast(Formula("copy", {}), [source], shapes, tiled, tier))
    return tiled


class _Elementwise(Step):
    """The code that `Map` and the two broadcasting steps share."""

    def _describe(
        self, formula: Formula, operands: list[Tensor], repeated: tuple[bool, ...], tier: Tier
    ) -> None:
        self.formula = formula
        self.repeated = repeated
        self.tier = tier
        self.kind = formula.function.replace("_", " ")
        self.types = [t.dtype for t in operands]
        self.output_type = self.output.dtype

    def _call(
        self, signature: type[FunctionCall], sources: list[Ref], offset: Size, **loops: Any
    ) -> FunctionCall:
        """Return a call of the formula, whose target starts `offset` elements into the output."""
        arguments: dict[str, Any] = self.formula.arguments | dict(zip(OPERANDS, sources))
        # QUANTIZE, and any narrowing to int16, keep to the type's range without a clamp.
        saturates = self.output_type == INT16 or self.formula.function == "quantize"
        if saturates and self.epilogue.bounds == limits(self.output_type):
            arguments["low"] = arguments["high"] = None
        elif self.epilogue.bounds:
            number = dispatch(self.output_type, floats=float, quantized=int, integers=int)
            arguments["low"], arguments["high"] = map(number, self.epilogue.bounds)
        return signature(
            function=self.formula.function,
            repeated=self.repeated,
            target=self.output.at(offset, self.output_type),
            **arguments,
            **loops,
        )


class Map(_Elementwise, Pointwise):
    """Maps operands that are each as large as the output, or else one `repeated` constant.

    The grid has a row for each element.
    """

    def __init__(
        self,
        formula: Formula,
        operands: list[Tensor],
        repeated: tuple[bool, ...],
        output: Tensor,
        tier: Tier,
    ) -> None:
        self.scalars = list(itertools.compress(operands, repeated))
        inputs = [tensor for tensor, is_scalar in zip(operands, repeated) if not is_scalar]
        super().__init__(inputs, output, formula.bounds)
        self._describe(formula, operands, repeated, tier)
        self.cycles = (formula.cycles + 1) * estimate(output.size) / tier.lanes
        if formula.function == "clamp":
            self.as_clamp = formula.bounds
        elif formula.function == "add" and output.dtype.kind == "f" and len(set(inputs)) == 2:
            self.as_float_sum = formula.bounds
        elif formula.function == "multiply" and output.dtype == FLOAT32 and len(self.scalars) == 1:
            self.as_factor = self.scalars[0].value.item()

    def emit_block(self, emitter: Emitter, block: Block) -> None:
        scalars, inputs = iter(self.scalars), iter(self.inputs)
        sources = [
            next(scalars).at() if repeated else next(inputs).at(block.offset, dtype)
            for repeated, dtype in zip(self.repeated, self.types)
        ]
        for lanes in row_lanes(emitter, block.width, self.tier, self.formula.cycles):
            call = self._call(
                MapCall,
                sources,
                block.offset,
                lanes=lanes,
                rows=block.rows,
                width=block.width,
                row_stride=block.row_stride,
            )
            emitter.call(call)


class Broadcast(_Elementwise):
    """Maps operands that broadcast. `shapes` are their merged shapes, and then the output's.

    The grid's rows are the output's rows along the last merged axis. Long rows are cut into
    columns.
    """

    takes_post_ops = True

    def __init__(
        self,
        formula: Formula,
        operands: list[Tensor],
        shapes: list[Shape],
        output: Tensor,
        tier: Tier,
    ) -> None:
        super().__init__(operands, output, bounds=formula.bounds)
        *shapes, output_shape = shapes
        *outer, self.width = output_shape
        repeated = tuple(is_one(shape[-1]) and not is_one(self.width) for shape in shapes)
        self._describe(formula, operands, repeated, tier)
        self.rows = product(outer)
        self.columns = larger(self.width // _COLUMN_ELEMENTS, 1)
        self.cycles = formula.cycles * estimate(self.rows) * row_cycles(estimate(self.width), tier)
        layout: list[Size] = []
        for axis in reversed(range(len(outer))):
            strides = (0 if is_one(s[axis]) else product(s[axis + 1 :]) for s in shapes)
            layout += [outer[axis], *strides]
        self.axes = len(outer)
        self.layout = size_table(layout)

    def keeps_rows(self, source: Tensor, width: Size) -> bool:
        same_layout = source.dtype.itemsize == self.output.dtype.itemsize
        return same_layout and provably(source.size == self.output.size)

    def emit_rows(self, emitter: Emitter, rows: Span, width: Size) -> None:
        """Emit rows of the caller's `width`, which may join this step's own rows or cut them."""
        if provably(width % self.width == 0):
            factor = width // self.width
            self._emit_part(emitter, Span(rows.start * factor, rows.length * factor), 0, self.width)
            return
        least = lowest(width) if provably(self.width % width == 0) else 1
        elements = Span(rows.start * width, rows.length * width)
        for row, part in emitter.periods(elements, self.width, self.rows):
            self._emit_part(emitter, Span(row, 1), part.start, bounded(part.length, least))

    def emit(self, emitter: Emitter, rows: Span, columns: Span) -> None:
        elements = columns.in_elements(self.columns, self.width // self.columns, self.width)
        width = bounded(elements.length, min(lowest(self.width), _COLUMN_ELEMENTS))
        self._emit_part(emitter, rows, elements.start, width)

    def _emit_part(self, emitter: Emitter, rows: Span, first_column: Size, width: Size) -> None:
        """Emit the calls for `width` elements of some rows, from element `first_column` on."""
        sources = [
            tensor.at(0 if repeated else first_column, dtype)
            for tensor, repeated, dtype in zip(self.inputs, self.repeated, self.types)
        ]
        for part in self.cached_parts(emitter, rows, CACHED_ELEMENTS // width):
            for lanes in row_lanes(emitter, width, self.tier):
                call = self._call(
                    BroadcastCall,
                    sources,
                    first_column,
                    lanes=lanes,
                    layout=self.layout.at(),
                    axes=self.axes,
                    start=part.start,
                    stop=part.stop,
                    width=width,
                    row_stride=self.width,
                )
                emitter.call(call)
            self.finish(
                emitter,
                Block(part.start * self.width + first_column, part.length, width, self.width),
            )


class NarrowBroadcast(_Elementwise):
    """Maps a matrix of short rows in chunks, and takes each chunk's rows as one long row.

    An operand with one value for each row is first spread over the chunk, in scratch memory. One
    with a value for each column must come tiled over a whole chunk. `shapes` are the operands'
    shapes before that, and then the output's. The grid's rows are the matrix's.
    """

    takes_post_ops = True
    row_multiple = 16

    def __init__(
        self,
        formula: Formula,
        operands: list[Tensor],
        shapes: list[Shape],
        output: Tensor,
        tier: Tier,
    ) -> None:
        super().__init__(operands, output, bounds=formula.bounds)
        *self.shapes, (self.rows, width) = shapes
        self.width = int(width)
        self._describe(formula, operands, tuple(is_one(product(s)) for s in self.shapes), tier)
        self.chunk_rows = chunk_rows(self.rows, self.width)
        self.spread_lanes = floor_power(2 * self.width - 1)
        # Each operand has room for a chunk of the widest type, and for one more vector.
        itemsize = max(dtype.itemsize for dtype in self.types)
        self.spread_bytes = (CHUNK_ELEMENTS + WIDEST_NARROW_ROW) * itemsize
        self.scratch = len(operands) * self.spread_bytes
        self.cycles = estimate(self.rows) * (2 + formula.cycles * self.width / tier.lanes)

    def keeps_rows(self, source: Tensor, width: Size) -> bool:
        same_layout = source.dtype.itemsize == self.output.dtype.itemsize
        is_whole = provably(source.size == self.output.size)
        return same_layout and is_whole and provably(width == self.width)

    def _source(self, emitter: Emitter, position: int, rows: Span) -> Ref:
        """Return an operand's address for some rows, after any call that spreads it."""
        tensor, dtype = self.inputs[position], self.types[position]
        height, width = self.shapes[position]
        if is_one(height):
            return tensor.at(0, dtype)
        source = tensor.at(rows.start * width, dtype)
        if not is_one(width):
            return source
        spread = SCRATCH.at(position * self.spread_bytes, dtype)
        emitter.call(
            SpreadCall(
                lanes=self.spread_lanes,
                source=source,
                target=spread,
                rows=rows.length,
                width=self.width,
            )
        )
        return spread

    def emit(self, emitter: Emitter, rows: Span, columns: Span) -> None:
        for part in emitter.chunks(rows, self.chunk_rows):
            sources = [self._source(emitter, n, part) for n in range(len(self.inputs))]
            offset, size = part.start * self.width, part.length * self.width
            for lanes in row_lanes(emitter, size, self.tier):
                emitter.call(
                    self._call(
                        MapCall, sources, offset, lanes=lanes, rows=1, width=size, row_stride=size
                    )
                )
            self.finish(emitter, Block(offset, 1, size, size))


class RangeCheck(Step):
    """Fails the run if any element lies between `low` and `high`, inclusive.

    It has no output. The grid has a row for each element.
    """

    kind = "check"
    row_multiple = 64

    def __init__(self, source: Tensor, low: float, high: float, failure: str) -> None:
        super().__init__([source])
        self.rows = source.size
        self.cycles = estimate(source.size) / 4
        self.dtype = source.dtype
        self.low = low
        self.high = high
        self.failure = failure

    def emit(self, emitter: Emitter, rows: Span, columns: Span) -> None:
        source = self.inputs[0].at(rows.start, self.dtype)
        emitter.call(AnyInRangeCall(source=source, count=rows.length, low=self.low, high=self.high))
