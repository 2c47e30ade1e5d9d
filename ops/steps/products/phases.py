"""The product for one phase of a transpose convolution's stride."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...core.algebra import Size
from ...core.sizes import Span
from ...core.step import Block
from ...core.walk import Walk
from .gemm import Gemm


class PhaseGemm(Gemm):
    """A convolution whose pixels are every `strides`-th of the output, from `phase` on."""

    def __init__(self, phase: tuple[int, ...], strides: tuple[int, ...], *arguments: Any) -> None:
        super().__init__(*arguments)
        self.phase, self.strides = phase, strides
        _, self.output_height, self.output_width, _ = self.output.shape
        self.window = None

    def _tile_rows(self) -> Size:
        return self.geometry.width.outputs

    def placements(self, walk: Walk, rows: Span) -> Iterator[tuple[Size, Block]]:
        images, _, height, width, _, _ = self.geometry
        for row, pixels in walk.periods(rows, width.outputs, images * height.outputs):
            y = row // height.outputs * self.output_height
            y += self.phase[0] + row % height.outputs * self.strides[0]
            pixel = y * self.output_width + self.phase[1] + pixels.start * self.strides[1]
            channels, done = self.channels, row * width.outputs + pixels.start - rows.start
            yield done, Block(pixel * channels, pixels.length, channels, self.strides[1] * channels)
