"""The step that blends four pixels into each of its outputs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..core.model import (
    FLOAT32,
    INT8,
    INT16,
    INT32,
    INT64,
    SCRATCH,
    Array,
    Tensor,
    constant,
)
from ..core.step import Block, Call, Step, by_period, chunks, kernel
from ..core.tiers import Target
from .strided import floor_power

FIXED_POINT_BITS = 10
# With no more fractional bits in the two weights, the reference's uint8 arithmetic never rounds.
_EXACT_FLOAT_BITS = 14
# The fractional bits of a blend of bytes, by the type that holds it.
BLEND_BITS = {INT16: 8, INT32: 2 * FIXED_POINT_BITS}


class Samples(NamedTuple):
    """For each output along an axis: two inputs, and the weight of the second."""

    lower: Array
    upper: Array
    fraction: Array

    @property
    def bits(self) -> int:
        """The fractional bits that the weights need, or many if fixed point cannot hold them."""
        enough = (n for n in range(FIXED_POINT_BITS + 1) if not np.any(self.fraction * 2**n % 1))
        return next(enough, 32)


class Bilinear(Step):
    """Its rows are output rows.

    Where the order of operations cannot matter, it blends each source row across just once,
    and then whole rows at a time. Other uint8 images follow the reference's order.
    """

    kind = "resize"
    takes_epilogue = True

    def __init__(
        self, source: Tensor, output: Tensor, down: Samples, across: Samples, target: Target
    ) -> None:
        super().__init__([source], output)
        self.dtype, (images, self.height, width, self.channels) = source.dtype, source.shape
        self.output_height, self.output_width = output.shape[1:3]
        self.source_pitch, self.pitch = width * self.channels, self.output_width * self.channels
        bits = down.bits + across.bits
        separable = self.dtype in (FLOAT32, INT8) or bits <= _EXACT_FLOAT_BITS
        self.blend: np.dtype[Any] = FLOAT32
        scales = 1, 1
        if separable and self.dtype != FLOAT32:
            self.blend = INT16 if bits <= BLEND_BITS[INT16] else INT32
            scales = 1 << down.bits, 1 << BLEND_BITS[self.blend] - down.bits
        self.tables = {
            **_tables("row", down, 1, scales[0], self.blend),
            **_tables("column", across, self.channels, scales[1], self.blend),
        }
        staged = self.pitch if separable else self.source_pitch
        widest = 32 if self.blend == INT16 else 16
        self.kernel = kernel(
            "resize.separable" if separable else "resize.in_order",
            block=min(floor_power(self.channels), 16),
            lanes=min(floor_power(staged), widest),
        )
        self.scratch = 2 * staged * self.blend.itemsize
        self.rows = images * self.output_height
        self.band_rows = target.level2_bytes // 2 // (self.pitch * self.dtype.itemsize)
        blended = min(self.height, 2 * self.output_height) if separable else self.output_height
        pixel_cycles = 4 + 3 * self.channels / target.tier.lanes
        self.cycles = images * blended * self.output_width * pixel_cycles
        self.cycles += output.size * self.blend.itemsize / (2 * target.tier.lanes)

    def calls(self, rows: range, columns: range) -> Iterator[Call]:
        tables = {name: table.at() for name, table in self.tables.items()}
        for image, part in by_period(rows, self.output_height):
            first_row = image * self.output_height
            for band in chunks(part, max(self.band_rows, 8)) if self.epilogue else [part]:
                yield self.kernel(
                    **tables,
                    source=self.inputs[0].at(image * self.height * self.source_pitch, self.dtype),
                    target=self.output.at(first_row * self.pitch, self.dtype),
                    staged=SCRATCH.at(0, self.blend),
                    first_row=band.start,
                    stop_row=band.stop,
                    source_pitch=self.source_pitch,
                    pitch=self.pitch,
                    width=self.output_width,
                    channels=self.channels,
                )
                offset = (first_row + band.start) * self.pitch
                yield from self.finish(Block(offset, len(band), self.pitch, self.pitch))


def _tables(
    name: str, samples: Samples, stride: int, scale: int, dtype: np.dtype[Any]
) -> dict[str, Tensor]:
    """The pairs of inputs, and the pairs of their weights. Integer weights may wrap."""
    pairs = np.stack([samples.lower, samples.upper], axis=1) * stride
    weights = np.stack([1 - samples.fraction, samples.fraction], axis=1) * scale
    weights = weights if dtype == FLOAT32 else weights.astype(INT64)
    return {f"{name}s": constant(pairs, INT32), f"{name}_weights": constant(weights, dtype)}
