"""ARG_MAX and ARG_MIN."""

import math
from collections.abc import Iterator

from .model import BOOL, BYTES, FLOAT32, INT8, INT32, UINT8, Node, Shape, Tensor, require
from .operands import integers, require_index_output, require_indices, resolve_axis
from .registry import Operator, register
from .step import Call, Step, kernel
from .strided import floor_power
from .tiers import Target

BYTE_ROWS = 8  # rows that `kernels.argmax.in_byte_rows` searches at once
_LONGEST_BYTE_ROW = 64
_WIDEST_BLOCK = 16


def _axis(node: Node) -> int:
    return resolve_axis(integers(node.inputs[1], 1)[0], node.inputs[0].rank)


class ArgExtreme(Operator):
    types = (FLOAT32, *BYTES, INT32, BOOL)
    arity = (2, 2)
    options = (("output_type", "i4"),)
    value_inputs = (1,)
    notes = "int32 or int64 output; the first of equals wins"

    def __init__(self, name: str, code: int, least: bool) -> None:
        super().__init__(name, code, max_version=3)
        self.least = least

    def check(self, node: Node) -> None:
        require_indices(node.inputs[1])
        require_index_output(node)

    def shapes(self, node: Node) -> list[Shape]:
        shape, axis = node.inputs[0].shape, _axis(node)
        require(shape[axis], "its axis is empty")
        return [(*shape[:axis], *shape[axis + 1 :])]

    def lower(self, node: Node, target: Target) -> list[Step]:
        return [Search(node.inputs[0], node.output, _axis(node), self.least)]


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


register(ArgExtreme("ARG_MAX", 56, least=False), ArgExtreme("ARG_MIN", 79, least=True))
