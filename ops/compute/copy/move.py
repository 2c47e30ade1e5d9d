"""The step for a contiguous copy. The memory plan removes most of these by aliasing the tensors."""

from ...core.algebra import Size, estimate
from ...core.elements import UINT8
from ...core.sizes import Span
from ...core.tensor import Ref, Tensor
from ..emitter import Emitter
from ..step import Step
from .call import MoveCall


class Move(Step):
    """Copies `count` elements, by default the whole source. The grid has a row for each byte."""

    kind = "copy"
    row_multiple = 64

    def __init__(
        self,
        source: Tensor,
        output: Tensor,
        source_start: Size = 0,
        output_start: Size = 0,
        count: Size | None = None,
    ) -> None:
        super().__init__([source], output)
        itemsize = source.dtype.itemsize
        self.source_offset, self.output_offset = source_start * itemsize, output_start * itemsize
        self.rows = (source.size if count is None else count) * itemsize
        self.cycles = estimate(self.rows) / 16

    def emit(self, emitter: Emitter, rows: Span, columns: Span) -> None:
        source = Ref(self.inputs[0], self.source_offset + rows.start, UINT8)
        target = Ref(self.output, self.output_offset + rows.start, UINT8)
        emitter.call(MoveCall(source=source, target=target, count=rows.length))
