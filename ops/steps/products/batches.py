"""The product of many pairs of matrices."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ...core.algebra import Size
from ...core.sizes import Shape, Span, is_one, product, surely
from ...core.walk import Walk
from ..mapping import lined_up
from ..progression import offset_of
from .gemm import Gemm
from .patches import PatchBlock


class BatchedGemm(Gemm):
    """Each batch of rows has its own left and right matrix.

    `shapes` are the batch dimensions of the left operand, the right one and the output.
    """

    def __init__(self, shapes: Sequence[Shape], height: Size, *arguments: Any) -> None:
        self.lefts, self.rights = (_axes(shape, shapes[2]) for shape in shapes[:2])
        self.batches, self.height = product(shapes[2]), height
        super().__init__(*arguments)
        self.window = None

    def _tile_rows(self) -> Size:
        return self.height

    def blocks(self, walk: Walk, rows: Span) -> Iterator[tuple[PatchBlock, Size]]:
        for batch, part in walk.periods(rows, self.height, self.batches):
            shift = (offset_of(batch, self.lefts) - batch) * self.height
            own, depth = part.shifted(batch * self.height), self.geometry.channels
            for block in self.patches.strided_blocks(
                walk, self.inputs[0], own, shift * depth, depth
            ):
                yield (
                    block._replace(first_range=block.rows.start + shift),
                    offset_of(batch, self.rights),
                )


def _axes(shape: Shape, whole: Shape) -> list[tuple[Size, Size]]:
    """The count and the operand's step along each of the output's batch dimensions."""
    shape = lined_up(shape, whole)
    if surely(product(shape) == product(whole)):
        return [(product(whole), 1)]
    steps = (0 if is_one(size) else product(shape[at + 1 :]) for at, size in enumerate(shape))
    return list(zip(whole, steps))
