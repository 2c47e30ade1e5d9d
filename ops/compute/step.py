"""Steps: what operators lower to, and what the scheduler fuses and splits among threads."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..core.algebra import Size, estimate
from ..core.elements import Bounds
from ..core.sizes import Span, provably
from ..core.tensor import Tensor
from .emitter import Emitter

# A step writes about this many elements before its post-ops read them again. As float32s they take
# 32 KiB, which is a typical level 1 cache. This is an estimate.
CACHED_ELEMENTS = 8192


def is_moderate(factor: float) -> bool:
    """Whether a factor may be applied in another order, with no fear of overflow or underflow.

    The limits are an estimate, far inside float32's range.
    """
    return 2.0**-20 <= abs(factor) <= 2.0**20


class Block(NamedTuple):
    """A rectangle of a tensor, in elements."""

    offset: Size
    rows: Size
    width: Size
    row_stride: Size

    def flattened(self) -> Block:
        """Return the same elements as one row, if they are contiguous."""
        size = self.rows * self.width
        if provably(self.width == self.row_stride):
            return Block(self.offset, rows=1, width=size, row_stride=size)
        return self


class RowWindow(NamedTuple):
    """How a step's output rows depend on the image rows of its first input."""

    images: Size
    input_height: Size
    output_height: Size
    row_units: Size = 1  # `tile_rows` rows of the output are so many rows of the step's grid.
    stride: int = 1
    # One output row reads a range of so many input rows.
    extent: int = 1
    padding: Size = 0  # So many rows of padding precede the input's first.
    tile_rows: int = 1  # The step computes this many rows at a time.
    # An image of the input or the output lies as so many planes, each of which has all its rows.
    input_planes: int = 1
    output_planes: int = 1

    @classmethod
    def of_image(cls, image: Tensor, planes: int = 1, by_pixels: bool = False) -> RowWindow | None:
        """Return the window of a step that keeps to each row of a tensor, if that is an image.

        The step's grid has a row for each element, or else `by_pixels`.
        """
        if image.rank != 4 or not (planes == 1 or provably(image.shape[1] == planes)):
            return None
        if planes > 1:
            images, _, height, width = image.shape
            return cls(images, height, height, width, input_planes=planes, output_planes=planes)
        images, height, width, channels = image.shape
        return cls(images, height, height, width if by_pixels else width * channels)


@dataclass(slots=True)
class Epilogue:
    """What happens to a step's results, in the order of the fields. Fusion fills it in.

    Everything up to `sum_bounds` happens in registers.
    """

    factor: float | None = None
    bounds: Bounds | None = None  # It is None if the step's kernels have no clamp.
    addend: Tensor | None = None
    sum_bounds: Bounds = (0, 0)  # This clamps the sum with the addend.
    # These post-ops run in place on each finished block of the output.
    post_ops: list[Pointwise] = field(default_factory=list)
    observers: list[Observer] = field(default_factory=list)  # These then read each block.

    @property
    def revisits(self) -> bool:
        """Whether each block is read again, and so should be small enough for the cache."""
        return bool(self.post_ops or self.observers)

    @property
    def operands(self) -> list[Tensor]:
        """The tensors that it reads element by element, which may include the output itself."""
        addends = [self.addend] if self.addend else []
        return [tensor for step in self.post_ops for tensor in step.inputs] + addends


