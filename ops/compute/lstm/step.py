"""The steps of an LSTM's time step, but for its float products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.algebra import Size, estimate
from ...core.buffers import Array
from ...core.elements import FLOAT32, INT16, INT32, limits
from ...core.node import Node
from ...core.sizes import Span, ceil_div, floor_power
from ...core.tensor import SCRATCH, Tensor, constant
from ...numerics.lstm import IntegerScales, Layer
from ...numerics.scaling import Rounding, Scaling
from ...target.tiers import Target, Tier
from ..emitter import Emitter
from ..gemm.im2col import Geometry
from ..gemm.step import Gemm
from ..step import Step
from ..weighted.weights import Weights
from .call import TIE_GROUP, CellCall, FloatCellCall, IntegerCellCall, ProjectionCall, RowTile

_CELL_CYCLES = 100  # for each register of 32-bit sums


class IntegerGemm(Gemm):
    """Rows times constant weights, with a multiplier for each equal part of the channels."""

    takes_pixel_strides = False

    def __init__(self, node: Node, target: Target, factors: Sequence[float] = (1,)) -> None:
        source, output = node.inputs[0], node.output
        weights = Weights(node.inputs[1], node.optional(2))
        channels, depth = map(int, weights.tensor.shape)
        by_channel = np.repeat(factors, channels // len(factors)).tolist()
        scaling = Scaling(limits(output.dtype), by_channel, input_scale=1, output_scale=1)
        geometry = Geometry.matrix(source.size // depth, depth)
        super().__init__(source, output, geometry, weights, weights.matrices(), scaling, target)


class IntegerSums(IntegerGemm):
    """The int32 accumulators. Those of the state must not saturate until they meet the input's."""

    def epilogue_fields(self, lane: Size, offset: Size, first_range: Size = 0) -> dict[str, Any]:
        target = self.output.at(offset, INT32)
        # That rounding starts from the bias, and with no clamp stores the accumulators untouched.
        return {"rounding": Rounding.FLOAT, "bias": self.bias.advance(lane), "target": target}


def _row_tile(width: int, register: int, most: int) -> RowTile:
    """Up to `most` vectors, but no more than the fewest turns need."""
    lanes = min(register, floor_power(width))
    vectors = ceil_div(width, lanes)
    return RowTile(lanes, ceil_div(vectors, ceil_div(vectors, most)))


