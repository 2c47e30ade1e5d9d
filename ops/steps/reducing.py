"""The steps that reduce many elements into one, for pooling and for reductions."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..core.model import BYTES, FLOAT32, INT64, Tensor
from ..core.step import Argument, Block, Call, Step, ceil_div, chunks, kernel
from ..core.tiers import Target
from ..numerics.quantization import narrow_range
from .strided import floor_power
from .window import Axis

_WIDEST_BLOCK = 32
_MOST_UNROLLED_TAPS = 9
_LONGEST_SHORT_ROW = 4
# Up to this count, a float32 reciprocal cannot carry an average of bytes across an integer.
_FLOAT32_EXACT_COUNT = 8192


def limits(dtype: np.dtype[Any]) -> tuple[float, float]:
    """The least and greatest finite values."""
    if dtype == FLOAT32:
        return float(np.finfo(dtype).min), float(np.finfo(dtype).max)
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


@dataclass
class Reduction:
    """How elements combine, and how their total becomes an output."""

    dtype: np.dtype[Any]
    combine: str  # "sum", "max" or "min"
    finish: str = "keep"  # a name in `kernels.reducing.FINISHES`
    bounds: tuple[float, float] | None = None
    parameters: dict[str, Argument] = field(default_factory=dict)  # for the finish
    from_first: bool = False  # whether a row's first element replaces `initial`

    @property
    def initial(self) -> float:
        low, high = limits(self.dtype)
        return {"sum": type(low)(0), "max": low, "min": high}[self.combine]

    @property
    def clamps(self) -> tuple[float, float]:
        if self.bounds or self.dtype in BYTES:
            return self.bounds or limits(self.dtype)
        if self.dtype == FLOAT32:
            return -math.inf, math.inf
        return limits(INT64 if self.combine == "sum" else self.dtype)

    def settings(self, count: int) -> dict[str, str]:
        precise = self.finish == "average" and self.dtype in BYTES and count > _FLOAT32_EXACT_COUNT
        return {"combine": self.combine, "finish": "long_average" if precise else self.finish}

    def arguments(self) -> dict[str, Argument]:
        low, high = map(float if self.dtype == FLOAT32 else int, self.clamps)
        return {"initial": self.initial, "low": low, "high": high, **self.parameters}


class _Reducing(Step):
    takes_epilogue = True

    def __init__(self, source: Tensor, output: Tensor, reduction: Reduction) -> None:
        super().__init__([source], output)
        self.reduction = reduction

    def clamp(self, low: float, high: float) -> bool:
        if self.reduction.dtype not in (FLOAT32, *BYTES):
            return False  # wider sums are clamped before they wrap
        self.reduction.bounds = narrow_range(self.reduction.clamps, (low, high))
        return True


class ReduceWindows(_Reducing):
    """Its rows are output rows, and its columns are blocks of channels.

    The last block overlaps the one before it, so those two make one column.
    """

    kind = "pool"

    def __init__(
        self,
        source: Tensor,
        output: Tensor,
        height: Axis,
        width: Axis,
        channels: int,
        reduction: Reduction,
        target: Target,
    ) -> None:
        super().__init__(source, output, reduction)
        self.channels, images = channels, source.size // (height.size * width.size * channels)
        self.height, self.width = height, width
        self.block = min(
            (size for size in (1, 2, 4, 8, 16, _WIDEST_BLOCK) if size <= self.channels),
            key=lambda size: ceil_div(self.channels, size) * (size + 8),
        )
        self.rows, self.columns = images * height.outputs, self.channels // self.block
        self.taps = min(height.taps, height.size) * min(width.taps, width.size)
        self.cycles = output.size * (self.taps + 4) / min(self.block, 2 * target.tier.lanes)
        # An unrolled window repeats the edge in place of padding, which only a sum would notice.
        exact = reduction.combine != "sum" or not any(height.margins + width.margins)
        small = height.taps * width.taps <= _MOST_UNROLLED_TAPS and height.outputs > 1
        self.unrolled = (height.taps, width.taps) if exact and small else None
        row_bytes = (source.nbytes + output.nbytes) // self.rows
        self.band_rows = target.level2_bytes // 2 // row_bytes
        if height.outputs > 1:
            self.window = height.row_window(images)

    def calls(self, rows: range, columns: range) -> Iterator[Call]:
        height, width, dtype = self.height, self.width, self.reduction.dtype
        first = columns.start * self.block
        stop = self.channels if columns.stop == self.columns else columns.stop * self.block
        run = kernel(
            "reducing.reduce_windows",
            block=self.block,
            unrolled=self.unrolled,
            **self.reduction.settings(self.taps),
        )
        for band in chunks(rows, self.band_rows) if self.epilogue else [rows]:
            yield run(
                **self.reduction.arguments(),
                source=self.inputs[0].at(0, dtype),
                target=self.output.at(0, dtype),
                first_row=band.start,
                stop_row=band.stop,
                first_channel=first,
                stop_channel=stop,
                channels=self.channels,
                height=height.size,
                width=width.size,
                output_height=height.outputs,
                output_width=width.outputs,
                window_height=height.taps,
                window_width=width.taps,
                stride_height=height.stride,
                stride_width=width.stride,
                top=height.before,
                left=width.before,
            )
            offset = band.start * width.outputs * self.channels + first
            pixels = len(band) * width.outputs
            yield from self.finish(Block(offset, pixels, stop - first, self.channels))


class ReduceRows(_Reducing):
    """Reduces runs of neighbouring elements. Its rows are output elements."""

    kind = "reduce"
    row_multiple = 16

    def __init__(
        self, source: Tensor, output: Tensor, reduction: Reduction, target: Target
    ) -> None:
        super().__init__(source, output, reduction)
        self.rows, self.length = output.size, source.size // output.size
        self.short = self.length <= _LONGEST_SHORT_ROW and self.rows >= self.row_multiple
        self.cycles = source.size / target.tier.lanes + self.rows * (0.5 if self.short else 8)

    def calls(self, rows: range, columns: range) -> Iterator[Call]:
        settings = self.reduction.settings(self.length)
        if self.short:
            run = kernel(
                "reducing.reduce_short_rows",
                length=self.length,
                lanes=self.row_multiple,
                **settings,
            )
        else:
            lanes = _WIDEST_BLOCK if self.length >= 256 else min(floor_power(self.length), 16)
            run = kernel("reducing.reduce_rows", lanes=lanes, **settings)
        yield run(
            **self.reduction.arguments(),
            source=self.inputs[0].at(rows.start * self.length, self.reduction.dtype),
            target=self.output.at(rows.start, self.reduction.dtype),
            rows=len(rows),
            length=self.length,
            from_first=int(self.reduction.from_first),
        )
        yield from self.finish(Block(rows.start, 1, len(rows), len(rows)))


def whole_axis(size: int) -> Axis:
    """One window over all of an axis."""
    return Axis(size, 1, size)
