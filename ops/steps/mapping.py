"""Steps that apply a function of `kernels.functions` to each element, with broadcasting."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..core.model import FLOAT32, INT64, UINT8, Shape, Tensor, Unsupported, constant
from ..core.step import Block, Call, Pointwise, Step, ceil_div, chunks, kernel
from ..core.tiers import Target, Tier
from ..numerics.quantization import narrow_range

OPERANDS = ("first", "second", "third")  # as the kernels name them
_COLUMN = 1024  # elements of a long row that a thread takes at the least
_LONGEST_TILE = 512
_CACHED = 8192  # elements that are written before an epilogue reads them


class Formula(NamedTuple):
    """A function and its arguments. If it has `low` and `high`, it ends by clamping to them."""

    function: str
    arguments: dict[str, float]
    cycles: float = 1  # for one register of elements


def broadcast_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    axes = [set(sizes) - {1} for sizes in zip(*(_with_rank(shape, rank) for shape in shapes))]
    if any(len(sizes) > 1 for sizes in axes):
        raise Unsupported(f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
    return tuple(max(sizes, default=1) for sizes in axes)


def map_elements(
    formula: Formula,
    operands: list[Tensor],
    output: Tensor,
    target: Target,
    shapes: Sequence[Shape] = (),
) -> list[Step]:
    """`shapes` stand in for the operands' own, if those do not line up at their last axes."""
    if all(t.size == output.size or (t.size == 1 and t.data is not None) for t in operands):
        return [Map(formula, operands, output, target.tier)]
    merged = _merge_axes(shapes or [tensor.shape for tensor in operands], output.shape)
    steps: list[Step] = []
    operands, copies = list(operands), _copies_per_row(merged, target.tier)
    *_, height, width = broadcast_shape(*merged)
    for position, (*outer, rows, columns) in enumerate(merged if copies > 1 else ()):
        if rows == height:
            merged[position] = (*outer, height // copies, copies * width)
        elif columns == width:
            merged[position] = (*outer, 1, copies * width)
            operands[position] = _tiled(operands[position], width, copies, target.tier, steps)
    return [*steps, Broadcast(formula, operands, merged, output, target.tier)]


def _with_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def _merge_axes(shapes: Sequence[Shape], whole: Shape) -> list[Shape]:
    """Join neighbouring axes along which the same operands repeat. At least two axes remain."""
    axes = [axis for axis in zip(*(_with_rank(s, len(whole)) for s in shapes)) if max(axis) > 1]
    runs = itertools.groupby(axes, lambda sizes: [size == 1 for size in sizes])
    joined = [tuple(map(math.prod, zip(*run))) for _, run in runs]
    return [_with_rank(shape, 2) for shape in zip(*joined)]


def _copies_per_row(shapes: list[Shape], tier: Tier) -> int:
    """How many short rows to treat as one, by tiling the operands that repeat down the rows."""
    *_, height, width = broadcast_shape(*shapes)
    if height * width < 4 * _LONGEST_TILE or any(s[-2:] == (height, 1) for s in shapes):
        return 1
    divisors = [n for n in range(1, max(_LONGEST_TILE // width, 1) + 1) if height % n == 0]
    best = min(divisors, key=lambda n: _row_cost(n * width, tier) / n)
    return best if _row_cost(best * width, tier) / best < 0.7 * _row_cost(width, tier) else 1


def _tiled(source: Tensor, width: int, copies: int, tier: Tier, steps: list[Step]) -> Tensor:
    """Each row of `source` several times over. Adds to `steps` if that has to wait for a run."""
    if source.data is not None:
        return constant(np.tile(source.data.reshape(-1, width), copies))
    rows = source.size // width
    tiled = Tensor(source.dtype, (rows, copies, width))
    steps.append(Broadcast(Formula("copy", {}), [source], [(rows, 1, width)], tiled, tier, copies))
    return tiled


def _lanes(width: int, tier: Tier) -> int:
    """Elements at a time. There are few choices, since each is a kernel to compile."""
    return max(lanes for lanes in (1, 4, tier.lanes, 4 * tier.lanes) if lanes <= width)


def _row_cost(width: int, tier: Tier) -> int:
    lanes = _lanes(width, tier)
    return 4 + ceil_div(width, lanes) * (1 + ceil_div(lanes, tier.lanes))


class _Mapping(Step):
    """What the two kinds of map share."""

    formula: Formula

    def _describe(self, formula: Formula, operands: list[Tensor], tier: Tier) -> None:
        self.formula, self.tier, self.kind = formula, tier, formula.function.replace("_", " ")
        self.types, self.output_type = [t.dtype for t in operands], self.output.dtype
        self.cycles = (formula.cycles + 1) * self.output.size / tier.lanes

    def clamp(self, low: float, high: float) -> bool:
        arguments = self.formula.arguments
        if "low" not in arguments:
            return False
        number = float if self.output_type == FLOAT32 else int
        low, high = map(number, narrow_range((arguments["low"], arguments["high"]), (low, high)))
        self.formula = self.formula._replace(arguments=arguments | {"low": low, "high": high})
        return True


class Map(_Mapping, Pointwise):
    """Each operand is as large as the output, or is one constant."""

    def __init__(
        self, formula: Formula, operands: list[Tensor], output: Tensor, tier: Tier
    ) -> None:
        self.repeated = tuple(tensor.size != output.size for tensor in operands)
        self.scalars = [constant(t.value) for t in operands if t.size != output.size]
        super().__init__([t for t in operands if t.size == output.size], output)
        self._describe(formula, operands, tier)
        function, arguments, _ = formula
        if function == "clamp":
            self.bounds = arguments["low"], arguments["high"]
        elif function == "add" and self.output_type == FLOAT32 and len(set(self.inputs)) == 2:
            self.float_sum = arguments["low"], arguments["high"]

    def calls_over(self, block: Block) -> Iterator[Call]:
        scalars, inputs = iter(self.scalars), iter(self.inputs)
        sources = [
            next(scalars).at() if repeated else next(inputs).at(block.offset, dtype)
            for repeated, dtype in zip(self.repeated, self.types)
        ]
        yield kernel(
            "mapping.block",
            function=self.formula.function,
            repeated=self.repeated,
            lanes=_lanes(block.width, self.tier),
        )(
            target=self.output.at(block.offset, self.output_type),
            rows=block.rows,
            width=block.width,
            pitch=block.pitch,
            **dict(zip(OPERANDS, sources)),
            **self.formula.arguments,
        )


class Broadcast(_Mapping):
    """Its rows run along the last of the merged axes. Long ones are cut into columns."""

    takes_epilogue = True

    def __init__(
        self,
        formula: Formula,
        operands: list[Tensor],
        shapes: list[Shape],
        output: Tensor,
        tier: Tier,
        least_height: int = 1,
    ) -> None:
        super().__init__(operands, output)
        self._describe(formula, operands, tier)
        *outer, self.width = broadcast_shape(*shapes, (least_height, 1))
        self.rows, self.columns = math.prod(outer), max(self.width // _COLUMN, 1)
        self.cycles = formula.cycles * self.rows * _row_cost(self.width, tier)
        self.repeated = tuple(shape[-1] != self.width for shape in shapes)
        # For each outer axis, innermost first: its size, and every operand's stride along it.
        layout = [
            [size, *(math.prod(shape[axis + 1 :]) * (shape[axis] > 1) for shape in shapes)]
            for axis, size in enumerate(outer)
        ]
        self.layout = constant(np.array(layout[::-1], INT64))

    def calls(self, rows: range, columns: range) -> Iterator[Call]:
        left, right = (self.width * at // self.columns for at in (columns.start, columns.stop))
        for part in chunks(rows, _CACHED // (right - left)) if self.epilogue else [rows]:
            yield from self._calls(part, left, right)

    def _calls(self, rows: range, left: int, right: int) -> Iterator[Call]:
        sources = [
            tensor.at(0 if repeated else left, dtype)
            for tensor, repeated, dtype in zip(self.inputs, self.repeated, self.types)
        ]
        yield kernel(
            "mapping.broadcast",
            function=self.formula.function,
            repeated=self.repeated,
            lanes=_lanes(right - left, self.tier),
        )(
            target=self.output.at(left, self.output_type),
            layout=self.layout.at(),
            axes=self.layout.shape[0],
            start=rows.start,
            stop=rows.stop,
            width=right - left,
            pitch=self.width,
            **dict(zip(OPERANDS, sources)),
            **self.formula.arguments,
        )
        yield from self.finish(
            Block(rows.start * self.width + left, len(rows), right - left, self.width)
        )


class Refusal(Step):
    """Fails the run if any element lies in a range. It writes nothing."""

    kind = "check"
    row_multiple = 64

    def __init__(self, source: Tensor, low: float, high: float, failure: str) -> None:
        super().__init__([source], Tensor(UINT8, (1,)))
        self.rows, self.cycles = source.size, source.size / 4
        self.dtype, self.low, self.high, self.failure = source.dtype, low, high, failure

    def calls(self, rows: range, columns: range) -> Iterator[Call]:
        source = self.inputs[0].at(rows.start, self.dtype)
        yield kernel("mapping.any_within")(
            source=source, count=len(rows), low=self.low, high=self.high
        )
