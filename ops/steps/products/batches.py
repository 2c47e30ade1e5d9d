"""The product of many pairs of matrices."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...core.model import Array
from ...core.step import by_period
from .gemm import Gemm
from .patches import PatchBlock


class BatchedGemm(Gemm):
    """Each batch of rows has its own left and right matrix, by number."""

    def __init__(self, lefts: Array, rights: Array, *arguments: Any) -> None:
        self.lefts, self.rights = lefts.tolist(), rights.tolist()
        super().__init__(*arguments)
        self.window = None

    def _tile_rows(self) -> int:
        return self.rows // len(self.lefts)

    def blocks(self, rows: range) -> Iterator[tuple[PatchBlock, int]]:
        height = self._tile_rows()
        for batch, part in by_period(rows, height):
            own = range(batch * height + part.start, batch * height + part.stop)
            shift = (self.lefts[batch] - batch) * height
            for block in self.patches.blocks(self.inputs[0], own, shift):
                yield block, self.rights[batch]
