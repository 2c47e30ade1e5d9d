"""The product for one phase of a transpose convolution's stride."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...core.step import Block, by_period
from .gemm import Gemm


class PhaseGemm(Gemm):
    """A convolution whose pixels are every `strides`-th of the output, from `phase` on."""

    def __init__(self, phase: tuple[int, ...], strides: tuple[int, ...], *arguments: Any) -> None:
        super().__init__(*arguments)
        self.phase, self.strides = phase, strides
        _, self.output_height, self.output_width, _ = self.output.shape
        self.window = None

    def _tile_rows(self) -> int:
        return self.geometry.width.outputs

    def placements(self, rows: range) -> Iterator[Block]:
        for row, pixels in by_period(rows, self.geometry.width.outputs):
            image, y = divmod(row, self.geometry.height.outputs)
            y = image * self.output_height + self.phase[0] + y * self.strides[0]
            pixel = y * self.output_width + self.phase[1] + pixels.start * self.strides[1]
            channels = self.channels
            yield Block(pixel * channels, len(pixels), channels, self.strides[1] * channels)
