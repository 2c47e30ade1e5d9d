"""The step that finds the position of the greatest or least element along an axis."""

import math
from collections.abc import Iterator

from ..core.model import BOOL, BYTES, INT8, UINT8, Tensor
from ..core.step import Call, Step, kernel
from .strided import floor_power

BYTE_ROWS = 8  # rows that `kernels.argmax.in_byte_rows` searches at once
_LONGEST_BYTE_ROW = 64
_WIDEST_BLOCK = 16


class Search(Step):
    """Its rows are the positions before the axis, and its columns are blocks of those after it.

    The last block overlaps the one before it, so those two make one column.
    """

    kind = "argmax"

    def __init__(self, source: Tensor, output: Tensor, axis: int, least: bool) -> None:
        super().__init__([source], output)
        self.dtype = UINT8 if source.dtype == BOOL else source.dtype
        self.length, self.inner = source.shape[axis], math.prod(source.shape[axis + 1 :])
        self.block = min(floor_power(self.inner), _WIDEST_BLOCK)
        self.rows, self.columns = output.size // self.inner, self.inner // self.block
        self.flip = -1 if least else 0  # inverting the bits reverses the order
        self.cycles = source.size / 3 + 8 * output.size / self.block
        if self.inner > 1:
            self.kernel = kernel("argmax.in_columns", lanes=self.block)
        elif self.dtype in BYTES and self.length <= _LONGEST_BYTE_ROW and self.rows >= BYTE_ROWS:
            self.kernel = kernel("argmax.in_byte_rows", length=self.length)
            self.flip ^= 0x80 if self.dtype == INT8 else 0
            self.dtype, self.row_multiple = UINT8, BYTE_ROWS
            self.cycles = source.size / 8 + 2 * output.size
        else:
            lanes = min(floor_power(self.length), _WIDEST_BLOCK if self.length > 64 else 8)
            self.kernel = kernel("argmax.in_rows", lanes=lanes)

    def calls(self, rows: range, columns: range) -> Iterator[Call]:
        first = columns.start * self.block
        stop = self.inner if columns.stop == self.columns else columns.stop * self.block
        yield self.kernel(
            source=self.inputs[0].at(rows.start * self.length * self.inner + first, self.dtype),
            target=self.output.at(rows.start * self.inner + first),
            rows=len(rows),
            length=self.length,
            width=stop - first,
            pitch=self.inner,
            flip=self.flip,
        )
