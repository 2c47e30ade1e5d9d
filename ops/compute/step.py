"""Steps: what operators lower to, and what the scheduler fuses and splits."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..core.algebra import Size, estimate, larger, smaller
from ..core.sizes import Span, provably
from ..core.tensor import Tensor
from .emitter import Emitter

Bounds = tuple[float, float]
CACHED_ELEMENTS = 8192  # that are written before an epilogue reads them


def is_moderate(factor: float) -> bool:
    """Whether it may be applied in another order, with no fear of overflow or underflow."""
    return 2.0**-20 <= abs(factor) <= 2.0**20


class Block(NamedTuple):
    """A rectangle of a tensor, in elements."""

    offset: Size
    rows: Size
    width: Size
    row_stride: Size

    def flattened(self) -> Block:
        """The same elements as one row, if they are contiguous."""
        size = self.rows * self.width
        return (
            Block(self.offset, 1, size, size) if provably(self.width == self.row_stride) else self
        )


class RowWindow(NamedTuple):
    """How a step's output rows depend on the image rows of its first input."""

    images: Size
    input_height: Size
    output_height: Size
    row_units: Size = 1  # rows of the step's grid in one row of its output
    stride: int = 1
    extent: int = 1
    padding: Size = 0

    def reach(self, rows: Span) -> Span:
        """The input rows that some output rows of one image read."""
        first = rows.start * self.stride - self.padding
        last = (rows.stop - 1) * self.stride - self.padding + self.extent
        start = smaller(larger(first, 0), self.input_height)
        return Span(start, larger(smaller(last, self.input_height) - start, 0))


@dataclass(slots=True)
class Epilogue:
    """What becomes of a step's results, in this order. Fusion fills it in.

    All but the passes and observers happen in registers.
    """

    factor: float | None = None
    bounds: Bounds | None = None  # None if the step's kernels have no clamp
    addend: Tensor | None = None
    sum_bounds: Bounds = (0, 0)  # goes with the addend
    passes: list[Pointwise] = field(default_factory=list)  # in place, on each finished block
    observers: list[Observer] = field(default_factory=list)  # then they read each block

    @property
    def revisits(self) -> bool:
        """Whether each block is read again, and so should be small enough for the cache."""
        return bool(self.passes or self.observers)

    @property
    def operands(self) -> list[Tensor]:
        """What it reads at the same places as it writes the output, which may be among them."""
        addends = [self.addend] if self.addend else []
        return [tensor for step in self.passes for tensor in step.inputs] + addends