class Cell(Step):
    """From the two products and the cell, to the hidden values and the new cell.

    Its rows are the batch.
    """

    kind = "lstm cell"
    signature: type[CellCall]

    def __init__(self, node: Node, tier: Tier) -> None:
        super().__init__(list(node.inputs), *node.outputs)
        layer: Layer = node.options.layer
        self.units, self.gates = layer.units, len(layer.gates)
        self.types = [tensor.dtype for tensor in (*node.inputs, *node.outputs)]
        self.rows = node.output.size // self.units
        self.cycles = _CELL_CYCLES * estimate(self.rows) * ceil_div(self.units, tier.lanes)
        dtype = layer.cell.dtype
        # Arm cores look too few instructions ahead to overlap the chains by themselves.
        shape = _row_tile(self.units, 4 * tier.lanes // dtype.itemsize, 4 if tier.is_arm else 2)
        self.fields: dict[str, Any] = {"shape": shape, "coupled": layer.is_coupled}
        self.peepholes: dict[str, Tensor] = {}  # as [row or 1, gate, unit]
        if layer.is_normalized:
            self.scratch = self.gates * self.units * dtype.itemsize
            self.fields |= {
                "gains": constant(layer.table("gain", dtype)).at(),
                "biases": constant(layer.table("bias", layer.gates[0].bias.dtype)).at(),
                "scratch": SCRATCH.at(0, dtype),
            }

    def emit(self, emitter: Emitter, rows: Span, columns: Span) -> None:
        fields, width = dict(self.fields), self.gates * self.units
        names = "input_sums", "state_sums", "cell", "hidden", "new_cell"
        row_strides = width, width, self.units, self.units, self.units
        for name, tensor, row_stride, dtype in zip(
            names, self.inputs + self.outputs, row_strides, self.types
        ):
            fields[name] = tensor.at(rows.start * row_stride, dtype)
        for name, table in self.peepholes.items():
            differs = len(table.value) > 1
            fields[name] = table.at(rows.start * width * differs)
            fields["peephole_stride"] = width if differs else None
        emitter.call(self.signature(rows=rows.length, units=self.units, **fields))


class FloatCell(Cell):
    signature = FloatCellCall

    def __init__(self, node: Node, target: Target) -> None:
        super().__init__(node, target.tier)
        layer, clip = node.options.layer, float(node.options.clip or np.inf)
        self.fields |= {"cell_low": -clip, "cell_high": clip}
        if bounds := node.options.activation_bounds:
            self.fields["low"], self.fields["high"] = map(float, bounds)
        if layer.has_peepholes:
            self.peepholes["peepholes"] = constant(layer.table("peephole", FLOAT32)[None])


class IntegerCell(Cell):
    signature = IntegerCellCall

    def __init__(self, node: Node, target: Target) -> None:
        super().__init__(node, target.tier)
        layer: Layer = node.options.layer
        scales: IntegerScales = node.options.scales
        self.fields |= scales.hidden.arguments() | {
            "integer_bits": scales.integer_bits,
            "factors": scales.factors.at(),
            "least_variances": scales.least_variances.at() if layer.is_normalized else None,
            "zero_point": scales.hidden_zero_point,
        }
        self.fields["cell_low"], self.fields["cell_high"] = scales.cell_bounds
        if layer.has_peepholes:
            grouped = np.arange(self.units) < layer.outputs // TIE_GROUP * TIE_GROUP
            tables = {
                "peepholes": layer.table("peephole", INT16),
                "peephole_ties": np.tile(grouped, (self.gates, 1)),
            }
            together = 1 if layer.outputs == self.units else int(node.options.rows_together)
            for name, table in tables.items():
                self.peepholes[name] = constant(_misplaced(table, layer.outputs, together), INT16)


def _misplaced(table: Array, outputs: int, rows: int) -> Array:
    """The runtime's integer peepholes take the rows to be as long as the outputs. So after a
    projection they meet other cells than their own, and leave out the last."""
    gates, units = table.shape
    flat = np.zeros((gates, rows * units), table.dtype)
    flat[:, : rows * outputs] = np.tile(table[:, :outputs], rows)
    return flat.reshape(gates, rows, units).swapaxes(0, 1)


class IntegerProjection(Step):
    """Rescales the projection's sums. Its rows are the runs that the runtime takes as a whole."""

    kind = "lstm projection"

    def __init__(self, node: Node, target: Target) -> None:
        super().__init__(list(node.inputs), node.output)
        layer, scales, tier = node.options.layer, node.options.scales, target.tier
        self.count = node.options.rows_together * layer.outputs
        self.rows = node.output.size // self.count
        self.cycles = 8 * estimate(node.output.size) / tier.lanes
        self.fields: dict[str, Any] = scales.projection.arguments() | {
            "shape": _row_tile(layer.outputs, 2 * tier.lanes, 1),
            "zero_point": layer.state.zero_point,
        }
        self.fields["low"], self.fields["high"] = scales.projection_bounds
        if tier.architecture == "aarch64":
            self.fields["ties_up"] = self.count // TIE_GROUP * TIE_GROUP

    def emit(self, emitter: Emitter, rows: Span, columns: Span) -> None:
        for row in emitter.repeat(rows.length):
            start = (rows.start + row) * self.count
            sums, target = self.inputs[0].at(start, INT32), self.output.at(start)
            emitter.call(ProjectionCall(sums=sums, target=target, count=self.count, **self.fields))
