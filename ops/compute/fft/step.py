"""The steps for FFTs whose lengths are powers of two, and for the parts of complex numbers.

The constants here are estimates, and were not fitted to a core.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from ...core.algebra import Size, estimate, smaller
from ...core.buffers import Array
from ...core.elements import COMPLEX128, FLOAT32, FLOAT64, UINT8
from ...core.sizes import Span, product, provably
from ...core.tensor import SCRATCH, Ref, Tensor, constant
from ...target.tiers import Target, Tier
from ..copy.call import STAGING_BYTES, MoveCall, PaddedCopyCall
from ..copy.layout import Layout
from ..copy.progression import offset_of
from ..emitter import Emitter
from ..step import CACHED_ELEMENTS, Block, Step
from .call import MAGNITUDE, WHOLE, ExtractPartCall, FirstPassCall, LaterPassCall, RealSpectrumCall

# A butterfly of this radix holds 16 registers of data.
_RADIX = 8
_PASS_CYCLES = 6  # This is the cost of one pass over one vector of complex numbers.
_SQRT_CYCLES = 10
# Short frames share calls, up to this many samples. Their two buffers then take 16 KiB, and stay in
# the level 1 cache.
_CHUNK_SAMPLES = 1024


class Frames(NamedTuple):
    """The input of a real FFT. Frames may overlap, and are cut or padded with zeros to `length`."""

    layout: Layout  # Its axes are the frames and the samples, which are contiguous.
    length: int
    window: Tensor | None = None  # It holds a constant factor for each sample.


def _radices(length: int) -> list[int]:
    """Return the radices of the fewest passes. Two of 4 are faster than an 8 and a 2."""
    eights, rest = divmod(length.bit_length() - 1, 3)
    if rest == 1 and eights:
        return [_RADIX] * (eights - 1) + [4, 4]
    return [_RADIX] * eights + ([1 << rest] if rest else [])


def _split_table(numbers: Array) -> Tensor:
    """Return complex numbers as a split constant. Their last axis is the lanes."""
    return constant(np.stack([numbers.real, numbers.imag], axis=-2), FLOAT64)


@functools.lru_cache(maxsize=32)
def _twiddles(length: int, radix: int, lanes: int = 1) -> Tensor:
    """Return exp(-2 pi i * group * leg / length) for each leg of each group of butterflies."""
    groups = np.arange(length // radix).reshape(-1, 1, lanes)
    return _split_table(np.exp(-2j * np.pi / length * groups * np.arange(radix)[:, None]))


@functools.lru_cache(maxsize=8)
def _real_spectrum_twiddles(length: int, lanes: int) -> Tensor:
    """Return the factors of the odd samples' spectrum, for the bins from 1 to `length / 2`."""
    bins = np.arange(1, max(length // 2, 1) + 1).reshape(-1, lanes)
    return _split_table(-0.5j * np.exp(-1j * np.pi / length * bins))


def _pass_twiddles(length: int, radix: int) -> Ref | None:
    return _twiddles(length, radix).at() if length > radix else None


def _part_cycles(part: str) -> int:
    return _SQRT_CYCLES if part == MAGNITUDE else 0


def _floats_at(tensor: Tensor, index: Size) -> Ref:
    """Return the address of an element, as a pointer to the floats that it is made of."""
    return tensor.at(index, FLOAT64 if tensor.dtype == COMPLEX128 else FLOAT32)


class RealFft(Step):
    """A real FFT of each frame, computed as a complex FFT of half the length.

    The grid has a row for each frame. The passes alternate between two buffers in scratch memory.
    """

    kind = "fft"

    def __init__(
        self, frames: Frames, output: Tensor, part: str, target: Target, kept: range | None = None
    ) -> None:
        """Write `part` of each bin. If only some bins are `kept`, the part cannot be `WHOLE`."""
        super().__init__([frames.layout.tensor], output)
        self.part = part
        self.kept = kept
        self.takes_post_ops = part != WHOLE

        # Frames come in series, within each of which they are `hop` samples apart.
        self.rows, samples = frames.layout.shape
        self.offset = frames.layout.offset
        loops = frames.layout.axes[0] or ((1, 0),)  # A single frame has no loop.
        self.outer = loops[:-1]
        self.series_length, self.hop = loops[-1]
        self.samples = smaller(samples, frames.length)
        self.is_padded = not provably(samples >= frames.length)
        # The padding kernel loads a whole vector even from a frame of fewer float32s.
        self.overreads = self.is_padded and not provably(4 * samples >= STAGING_BYTES)
        self.window_factors = frames.window and _fitted_window(frames.window, frames.length)

        self.length = frames.length // 2  # The complex FFT has this length.
        # Each lane of the first pass needs a whole butterfly, and float64 halves the tier's lanes.
        fitting = (n for n in (8, 4, 2) if n * _RADIX <= self.length)
        self.lanes = next((lanes for lanes in fitting if lanes <= target.tier.lanes // 2), 1)
        self.first_radix = min(_RADIX, self.length)
        self.radices = _radices(self.length // self.first_radix)

        self.chunk = max(_CHUNK_SAMPLES // frames.length, 1)
        self.buffer_bytes = FLOAT64.itemsize * self.chunk * frames.length
        self.scratch = 2 * self.buffer_bytes
        vector_cycles = _PASS_CYCLES * (3 + len(self.radices)) + _part_cycles(part)
        self.cycles = estimate(self.rows) * self.length / self.lanes * vector_cycles

    def emit(self, emitter: Emitter, rows: Span, columns: Span) -> None:
        count = product(count for count, _ in self.outer)
        bins = len(self.kept) if self.kept else self.length + 1
        for series, frames in emitter.periods(rows, self.series_length, count):
            start = self.offset + offset_of(series, self.outer)
            for chunk in emitter.chunks(frames, self.chunk):
                source = self.inputs[0].at(start + chunk.start * self.hop, FLOAT32)
                first = (series * self.series_length + chunk.start) * bins
                self._transform(emitter, source, chunk.length, first)
                self.finish(emitter, Block(first, chunk.length, bins, bins))

    def _transform(self, emitter: Emitter, source: Ref, frames: Size, first_bin: Size) -> None:
        """Emit all the passes for some evenly spaced frames."""
        filled, free = (Ref(SCRATCH, at, FLOAT64) for at in (0, self.buffer_bytes))
        lanes, length, hop = self.lanes, self.length, self.hop
        if self.is_padded:
            padded = free._replace(dtype=FLOAT32)
            self._pad(emitter, source, padded, frames)
            source, hop = padded, 2 * length
        emitter.call(
            FirstPassCall(
                lanes=lanes,
                radix=self.first_radix,
                source=source,
                target=filled,
                window=self.window_factors.at() if self.window_factors else None,
                twiddles=_twiddles(length, self.first_radix, lanes).at(),
                frames=frames,
                length=length,
                hop=hop,
            )
        )
        stride = self.first_radix
        for radix in self.radices:
            emitter.call(
                LaterPassCall(
                    lanes=lanes,
                    radix=radix,
                    is_split=True,
                    source=filled,
                    target=free,
                    twiddles=_pass_twiddles(length // stride, radix),
                    frames=frames,
                    length=length // stride,
                    stride=stride,
                )
            )
            filled, free, stride = free, filled, stride * radix
        target = _floats_at(self.output, first_bin)
        all_bins = free._replace(dtype=FLOAT32)
        emitter.call(
            RealSpectrumCall(
                lanes=lanes,
                part=self.part,
                source=filled,
                target=all_bins if self.kept else target,
                twiddles=_real_spectrum_twiddles(length, lanes).at(),
                frames=frames,
                length=length,
            )
        )
        kept = self.kept
        if kept:
            for frame in emitter.repeat(frames):
                old = all_bins.advance(frame * (length + 1) + kept.start)._replace(dtype=UINT8)
                new = target.advance(frame * len(kept))._replace(dtype=UINT8)
                emitter.call(MoveCall(source=old, target=new, count=FLOAT32.itemsize * len(kept)))

    def _pad(self, emitter: Emitter, source: Ref, target: Ref, frames: Size) -> None:
        zeros = 2 * self.length - self.samples
        call = PaddedCopyCall(
            source=source,
            target=target,
            offset=0,
            fill=0,
            rows=frames,
            length=self.samples,
            source_stride=self.hop,
            before=0,
            between=zeros,
            after=zeros,
        )
        emitter.call(call)


def _fitted_window(window: Tensor, length: int) -> Tensor:
    """Return the window, cut or padded with zeros to `length`."""
    window_factors = window.value.ravel()[:length]
    return window.once(
        ("window", length),
        lambda: constant(np.pad(window_factors, (0, length - window_factors.size))),
    )


class _ColumnPass(Step):
    """One FFT pass down the columns of complex matrices. The grid has a row for each matrix."""

    kind = "fft"

    def __init__(self, source: Tensor, output: Tensor, length: int, radix: int, tier: Tier) -> None:
        super().__init__([source], output)
        self.rows = product(output.shape[:-2])
        self.length = length
        self.radix = radix
        self.stride = int(product(output.shape[-2:])) // length
        self.lanes = tier.lanes // 2 if self.stride >= tier.lanes // 2 else 1
        self.cycles = estimate(output.size) / self.lanes * 2 * _PASS_CYCLES

    def emit(self, emitter: Emitter, rows: Span, columns: Span) -> None:
        start = rows.start * self.length * self.stride
        call = LaterPassCall(
            lanes=self.lanes,
            radix=self.radix,
            is_split=False,
            source=_floats_at(self.inputs[0], start),
            target=_floats_at(self.output, start),
            twiddles=_pass_twiddles(self.length, self.radix),
            frames=rows.length,
            length=self.length,
            stride=self.stride,
        )
        emitter.call(call)


def fft_columns(source: Tensor, output: Tensor, tier: Tier) -> list[Step]:
    """Return the steps of an FFT down the columns of complex128 matrices with two rows or more.

    Only the last pass rounds to complex64.
    """
    length = int(output.shape[-2])
    steps: list[Step] = []
    for radix in _radices(length):
        result = output if length == radix else source.like(source.shape)
        steps.append(_ColumnPass(source, result, length, radix, tier))
        source, length = result, length // radix
    return steps


class ExtractPart(Step):
    """Writes real parts, imaginary parts or magnitudes. The grid has a row for each element."""

    row_multiple = 64
    takes_post_ops = True

    def __init__(self, source: Tensor, output: Tensor, part: str, tier: Tier) -> None:
        super().__init__([source], output)
        self.kind = part
        self.rows = output.size
        self.lanes = 2 * tier.lanes
        self.cycles = estimate(output.size) / tier.lanes * (2 + _part_cycles(part))

    def emit(self, emitter: Emitter, rows: Span, columns: Span) -> None:
        for chunk in self.cached_parts(emitter, rows, CACHED_ELEMENTS, self.row_multiple):
            source, target = (t.at(chunk.start, FLOAT32) for t in (self.inputs[0], self.output))
            for lanes in emitter.cases(chunk.length, (1, self.lanes)):
                emitter.call(
                    ExtractPartCall(
                        part=self.kind,
                        lanes=lanes,
                        source=source,
                        target=target,
                        count=chunk.length,
                    )
                )
            self.finish(emitter, Block(chunk.start, 1, chunk.length, chunk.length))
