"""A contiguous copy. The memory plan makes most of these free, by sharing the bytes."""

from collections.abc import Iterator

from ..core.model import UINT8, Tensor
from ..core.step import Call, Step, kernel


class Move(Step):
    """Copies `count` elements, by default the whole source. Its rows are bytes."""

    kind = "copy"
    row_multiple = 64

    def __init__(
        self,
        source: Tensor,
        output: Tensor,
        source_start: int = 0,
        output_start: int = 0,
        count: int | None = None,
    ) -> None:
        super().__init__([source], output)
        itemsize = source.dtype.itemsize
        self.source_offset, self.output_offset = source_start * itemsize, output_start * itemsize
        self.rows = (source.size if count is None else count) * itemsize
        self.cycles = self.rows / 16

    def calls(self, rows: range, columns: range) -> Iterator[Call]:
        yield kernel("staging.move")(
            source=self.inputs[0].at(0, UINT8).advance(self.source_offset + rows.start),
            target=self.output.at(0, UINT8).advance(self.output_offset + rows.start),
            count=len(rows),
        )
