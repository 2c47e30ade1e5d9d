"""The step for ARG_MAX and ARG_MIN. Its thresholds and cycle counts are estimates."""

from ...core.algebra import estimate, larger
from ...core.elements import BOOL, BYTES, INT8, UINT8
from ...core.sizes import Span, fixed_or, floor_power, is_one, product, provably, varies
from ...core.tensor import Ref, Tensor
from ..emitter import Emitter
from ..step import Step
from .call import BYTE_ROWS, ArgmaxByteRowsCall, ArgmaxCall, ArgmaxColumnsCall, ArgmaxRowsCall

# The kernel for byte rows is unrolled and compiled for each length, so its rows must be short.
_LONGEST_BYTE_ROW = 64
# The keys and the positions of so many lanes each take four NEON registers, or two of AVX2's.
_WIDEST_BLOCK = 16


class Argmax(Step):
    """Finds the position of the greatest element along an axis, or of the `least`.

    The grid's rows are the positions before the axis, and its columns are blocks of the positions
    after it. A partial last block overlaps the one before it, so those two make one column.
    """

    kind = "argmax"

    def __init__(self, source: Tensor, output: Tensor, axis: int, least: bool) -> None:
        super().__init__([source], output)
        self.dtype = UINT8 if source.dtype == BOOL else source.dtype
        self.length = source.shape[axis]
        self.inner = product(source.shape[axis + 1 :])
        self.block = min(floor_power(fixed_or(self.inner, _WIDEST_BLOCK)), _WIDEST_BLOCK)
        self.rows = product(source.shape[:axis])
        self.columns = larger(self.inner // self.block, 1)
        self.flip = -1 if least else 0  # Inverting the bits reverses the order.
        self.cycles = estimate(source.size) / 3 + 8 * estimate(output.size) / self.block
        is_short = not varies(self.length) and self.length <= _LONGEST_BYTE_ROW
        if is_one(self.inner) and self.dtype in BYTES and is_short:
            # `emit` takes this multiple as the sign that the kernel for byte rows applies.
            self.row_multiple = BYTE_ROWS
            self.cycles = estimate(source.size) / 8 + 2 * estimate(output.size)

    def emit(self, emitter: Emitter, rows: Span, columns: Span) -> None:
        first, width, _ = columns.in_elements(self.columns, self.block, self.inner)
        source = self.inputs[0].at(rows.start * self.length * self.inner + first, self.dtype)
        target = self.output.at(rows.start * self.inner + first)

        def call(signature: type[ArgmaxCall], source: Ref, flip: int, **settings: int) -> None:
            emitter.call(
                signature(
                    source=source,
                    target=target,
                    rows=rows.length,
                    length=self.length,
                    width=width,
                    row_stride=self.inner,
                    flip=flip,
                    **settings,
                )
            )

        if not is_one(self.inner):
            for lanes in emitter.cases(width, (1, self.block)):
                call(ArgmaxColumnsCall, source, self.flip, lanes=lanes)
            return
        for group in emitter.cases(rows.length, sorted({1, self.row_multiple})):
            if group == BYTE_ROWS:
                # Flipping the sign bit orders int8s as unsigned bytes.
                flip = self.flip ^ 0x80 if self.dtype == INT8 else self.flip
                unsigned = source._replace(dtype=UINT8)
                call(ArgmaxByteRowsCall, unsigned, flip, row_length=int(self.length))
                continue
            widest = _WIDEST_BLOCK if provably(self.length > 64) else 8
            for lanes in emitter.cases(self.length, sorted({1, 2, 4, 8, widest})):
                call(ArgmaxRowsCall, source, self.flip, lanes=lanes)