class Step:
    """Work that writes some tensors, or parts of them.

    It is a grid of `rows` by `columns` independent units, whose meaning is the step's own.
    Threads take rectangles of the grid, so a unit must write only its own elements.
    """

    kind = "step"  # Reports and profiles show this name.
    rows: Size = 1
    columns: Size = 1
    row_multiple = 1  # Splits of the rows should fall on multiples of this.
    cycles = 0.0  # This is a rough cost of the whole grid.
    macs: Size = 0
    scratch: Size = 0  # The calls use this many bytes of SCRATCH.
    # If this is set, loads may pass the end of an input by less than SLACK. The scheduler then
    # replaces any of the `inputs` that the runtime owns by a padded copy. Stores are always exact.
    overreads = False
    failure = ""  # This is the error to report if one of the step's kernels returns nonzero.
    window: RowWindow | None = None  # It is set if the step can run over bands of image rows.
    windowed_inputs = 1  # The window holds for this many inputs. The others are read whole.
    weight_bytes = 0  # It reads about so many bytes of constants, however few rows it runs on.
    # If this is set, the step can take post-ops: it has one output, and hands every block that it
    # writes to `finish`.
    takes_post_ops = False
    # These say whether its kernels apply the epilogue's addend and factor.
    takes_addend = takes_factor = False
    # If this is set, the step touches memory that changes, and so must keep its place.
    is_stateful = False
    # A step sets these to the channels of its first input and its output, if it can work on pixels
    # that are further apart than that, among the channels of a wider tensor. 0 means it cannot. The
    # output's stride also holds for the epilogue's operands, and for blocks that go to `finish`.
    input_channels = output_channels = 0
    # The pixel strides count elements, and are 0 while the pixels are contiguous.
    input_pixel_stride = output_pixel_stride = 0

    def __init__(
        self, inputs: list[Tensor], *outputs: Tensor, bounds: Bounds | None = None
    ) -> None:
        # Fusion replaces these tensors with others of the same layout. So `emit` must take
        # addresses from here, and everything else from what the constructor saved.
        self.inputs = inputs
        self.outputs = list(outputs)
        self.nodes: list[int] = []  # These are the indices of the model's nodes that it runs.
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
        parts = self, *self.epilogue.post_ops, *self.epilogue.observers
        return " + ".join([part.kind for part in parts])

    def emit(self, emitter: Emitter, rows: Span, columns: Span) -> None:
        """Call the kernels for a rectangle of the grid, which is not empty."""
        raise NotImplementedError

    def row_window(self, planes: int) -> RowWindow | None:
        """Return the `window`, given that the output's reader takes it as so many planes."""
        return self.window

    def set_input_stride(self, pixel_stride: int) -> None:
        """Note that the first input now lies in a wider tensor, with this pixel stride."""
        self.input_pixel_stride = pixel_stride

    def set_output_stride(self, pixel_stride: int) -> None:
        """Note that the output now lies in a wider tensor, with this pixel stride."""
        self.output_pixel_stride = pixel_stride

    def keeps_rows(self, source: Tensor, width: Size) -> bool:
        """Whether its one output can overwrite `source`, a row of `width` elements at a time."""
        return False

    def emit_rows(self, emitter: Emitter, rows: Span, width: Size) -> None:
        """Call the kernels for some rows of `width` elements. `keeps_rows` must be true."""
        self.emit(emitter, rows, Span(0, self.columns))

    def cost(self, rows: int, columns: int) -> float:
        """Estimate the cycles for a rectangle of the grid."""
        total = self.cycles + sum(step.cycles for step in self.epilogue.post_ops)
        return total * rows * columns / max(estimate(self.rows) * estimate(self.columns), 1)

    def cached_parts(
        self, emitter: Emitter, rows: Span, length: Size, multiple: int = 1
    ) -> Iterable[Span]:
        """Loop over the rows, in pieces of about `length` if the epilogue reads each one again."""
        return emitter.chunks(rows, length, multiple) if self.epilogue.revisits else [rows]

    def finish(self, emitter: Emitter, block: Block) -> None:
        """Run the post-ops and observers on a block of the output, while it is still in cache."""
        for step in self.epilogue.post_ops:
            step.emit_block(emitter, block.flattened())
        for observer in self.epilogue.observers:
            observer.observe(emitter, block.flattened())

    def reads(self) -> list[Tensor]:
        """Return all the tensors that the step and its epilogue read."""
        epilogue = self.epilogue
        if not (epilogue.revisits or epilogue.addend):
            return self.inputs
        fused = [tensor for tensor in epilogue.operands if tensor is not self.output]
        return self.inputs + fused + [observer.output for observer in epilogue.observers]


class Observer(Step):
    """A step that reduces its input, in any order of blocks, into an output that was cleared."""

    follows_producer = False  # If this is set, `observe` takes any block of the input.

    def observe(self, emitter: Emitter, block: Block) -> None:
        raise NotImplementedError


class Pointwise(Step):
    """A step whose every output element depends only on the same element of each input.

    Its grid has a row for each element. It must work in place and never over-read, so that it can
    be a post-op of another step.
    """

    row_multiple = 64  # So many elements are whole vectors and cache lines, whatever their type.
    takes_post_ops = True
    as_clamp: Bounds | None = None  # It is set if the step does nothing but clamp.
    # It is set if the step multiplies floats by a constant, and clamps.
    as_factor: float | None = None
    # It is set, to the step's clamp, if the step adds two floats.
    as_float_sum: Bounds | None = None

    def __init__(self, inputs: list[Tensor], output: Tensor, bounds: Bounds | None = None) -> None:
        super().__init__(inputs, output, bounds=bounds)
        self.rows = output.size

    @property
    def windowed_inputs(self) -> int:  # type: ignore[override]
        return len(self.inputs)

    def row_window(self, planes: int) -> RowWindow | None:
        return RowWindow.of_image(self.output, planes)

    def emit_block(self, emitter: Emitter, block: Block) -> None:
        """Call the kernels for one block of the output."""
        raise NotImplementedError

    def keeps_rows(self, source: Tensor, width: Size) -> bool:
        return source.dtype.itemsize == self.output.dtype.itemsize

    def emit_rows(self, emitter: Emitter, rows: Span, width: Size) -> None:
        self.emit(emitter, Span(rows.start * width, rows.length * width), Span(0, 1))

    def emit(self, emitter: Emitter, rows: Span, columns: Span) -> None:
        for part in self.cached_parts(emitter, rows, CACHED_ELEMENTS, self.row_multiple):
            block = Block(part.start, rows=1, width=part.length, row_stride=part.length)
            self.emit_block(emitter, block)
            self.finish(emitter, block)
