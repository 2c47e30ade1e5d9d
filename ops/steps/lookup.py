"""Any function from 8 bits to 8 bits, as a table of 256 entries."""

from collections.abc import Iterator

import numpy as np

from ..core.model import UINT8, Array, Node, Shape, Tensor, constant
from ..core.registry import Operator
from ..core.step import Block, Call, Pointwise, Step, kernel
from ..core.tiers import Target
from .move import Move


def every_value(tensor: Tensor) -> Array:
    """The 256 values of an 8-bit tensor, in the order of a table: by their unsigned bits."""
    return np.arange(256, dtype=UINT8).view(tensor.dtype)


class TableOperator(Operator):
    """Not a builtin: what the passes put in place of a chain of elementwise nodes."""

    def shapes(self, node: Node) -> list[Shape]:
        return [node.output.shape]

    def lower(self, node: Node, target: Target) -> list[Step]:
        return [look_up(node.inputs[0], node.output, node.options.table)]


TABLE = TableOperator("TABLE", -1, 1)


def look_up(source: Tensor, output: Tensor, table: Array) -> Step:
    """The cheapest step that maps `every_value(source)` to `table`."""
    if np.array_equal(table.view(UINT8), np.arange(256)):
        return Move(source, output)
    return Lookup(source, output, table)


class Lookup(Pointwise):
    kind = "table"

    def __init__(self, source: Tensor, output: Tensor, table: Array) -> None:
        super().__init__([source], output)
        self.table = table.view(UINT8)
        self.source_type, self.output_type = source.dtype, output.dtype
        self.cycles = 0.5 * output.size
        self.packed: Tensor | None = None
        self._recognize()

    def _recognize(self) -> None:
        """Notice a table that only clamps and adds, such as a ReLU or a change of sign."""
        inputs = np.arange(256, dtype=UINT8).view(self.source_type).astype(int)
        outputs = self.table.view(self.output_type).astype(int)
        low, high = int(outputs.min()), int(outputs.max())
        offset = low - int(inputs[outputs == low].max())
        self.shifted_clamp = self.bounds = None
        if np.array_equal(outputs, np.clip(inputs + offset, low, high)):
            self.shifted_clamp = low - offset, high - offset, offset
            if offset == 0 and self.source_type == self.output_type:
                self.bounds = low, high

    def clamp(self, low: float, high: float) -> bool:
        self.table = np.clip(self.table.view(self.output_type), int(low), int(high)).view(UINT8)
        self._recognize()
        return True

    def calls_over(self, block: Block) -> Iterator[Call]:
        target = self.output.at(block.offset, UINT8)
        sizes = {"rows": block.rows, "width": block.width, "pitch": block.pitch}
        if self.shifted_clamp:
            low, high, offset = self.shifted_clamp
            source = self.inputs[0].at(block.offset, self.source_type)
            yield kernel("lookup.shifted_clamp")(
                source=source, target=target, low=low, high=high, offset=offset, **sizes
            )
            return
        self.packed = self.packed or constant(_pack(self.table))
        source = self.inputs[0].at(block.offset, UINT8)
        yield kernel("lookup.look_up")(
            source=source, target=target, table=self.packed.at(), **sizes
        )


def _pack(table: Array) -> Array:
    """The table, then its 16 rows as the differences that x86 combines, each row twice."""
    rows = table.reshape(16, 16)
    differences = rows.copy()
    differences[1:] ^= rows[:-1]
    differences[8:] ^= differences[:8]
    return np.concatenate([table, np.tile(differences, 2).ravel()])
