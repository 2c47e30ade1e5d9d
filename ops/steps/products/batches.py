"""The product of many pairs of matrices, which may lie anywhere in their tensors."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ...core.algebra import Size
from ...core.model import Array, Tensor
from ...core.sizes import Shape, Span, is_one, product
from ...core.step import Block, Step
from ...core.tiers import Target
from ...core.walk import Walk
from ...numerics.scaling import Scaling
from ..layout import Layout, Loop, merged
from ..mapping import lined_up
from ..progression import offset_of
from ..strided import View, copy
from ..weights import Weights
from .arriving import Matrices
from .gemm import Gemm
from .patches import Geometry, PatchBlock


class Product(NamedTuple):
    """The last two axes of each layout are a matrix's, and the others broadcast."""

    left: Layout
    right: Layout
    result: Layout
    scaling: Scaling
    bias: Tensor | None = None

    def steps(self, target: Target, constant: Array | None = None) -> list[Step]:
        """`constant` is the right operand as [matrix, column, depth], if it is known.

        An operand is copied only if the kernels cannot take its strides.
        """
        left, right, result = self[:3]
        weights = Weights(right.tensor, self.bias)
        before, after = weights.steps, []
        if not has_rows(left):
            left = left.gathered(before)
        if not has_rows(result):
            result = Layout.of(result.tensor.like(result.shape))
            after = copy(View.of(result.tensor, self.result.view.shape), self.result.view)
        if constant is None and not (has_rows(right) or has_rows(right.swapped())):
            right = right.gathered(before)
        elements = Matrices(right, left.tensor) if constant is None else constant
        step: Step
        if is_one(product(right.shape[:-2])) and left.is_whole and result.is_whole:
            geometry = Geometry.matrix(product(result.shape[:-1]), left.shape[-1])
            step = Gemm(
                left.tensor, result.tensor, geometry, weights, elements, self.scaling, target
            )
        else:
            step = BatchedGemm(
                left, right.shape[:-2], result, weights, elements, self.scaling, target
            )
        return [*before, step, *after]


def has_rows(matrices: Layout) -> bool:
    return matrices.is_contiguous(-1) and matrices.stride(-2) is not None


class BatchedGemm(Gemm):
    """Each batch of rows has its own left and right matrix, and its own place in the output."""

    def __init__(
        self,
        left: Layout,
        right_batches: Shape,
        result: Layout,
        weights: Weights,
        elements: Array | Matrices,
        scaling: Scaling,
        target: Target,
    ) -> None:
        *batches, self.height, _ = result.shape
        self.left, self.result, self.batches = left, result, product(batches)
        numbers = Layout.of(Tensor(left.tensor.dtype, (*right_batches, 1, 1)))
        self.lefts, self.rights, self.results = (
            _batch_loops(layout, tuple(batches)) for layout in (left, numbers, result)
        )
        self.matrices = 1 if isinstance(elements, Matrices) else len(elements)
        geometry = Geometry.matrix(self.batches * self.height, left.shape[-1])
        super().__init__(left.tensor, result.tensor, geometry, weights, elements, scaling, target)
        self.window = None
        self.reads_rows = left.is_whole and is_one(self.rows * left.shape[-1] // left.tensor.size)
        self.writes_rows = result.is_whole

    def _tile_rows(self) -> Size:
        return self.height

    def _lane_groups(self) -> int:
        return self.matrices

    def blocks(self, walk: Walk, rows: Span) -> Iterator[tuple[PatchBlock, Size]]:
        pitch, source = self.left.pitch, self.inputs[0]
        for batch, part in walk.periods(rows, self.height, self.batches):
            origin = self.left.offset + offset_of(batch, self.lefts)
            corner = self.result.offset + offset_of(batch, self.results)
            for block in self.patches.strided_blocks(walk, source, part, origin, pitch):
                first_range = origin // self.geometry.channels + block.rows.start
                block = block._replace(
                    corner=corner, first_range=first_range if self.dynamic else 0
                )
                yield block, offset_of(batch, self.rights)

    def placements(self, walk: Walk, block: PatchBlock) -> Iterator[tuple[Size, Block]]:
        rows, pitch = block.rows, self.result.pitch
        yield 0, Block(block.corner + rows.start * pitch, rows.length, self.channels, pitch)


def _batch_loops(matrices: Layout, batches: Shape) -> tuple[Loop, ...]:
    """An operand's loops over the output's batches."""
    shape = lined_up(matrices.shape[:-2], batches)
    axes = ((),) * (len(batches) + 2 - len(matrices.axes)) + matrices.axes[:-2]
    return merged(
        loop
        for size, axis, count in zip(shape, axes, batches)
        for loop in ([(count, 0)] if is_one(size) else axis)
    )
