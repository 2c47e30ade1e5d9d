"""RESIZE_BILINEAR and RESIZE_NEAREST_NEIGHBOR.

The reference places samples in float32, but for int8 bilinear, which has ten fractional bits.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .contraction import multiply_add, reference_fuses
from .gather import Pick
from .model import (
    FLOAT32,
    INT8,
    INT16,
    INT32,
    INT64,
    SCRATCH,
    Array,
    Node,
    Shape,
    Tensor,
    constant,
    require,
)
from .move import Move
from .operands import integers, require_indices, require_type_kept
from .quantization import round_half_away
from .registry import Operator, register
from .step import Block, Call, Step, by_period, chunks, kernel
from .strided import floor_power
from .tiers import Target

_LONGEST_SIDE = 1 << 20  # keeps the reference's fixed-point positions within int32
_FIXED_POINT_BITS = 10
# With no more fractional bits in the two weights, the reference's uint8 arithmetic never rounds.
_EXACT_FLOAT_BITS = 14
# The fractional bits of a blend of bytes, by the type that holds it.
BLEND_BITS = {INT16: 8, INT32: 2 * _FIXED_POINT_BITS}


class _Samples(NamedTuple):
    """For each output along an axis: two inputs, and the weight of the second."""

    lower: Array
    upper: Array
    fraction: Array

    @property
    def bits(self) -> int:
        """The fractional bits that the weights need, or many if fixed point cannot hold them."""
        enough = (n for n in range(_FIXED_POINT_BITS + 1) if not np.any(self.fraction * 2**n % 1))
        return next(enough, 32)


def _ratio(node: Node, axis: int, outputs: int) -> tuple[int, int]:
    corners = int(node.options.align_corners and outputs > 1)
    return node.inputs[0].shape[axis] - corners, outputs - corners


def _float_positions(
    node: Node, axis: int, outputs: int, offset: float = 0, fused: bool = False
) -> Array:
    inputs, steps = _ratio(node, axis, outputs)
    centers = np.arange(outputs) + node.options.half_pixel_centers / 2
    return multiply_add(centers, np.float32(inputs) / np.float32(steps), np.float32(offset), fused)


def _bilinear_positions(node: Node, axis: int, outputs: int, fused: bool = False) -> Array:
    half = node.options.half_pixel_centers
    if node.output.dtype != INT8:
        return _float_positions(node, axis, outputs, -half / 2, fused)
    (inputs, steps), one = _ratio(node, axis, outputs), 1 << _FIXED_POINT_BITS
    scale = (inputs * one + steps // 2) // steps
    return (np.arange(outputs) * scale + half * (scale // 2 - one // 2)) / one


def _samples(node: Node, axis: int, fused: bool) -> _Samples:
    positions = _bilinear_positions(node, axis, node.output.shape[axis], fused)
    last = node.inputs[0].shape[axis] - 1
    lower, upper = (np.clip(rounded(positions), 0, last) for rounded in (np.floor, np.ceil))
    return _Samples(lower.astype(INT64), upper.astype(INT64), positions - lower)


def _pick_pixels(source: Tensor, output: Tensor, rows: Array, columns: Array) -> list[Step]:
    """A gather for each axis that changes. Columns cost more, so they go where rows are few."""
    picks = [(2, columns), (1, rows)][:: 1 if len(rows) > source.shape[1] else -1]
    picks = [(a, at) for a, at in picks if not np.array_equal(at, np.arange(source.shape[a]))]
    steps: list[Step] = []
    for axis, picked in picks:
        shape = (*source.shape[:axis], len(picked), *source.shape[axis + 1 :])
        result = output if axis == picks[-1][0] else Tensor(source.dtype, shape)
        steps.append(Pick(source, constant(picked, INT32), result, range(axis, axis + 1)))
        source = result
    return steps or [Move(source, output)]


class _Resize(Operator):
    arity = (2, 2)
    options = (("align_corners", "?"), ("half_pixel_centers", "?"))
    value_inputs = (1,)
    replans = True
    notes = "Every mode; the size may arrive at run time"

    def check(self, node: Node) -> None:
        require_type_kept(node)
        require_indices(node.inputs[1], types=(INT32,))

    def shapes(self, node: Node) -> list[Shape]:
        source, size = node.inputs[0], integers(node.inputs[1], 2)
        require(source.rank == 4, "its input does not have rank 4")
        require(
            all(0 < side < _LONGEST_SIDE for side in (*size, *source.shape[1:3])),
            f"a height or width is not between 0 and {_LONGEST_SIDE}",
        )
        return [(source.shape[0], *size, source.shape[3])]


class ResizeNearest(_Resize):
    def lower(self, node: Node, target: Target) -> list[Step]:
        source, output = node.inputs[0], node.output
        rounded = round_half_away if node.options.align_corners else np.floor
        rows, columns = (
            np.minimum(rounded(_float_positions(node, a, output.shape[a])), source.shape[a] - 1)
            for a in (1, 2)
        )
        return _pick_pixels(source, output, rows, columns)


class ResizeBilinear(_Resize):
    def check(self, node: Node) -> None:
        super().check(node)
        source, size = node.inputs
        both = node.options.align_corners and node.options.half_pixel_centers
        require(not both, "it asks for both aligned corners and half-pixel centers")
        if size.data is not None and not source.resizable:
            # A rounded step can overshoot. If that first shows after a resize, the edge repeats.
            (shape,) = self.shapes(node)
            require(
                all(_bilinear_positions(node, a, shape[a])[-1] < source.shape[a] for a in (1, 2)),
                "the reference kernel reads past the edge of its input",
            )

    def lower(self, node: Node, target: Target) -> list[Step]:
        source = node.inputs[0]
        down, across = (_samples(node, axis, reference_fuses(target.tier)) for axis in (1, 2))
        if all(np.array_equal(samples.lower, samples.upper) for samples in (down, across)):
            return _pick_pixels(source, node.output, down.lower, across.lower)
        return [Bilinear(source, node.output, down, across, target)]


class Bilinear(Step):
    """Its rows are output rows.

    Where the order of operations cannot matter, it blends each source row across just once,
    and then whole rows at a time. Other uint8 images follow the reference's order.
    """

    kind = "resize"
    takes_epilogue = True

    def __init__(
        self, source: Tensor, output: Tensor, down: _Samples, across: _Samples, target: Target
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
    name: str, samples: _Samples, stride: int, scale: int, dtype: np.dtype[Any]
) -> dict[str, Tensor]:
    """The pairs of inputs, and the pairs of their weights. Integer weights may wrap."""
    pairs = np.stack([samples.lower, samples.upper], axis=1) * stride
    weights = np.stack([1 - samples.fraction, samples.fraction], axis=1) * scale
    weights = weights if dtype == FLOAT32 else weights.astype(INT64)
    return {f"{name}s": constant(pairs, INT32), f"{name}_weights": constant(weights, dtype)}


register(ResizeBilinear("RESIZE_BILINEAR", 23, 4), ResizeNearest("RESIZE_NEAREST_NEIGHBOR", 97, 4))