class Step:
    """Work that writes some tensors, or parts of them.

    It is a grid of `rows` by `columns` independent units, whose meaning is the step's own.
    Threads take rectangles of the grid, so a unit must write only its own elements.
    """

    kind = "step"  # shown in profiles
    rows: Size = 1
    columns: Size = 1
    row_multiple = 1  # where splits of the rows should fall
    cycles = 0.0  # a rough cost of the whole grid
    macs: Size = 0
    scratch: Size = 0  # bytes of SCRATCH that the calls use
    # Whether loads may pass the end of an input, by less than SLACK. The scheduler then hands
    # over a copy of any input that the runtime owns, in `inputs`. Stores are always exact.
    overreads = False
    failure = ""  # what it means when a kernel of this step returns nonzero
    window: RowWindow | None = None  # set if the step can run over bands of image rows
    takes_passes = False  # whether it has one output, and hands all that it writes to `finish`
    takes_addend = takes_factor = False
    is_stateful = False  # whether it touches memory that changes, and so must keep its place
    # Set if the first input's pixels, or the output's, have so many elements and may lie further
    # apart. The output's pitch also goes for the epilogue's operands, and for blocks to `finish`.
    input_channels = output_channels = 0
    input_pixel_stride = output_pixel_stride = 0  # in elements, once they do lie further apart

    def __init__(
        self, inputs: list[Tensor], *outputs: Tensor, bounds: Bounds | None = None
    ) -> None:
        # Fusion replaces these tensors with others of the same layout. So `emitter` takes
        # addresses from here, and everything else from what the constructor saved.
        self.inputs = inputs
        self.outputs = list(outputs)
        self.nodes: list[int] = []
        self.epilogue = Epilogue(bounds=bounds)

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def members(self) -> list[Step]:
        """The steps that depth-first tiling has grouped into this one, or else just this one."""
        return [self]

    @property
    def fused_kind(self) -> str:
        parts = self, *self.epilogue.passes, *self.epilogue.observers
        return " + ".join([part.kind for part in parts])

    def emit(self, emitter: Emitter, rows: Span, columns: Span) -> None:
        """Call the kernels for a rectangle of the grid, which is not empty."""
        raise NotImplementedError

    def space_input(self, row_stride: int) -> None:
        """From now on the first input lies among the channels of a wider tensor."""
        self.input_pixel_stride = row_stride

    def space_output(self, row_stride: int) -> None:
        self.output_pixel_stride = row_stride

    def keeps_rows(self, source: Tensor, width: Size) -> bool:
        """Whether its one output can take an input's place, a row of `width` elements at a time."""
        return False

    def emit_rows(self, emitter: Emitter, rows: Span, width: Size) -> None:
        """`emitter` for such rows."""
        self.emit(emitter, rows, Span(0, self.columns))

    def cost(self, rows: int, columns: int) -> float:
        """Cycles for a rectangle of the grid."""
        total = self.cycles + sum(step.cycles for step in self.epilogue.passes)
        return total * rows * columns / max(estimate(self.rows) * estimate(self.columns), 1)

    def cached_parts(
        self, emitter: Emitter, rows: Span, length: Size, multiple: int = 1
    ) -> Iterable[Span]:
        """The rows, in pieces of about `length` if passes will read each piece again."""
        return emitter.chunks(rows, length, multiple) if self.epilogue.revisits else [rows]

    def finish(self, emitter: Emitter, block: Block) -> None:
        """Run the epilogue's passes on a block of the output, while that is still in cache."""
        for step in self.epilogue.passes:
            step.pass_over(emitter, block.flattened())
        for observer in self.epilogue.observers:
            observer.observe(emitter, block.flattened())

    def reads(self) -> list[Tensor]:
        epilogue = self.epilogue
        if not (epilogue.revisits or epilogue.addend):
            return self.inputs
        fused = [tensor for tensor in epilogue.operands if tensor is not self.output]
        return self.inputs + fused + [observer.output for observer in epilogue.observers]


class Observer(Step):
    """A step that sums up its input, in any order of blocks, into an output that was cleared."""

    follows_producer = False  # whether `observe` takes any block

    def observe(self, emitter: Emitter, block: Block) -> None:
        raise NotImplementedError


class Pointwise(Step):
    """A step whose every output element depends on the same element of each input.

    Its rows are elements. It must work in place and never over-read, so that it can be a pass.
    """

    row_multiple = 64
    takes_passes = True
    as_clamp: Bounds | None = None  # set if the step does nothing but clamp
    as_factor: float | None = None  # set if it multiplies floats by a constant, and clamps
    as_float_sum: Bounds | None = None  # set, to its clamp, if it adds two floats

    def __init__(self, inputs: list[Tensor], output: Tensor, bounds: Bounds | None = None) -> None:
        super().__init__(inputs, output, bounds=bounds)
        self.rows = output.size

    def pass_over(self, emitter: Emitter, block: Block) -> None:
        raise NotImplementedError

    def keeps_rows(self, source: Tensor, width: Size) -> bool:
        return source.dtype.itemsize == self.output.dtype.itemsize

    def emit_rows(self, emitter: Emitter, rows: Span, width: Size) -> None:
        self.emit(emitter, Span(rows.start * width, rows.length * width), Span(0, 1))

    def emit(self, emitter: Emitter, rows: Span, columns: Span) -> None:
        for part in self.cached_parts(emitter, rows, CACHED_ELEMENTS, self.row_multiple):
            block = Block(part.start, 1, part.length, part.length)
            self.pass_over(emitter, block)
            self.finish(emitter, block)
