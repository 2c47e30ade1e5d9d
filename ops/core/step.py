"""Steps: what operators lower to, and what the scheduler fuses and splits."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from .model import SCRATCH, Ref, Tensor

Argument = Ref | int | float


class Kernel(NamedTuple):
    """One specialization of a kernel: a builder, and the settings that change its code."""

    builder: str  # "module.function" in ops/kernels, or a full dotted name
    settings: tuple[tuple[str, Any], ...]

    def __call__(self, **arguments: Argument) -> Call:
        return Call(self, arguments)

    def __str__(self) -> str:
        settings = " ".join(f"{name}={value}" for name, value in self.settings)
        return f"{self.builder.rpartition('.')[2]} {settings}".strip()


def kernel(builder: str, /, **settings: Any) -> Kernel:
    """Settings must be hashable, and their `repr` must identify them: it keys the cache."""
    return Kernel(builder, tuple(sorted(settings.items())))


class Call(NamedTuple):
    """A kernel and its arguments: a Ref arrives as a pointer, a float as float32."""

    kernel: Kernel
    arguments: dict[str, Argument]

    def in_scratch(self, places: dict[Tensor, int]) -> Call:
        """Turn references to some tensors into SCRATCH, where each starts at the given byte."""
        for name, value in self.arguments.items():
            if isinstance(value, Ref) and value.tensor in places:
                offset = places[value.tensor] + value.offset
                self.arguments[name] = Ref(SCRATCH, offset, value.dtype)
        return self


class Block(NamedTuple):
    """A rectangle of a tensor, in elements."""

    offset: int
    rows: int
    width: int
    pitch: int

    def flattened(self) -> Block:
        """The same elements as one row, if they are contiguous."""
        size = self.rows * self.width
        return Block(self.offset, 1, size, size) if self.width == self.pitch else self


@dataclass(frozen=True)
class RowWindow:
    """How a step's output rows depend on the image rows of its first input."""

    images: int
    input_height: int
    output_height: int
    stride: int = 1
    extent: int = 1
    padding: int = 0

    def reach(self, rows: range) -> range:
        """The input rows that some output rows of one image read."""
        first = rows.start * self.stride - self.padding
        last = (rows.stop - 1) * self.stride - self.padding + self.extent
        start = min(max(first, 0), self.input_height)
        return range(start, max(start, min(last, self.input_height)))


class Step:
    """Work that writes one tensor, or part of one.

    It is a grid of `rows` by `columns` independent units, whose meaning is the step's own.
    Threads take rectangles of the grid, so a unit must write only its own elements.
    """

    kind = "step"  # shown in profiles
    rows = 1
    columns = 1
    row_multiple = 1  # where splits of the rows should fall
    cycles = 0.0  # a rough cost of the whole grid
    macs = 0
    scratch = 0  # bytes of SCRATCH that the calls use
    # Whether loads may pass the end of an input, by less than SLACK. The scheduler then hands
    # over a copy of any input that the runtime owns, in `inputs`. Stores are always exact.
    overreads = False
    failure = ""  # what it means when a kernel of this step returns nonzero
    window: RowWindow | None = None  # set if the step can run over bands of image rows
    takes_epilogue = False  # whether `calls` passes all that it writes to `finish`

    def __init__(self, inputs: list[Tensor], output: Tensor) -> None:
        # Passes replace these tensors with others of the same layout. So `calls` takes
        # addresses from here, and everything else from what the constructor saved.
        self.inputs = inputs
        self.output = output
        self.nodes: list[int] = []
        self.epilogue: list[Pointwise] = []

    def calls(self, rows: range, columns: range) -> Iterator[Call]:
        raise NotImplementedError

    def cost(self, rows: int, columns: int) -> float:
        """Cycles for a rectangle of the grid."""
        whole = self.cycles + sum(step.cycles for step in self.epilogue)
        return whole * rows * columns / max(self.rows * self.columns, 1)

    def clamp(self, low: float, high: float) -> bool:
        """Also clamp the stored values, if that is free. Returns whether it did."""
        return False

    def absorb(self, follower: Pointwise) -> bool:
        """Do the work of `follower` in registers, if possible. Returns whether it did."""
        return False

    def finish(self, block: Block) -> Iterator[Call]:
        """Run the epilogue on a block of the output, while that is still in cache."""
        for step in self.epilogue:
            yield from step.calls_over(block.flattened())

    def reads(self) -> list[Tensor]:
        fused = [t for step in self.epilogue for t in step.inputs if t is not self.output]
        return self.inputs + fused


class Pointwise(Step):
    """A step whose every output element depends on the same element of each input.

    Its rows are elements. It must work in place and never over-read, so that it can be an epilogue.
    """

    row_multiple = 64
    takes_epilogue = True
    bounds: tuple[float, float] | None = None  # set if the step does nothing but clamp
    float_sum: tuple[float, float] | None = None  # set, to its clamp, if it adds two floats

    def __init__(self, inputs: list[Tensor], output: Tensor) -> None:
        super().__init__(inputs, output)
        self.rows = output.size

    def calls_over(self, block: Block) -> Iterator[Call]:
        raise NotImplementedError

    def calls(self, rows: range, columns: range) -> Iterator[Call]:
        length = 8192 if self.epilogue else len(rows)
        for part in chunks(rows, length, self.row_multiple):
            block = Block(part.start, 1, len(part), len(part))
            yield from self.calls_over(block)
            yield from self.finish(block)


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def split(whole: range, parts: int, multiple: int = 1) -> list[range]:
    """At most `parts` even pieces, cut at multiples. None is shorter than `multiple`, if the
    whole is not."""
    units = max(len(whole) // multiple, 1)
    parts = max(min(parts, units), 1)
    cuts = [whole.start + ceil_div(units * part, parts) * multiple for part in range(parts)]
    return [range(start, stop) for start, stop in zip(cuts, [*cuts[1:], whole.stop])]


def chunks(whole: range, length: int, multiple: int = 1) -> list[range]:
    """Even pieces of about `length` or less."""
    return split(whole, ceil_div(len(whole), max(length, 1)), multiple)


def by_period(whole: range, period: int) -> Iterator[tuple[int, range]]:
    """Cut at multiples of `period`: each period's number, and the part that falls inside it."""
    for number in range(whole.start // period, ceil_div(whole.stop, period)):
        base = number * period
        yield number, range(max(whole.start - base, 0), min(whole.stop - base, period))
