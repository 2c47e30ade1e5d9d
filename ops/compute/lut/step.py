"""The step that applies any function from 8 bits to 8 bits, as a lookup table of 256 entries."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ...core.algebra import estimate
from ...core.buffers import Array
from ...core.elements import UINT8, DType, limits
from ...core.sizes import Span, fixed_or, round_up
from ...core.tensor import Tensor, constant
from ...numerics.fixed_point import every_byte
from ...target.tiers import Tier
from ..copy.move import Move
from ..emitter import Emitter
from ..step import CACHED_ELEMENTS, Block, Pointwise, Step
from .call import ByteMapCall, LutCall, ShiftedClampCall

# Spans are rounded up to this multiple, since each span is a kernel to compile.
_SPAN_MULTIPLE = 32


def look_up(source: Tensor, output: Tensor, table: Array, tier: Tier) -> Step:
    """Return the cheapest step that maps `every_byte(source.dtype)` to `table`."""
    if np.array_equal(table.view(UINT8), np.arange(256)):
        return Move(source, output)
    return Lut(source, output, table, tier)


class Lut(Pointwise):
    """Looks up each element. The grid has a row for each element.

    The input or the output may lie among the channels of a wider tensor. Threads then take whole
    pixels.
    """

    kind = "table"

    def __init__(self, source: Tensor, output: Tensor, table: Array, tier: Tier) -> None:
        super().__init__([source], output, limits(output.dtype))
        self.tier = tier
        self.table = table.view(output.dtype)
        self.source_type = source.dtype
        self.cycles = 0.5 * estimate(output.size)  # The cost is a rough estimate.
        # A scalar has one channel. A variable count becomes 0, which rules out a pixel stride.
        self.input_channels = self.output_channels = fixed_or((1, *output.shape)[-1], 0)
        shifted = _as_shifted_clamp(self.table, source.dtype)
        if shifted and shifted.offset == 0 and source.dtype == output.dtype:
            self.as_clamp = shifted.low, shifted.high

    @property
    def entries(self) -> Array:
        """The table, with any clamp that fusion has added."""
        assert self.epilogue.bounds
        low, high = map(int, self.epilogue.bounds)
        return np.clip(self.table, low, high)

    def append(self, following: Lut) -> None:
        """Compose this table with one that reads its results."""
        self.table = following.entries[self.entries.view(UINT8)]
        self.epilogue.bounds = limits(self.table.dtype)
        self.as_clamp = None

    def set_input_stride(self, pixel_stride: int) -> None:
        self.input_pixel_stride = pixel_stride
        self.row_multiple = self.input_channels

    def set_output_stride(self, pixel_stride: int) -> None:
        self.output_pixel_stride = pixel_stride
        self.row_multiple = self.output_channels

    def emit(self, emitter: Emitter, rows: Span, columns: Span) -> None:
        if not (self.input_pixel_stride or self.output_pixel_stride):
            super().emit(emitter, rows, columns)
            return
        channels = self.output_channels
        pixels = Span(rows.start // channels, rows.length // channels)
        for part in self.cached_parts(emitter, pixels, CACHED_ELEMENTS // channels):
            source, target = (
                Block(part.start * stride, part.length, channels, stride)
                for stride in (
                    self.input_pixel_stride or channels,
                    self.output_pixel_stride or channels,
                )
            )
            self._map(emitter, source, target)
            self.finish(emitter, target)

    def emit_block(self, emitter: Emitter, block: Block) -> None:
        self._map(emitter, block, block)

    def _map(self, emitter: Emitter, source: Block, target: Block) -> None:
        def call(signature: type[ByteMapCall], dtype: DType, **specific: Any) -> ByteMapCall:
            return signature(
                source=self.inputs[0].at(source.offset, dtype),
                target=self.output.at(target.offset, UINT8),
                rows=target.rows,
                width=target.width,
                row_stride=target.row_stride,
                source_stride=source.row_stride,
                **specific,
            )

        if shifted := _as_shifted_clamp(self.entries, self.source_type):
            low, high, offset = shifted
            emitter.call(
                call(ShiftedClampCall, self.source_type, low=low, high=high, offset=offset)
            )
        else:
            entries = self.entries.view(UINT8)
            span, first = _varying_range(entries) if self.tier.is_arm else (256, None)
            packed = constant(_pack(entries, first)).at()
            emitter.call(call(LutCall, UINT8, table=packed, span=span, first=first))


class _ShiftedClamp(NamedTuple):
    """The function `clamp(x, low, high) + offset`."""

    low: int
    high: int
    offset: int


def _as_shifted_clamp(table: Array, source_type: DType) -> _ShiftedClamp | None:
    """Return the table as a formula if it only clamps and adds, or else None.

    A ReLU is such a table, and so is a change between int8 and uint8.
    """
    inputs, outputs = every_byte(source_type).astype(int), table.astype(int)
    low, high = int(outputs.min()), int(outputs.max())
    # The greatest input that gives the lowest output is the first that the clamp leaves alone.
    offset = low - int(inputs[outputs == low].max())
    fits = np.array_equal(outputs, np.clip(inputs + offset, low, high))
    return _ShiftedClamp(low - offset, high - offset, offset) if fits else None


def _varying_range(table: Array) -> tuple[int, int | None]:
    """Return the length and the first index of the entries outside the longest constant stretch.

    Activations such as SiLU are flat over much of their range. The index is None if the length
    rounds up to the whole table.
    """
    changes = np.flatnonzero(table != np.roll(table, 1))
    stretches = np.diff(changes, append=changes[:1] + 256)  # The last one wraps round.
    span = round_up(256 - int(stretches.max(initial=1)), _SPAN_MULTIPLE)
    if span == 256:
        return span, None
    return span, int(np.roll(changes, -1)[stretches.argmax()])


def _pack(table: Array, first: int | None) -> Array:
    """Return the table in each of the forms that `simd/byte_tables.py` reads, one after another.

    The plain table comes first. For AVX2's `vpshufb` its 16 rows follow as XOR differences, each
    row twice. For AVX-512 its two halves follow, interleaved into 16-bit words. For Arm's `tbl` it
    comes last, rotated to start at `first` and XORed with the constant entry.
    """
    rotated = table if first is None else np.roll(table, -first) ^ table[first - 1]
    rows = table.reshape(16, 16)
    differences = rows.copy()
    differences[1:] ^= rows[:-1]
    differences[8:] ^= differences[:8]
    words = table.reshape(2, -1).T
    return np.concatenate([table, np.tile(differences, 2), words, rotated], axis=None)
