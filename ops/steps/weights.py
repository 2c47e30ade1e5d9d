"""Filters and biases: their checks, and their packing at load or at run time."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..core.model import (
    FLOAT32,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    Array,
    Node,
    Tensor,
    constant,
    require,
)
from ..core.registry import require_same_type
from ..core.step import Call, Step, kernel
from ..core.tiers import Dot
from ..numerics.quantization import activation_range, require_quantized, require_usable_scales
from ..numerics.scaling import Scaling, product_multipliers


def check_weighted(
    source: Tensor, weights: Tensor, bias: Tensor | None, output: Tensor, channel_axis: int
) -> None:
    """The types and quantization that convolutions and matrix products share."""
    hybrid = source.dtype == FLOAT32 and weights.dtype != FLOAT32
    require(not hybrid, f"it has float inputs and {weights.dtype.name} weights")
    require_same_type(source, weights, output)
    wanted = FLOAT32 if source.dtype == FLOAT32 else INT32
    require(bias is None or bias.dtype == wanted, f"its bias is not {wanted.name}")
    if source.dtype == FLOAT32:
        return
    require_quantized(source, output)
    require_usable_scales(weights)
    if len(weights.scales) > 1:
        require(source.dtype == INT8, "its uint8 weights are quantized per channel")
        require(not weights.zero_points.any(), "its per-channel weights have zero points")
        require(
            weights.quantized_axis == channel_axis < weights.rank
            and weights.shape[channel_axis] == len(weights.scales),
            "its weights' scales do not match its output channels",
        )
    largest = float(source.scale) * float(weights.scales.max()) / float(output.scale)
    require(largest < 2**16, "its scales give a multiplier of 65536 or more")


def require_bias(bias: Tensor | None, channels: int) -> None:
    require(bias is None or bias.size == channels, f"its bias does not have {channels} elements")


def scaling_of(node: Node, source: Tensor, weights: Tensor) -> Scaling:
    output = node.output
    return Scaling(
        activation_range(node.options.activation, output),
        product_multipliers(source, weights, output, output.shape[-1]),
        output.zero_point,
    )


def staged_offset(source: Tensor, dot: Dot) -> int:
    """What staging takes off each activation to bring it into the Dot's type."""
    if not dot.is_bytewise:
        return source.zero_point
    return 128 * (int(source.dtype == UINT8) - int(dot.activation == UINT8))


class Weights:
    """A filter and its bias, ready to be rearranged.

    `elements` holds the weights less their zero point. If they arrive only at run time it holds
    their positions, counted from 1, so that the same rearranging and padding with zeros gives
    the table for a Repack step.
    """

    def __init__(self, weights: Tensor, bias: Tensor | None) -> None:
        self.tensor = weights
        self.bias = bias
        if weights.data is None:
            self.elements = np.arange(1, weights.size + 1, dtype=INT32).reshape(weights.shape)
        elif weights.dtype == FLOAT32:
            self.elements = weights.data
        else:
            self.elements = weights.data.astype(INT16) - INT16.type(weights.zero_point)
        self.known = weights.data is not None and (bias is None or bias.data is not None)
        self.steps: list[Step] = []  # what must run first

    def pack(self, arranged: Array, dtype: np.dtype) -> Tensor:
        if self.tensor.data is not None:
            return constant(arranged, dtype)
        return self._repack(self.tensor, arranged, dtype, self.tensor.zero_point)

    def pack_bias(self, channels: Array, dot: Dot, correction: Array | None = None) -> Tensor:
        """The bias of each listed channel, plus a correction by channel."""
        if self.bias is not None and self.bias.data is None:
            return self._repack(self.bias, channels + 1, dot.accumulator, 0)
        values = np.zeros(len(channels), dot.accumulator)
        if self.bias is not None:
            values += self.bias.value.ravel()[channels]
        if correction is not None:
            values += correction[channels].astype(INT32)  # wraps, as the sums do
        return constant(values)

    def summarize(
        self, by_channel: Array, source: Tensor, dot: Dot
    ) -> tuple[Array | None, Array | None]:
        """From integer elements with channels first: the correction for the part of the input's
        zero point that staging leaves in, and a bound on the accumulators."""
        if not self.known or source.dtype == FLOAT32:
            return None, None
        rows = by_channel.reshape(len(by_channel), -1)
        largest = np.full(len(rows), 255.0 * 255 * rows.shape[1])
        if self.bias is not None:
            largest += np.abs(self.bias.value.ravel().astype(INT64))
        remainder = source.zero_point - staged_offset(source, dot)
        return (-remainder * rows.sum(axis=1, dtype=INT64) if remainder else None), largest

    def _repack(self, source: Tensor, positions: Array, dtype: np.dtype, zero_point: int) -> Tensor:
        packed = Tensor(dtype, positions.shape)
        self.steps.append(Repack(source, packed, positions, zero_point))
        return packed


class Repack(Step):
    """Gather each slab of the input by one table of positions from 1. Position 0 gives zero."""

    kind = "repack"

    def __init__(
        self, source: Tensor, output: Tensor, positions: Array, zero_point: int = 0
    ) -> None:
        super().__init__([source], output)
        self.positions = constant(positions, INT32)
        self.zero_point = zero_point
        self.types = source.dtype, output.dtype
        self.rows = output.size // positions.size
        self.columns = positions.size
        self.slab = source.size // self.rows
        self.cycles = 1.5 * output.size

    def calls(self, rows: range, columns: range) -> Iterator[Call]:
        yield kernel("staging.repack")(
            source=self.inputs[0].at(rows.start * self.slab, self.types[0]),
            target=self.output.at(rows.start * self.columns + columns.start, self.types[1]),
            positions=self.positions.at(columns.start),
            slabs=len(rows),
            count=len(columns),
            source_pitch=self.slab,
            target_pitch=self.columns,
            zero_point=self.zero_point,
        )


def pad_axis(values: Array, axis: int, before: int, size: int) -> Array:
    """`values` after `before` zeros, in an axis of `size`."""
    if size == values.shape[axis]:
        return values
    padded = np.zeros((*values.shape[:axis], size, *values.shape[axis + 1 :]), values.dtype)
    padded[(slice(None),) * axis + (slice(before, before + values.shape[axis]),)] = values
    return padded
