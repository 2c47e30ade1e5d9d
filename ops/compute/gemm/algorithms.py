"""The inner loops that a GEMM can use, if `panels.py` packs its weights.

The operands' types decide the default Dot. Each algorithm here builds the Dot that its loop uses.
"""

from __future__ import annotations

from typing import NamedTuple

from ...core.elements import BYTES, FLOAT32, INT8, DType, sign_offset
from ...core.sizes import ceil_div, floor_power, round_up
from ...core.tensor import Tensor
from ...target.dots import (
    FMLA,
    FMLA_IN_ORDER,
    SADALP,
    SADALP_IN_ORDER,
    SDOT,
    VPDPBUSD,
    Dot,
    RegisterUse,
    along_depth,
    long_k_groups,
    weight_stationary,
)
from ...target.tiers import Target
from ..weighted.algorithm import ALWAYS, UNPROFITABLE, Algorithm
from .tiling import LONG_STREAM_BYTES, best_height, matrix_cycles

_MAX_STATIONARY_DEPTH = 32  # A deeper panel does not fit the registers.
# Fewer rows would not repay the loading of a whole panel. This is an estimate.
_MIN_STATIONARY_ROWS = 32
_SHORTEST_VECTOR = 4  # An inner product loads at least this many elements at a time.
_IN_ORDER_DOTS = {FMLA: FMLA_IN_ORDER, SADALP: SADALP_IN_ORDER}


class GemmLayer(NamedTuple):
    target: Target
    dot: Dot
    weight_type: DType  # The panels store the weights in this type.
    is_known: bool  # If set, the weights and the bias are constants.
    rows: int
    segments: int
    segment_length: int
    channels: int
    # These are the activations and the weights. It is None for int4 or blockwise weights, and for
    # those that arrive at run time with a stride along the depth.
    operands: tuple[Tensor, Tensor] | None
    packing_cycles: float = 0  # Packing one matrix takes this long, if that is done at run time.


class OutputStationary(Algorithm[GemmLayer, Dot]):
    """A tile's accumulators stay in vector registers, while both operands stream past."""

    def cost(self, layer: GemmLayer) -> float:
        """Return the cycles for a panel that is two vectors wide."""
        target = layer.target
        dot = self.build(layer)
        k_groups = round_up(ceil_div(layer.segment_length, dot.kr), dot.packing.k_group_multiple)
        width = 2 * target.tier.lanes
        cycles, _ = best_height(target, dot, layer.rows, layer.segments * k_groups, width)
        return cycles

    def build(self, layer: GemmLayer) -> Dot:
        return layer.dot


class WeightStationary(OutputStationary):
    """A shallow panel of weights stays in registers too, for all its tiles."""

    def applies(self, layer: GemmLayer) -> bool:
        is_shallow = layer.segments == 1 and layer.segment_length <= _MAX_STATIONARY_DEPTH
        return layer.dot is SDOT and layer.weight_type == INT8 and layer.is_known and is_shallow

    def cost(self, layer: GemmLayer) -> float:
        return super().cost(layer) if layer.rows >= _MIN_STATIONARY_ROWS else UNPROFITABLE

    def build(self, layer: GemmLayer) -> Dot:
        return weight_stationary(layer.dot, ceil_div(layer.segment_length, layer.dot.kr))


class InOrder(OutputStationary):
    """Weights are loaded in halves, which an in-order core overlaps with its multiplies."""

    def applies(self, layer: GemmLayer) -> bool:
        return layer.dot in _IN_ORDER_DOTS and layer.weight_type == layer.dot.weight

    def cost(self, layer: GemmLayer) -> float:
        return super().cost(layer) if layer.target.costs.in_order else UNPROFITABLE

    def build(self, layer: GemmLayer) -> Dot:
        return _IN_ORDER_DOTS[layer.dot]


class Amx(OutputStationary):
    """The accumulators are AMX's matrix registers."""

    def applies(self, layer: GemmLayer) -> bool:
        tier = layer.target.tier
        return bool(tier.matrix_bytes) and layer.dot is tier.bytes and layer.weight_type == INT8

    def build(self, layer: GemmLayer) -> Dot:
        assert layer.target.tier.matrix_bytes
        return layer.target.tier.matrix_bytes


class LongKGroups(Algorithm[GemmLayer, Dot]):
    """Each channel has four lanes of a register, so that few lanes idle if channels are few."""

    _LANES_PER_CHANNEL = 4

    def applies(self, layer: GemmLayer) -> bool:
        is_plain = layer.dot is VPDPBUSD and layer.weight_type == INT8 and bool(layer.operands)
        return is_plain and layer.channels <= layer.target.tier.lanes

    def cost(self, layer: GemmLayer) -> float:
        dot = self.build(layer)
        # A row's registers are summed in pairs, and then once more, which the epilogue waits for.
        sums = layer.rows * (ceil_div(dot.registers.accumulators, 2) + 2)
        return _matrix_cycles(layer, dot) + sums * layer.target.costs.gemm.sum_across_lanes

    def baseline(self, layer: GemmLayer, default: Algorithm[GemmLayer, Dot]) -> float:
        return _default_cycles(layer)

    def build(self, layer: GemmLayer) -> Dot:
        assert layer.operands
        registers = ceil_div(layer.channels * self._LANES_PER_CHANNEL, layer.target.tier.lanes)
        return long_k_groups(layer.operands[0].dtype, registers)


class InnerProduct(Algorithm[GemmLayer, Dot]):
    """Vectors run along the depth. That suits few output channels, and needs no packed weights."""

    def applies(self, layer: GemmLayer) -> bool:
        if not layer.operands:
            return False
        source, weights = layer.operands
        in_bytes = source.dtype in BYTES and weights.dtype in BYTES
        in_floats = source.dtype == weights.dtype == layer.target.tier.floats.weight == FLOAT32
        return (in_bytes or in_floats) and layer.segment_length >= _SHORTEST_VECTOR

    def cost(self, layer: GemmLayer) -> float:
        """Return the cycles for one matrix."""
        # Constant weights are laid out once for all shapes. If their channels fill a vector, this
        # layout would suit only the shapes with few rows. Just one vector of them still gains if
        # the default Dot must first widen its bytes, and so do floats that leave a second unfilled.
        is_packed_at_load = not layer.packing_cycles
        widens = not (layer.dot.is_float or layer.dot.is_bytewise)
        lanes = layer.target.tier.lanes
        wastes_lanes = layer.dot.is_float and lanes < layer.channels < 2 * lanes
        if is_packed_at_load and layer.channels >= lanes + widens and not wastes_lanes:
            return UNPROFITABLE
        # In floats an in-order core gains little over its own loop, and loses much on cache misses.
        if is_packed_at_load and layer.dot.is_float and layer.target.costs.in_order:
            return UNPROFITABLE
        return _matrix_cycles(layer, self.build(layer))

    def baseline(self, layer: GemmLayer, default: Algorithm[GemmLayer, Dot]) -> float:
        return _default_cycles(layer)

    def build(self, layer: GemmLayer) -> Dot:
        assert layer.operands
        source, weights = layer.operands
        tier = layer.target.tier
        dot = tier.lanewise_dot(source.dtype)
        kr = min(tier.lanes * dot.kr, floor_power(layer.segment_length))

        def keeps_zero_point(tensor: Tensor, dtype: DType) -> bool:
            """Whether the zero point is not 0, once the tensor is converted to that type."""
            return tensor.zero_point != (sign_offset(tensor.dtype, dtype) if dot.is_bytewise else 0)

        # For constant weights the bias cancels the activations' zero point.
        left = not layer.is_known and keeps_zero_point(source, dot.activation)
        right = keeps_zero_point(weights, dot.weight)
        registers = self._tile_limits(layer, weights.dtype.itemsize)
        return along_depth(dot, source.dtype, weights.dtype, kr, (left, right), registers)

    def _tile_limits(self, layer: GemmLayer, itemsize: int) -> RegisterUse:
        """Return how many rows and columns a tile may read side by side."""
        target, nbytes = layer.target, layer.segment_length * itemsize
        limits = RegisterUse(weights=target.tier.registers // 4)
        if nbytes < LONG_STREAM_BYTES:
            return limits
        columns = target.costs.gemm.inner_product_streams
        rows = 2 * columns
        if layer.channels < target.tier.lanes and layer.rows > rows:
            columns = limits.weights  # So few columns stay cached while the rows stream past.
        # If the rows leave the level 1 cache between two panels, both operands are streams.
        is_evicted = layer.channels > columns and rows * nbytes > target.memory.level1_bytes
        if is_evicted and target.costs.in_order:
            rows = columns
        return RegisterUse(min(limits.max_rows, rows), weights=min(limits.weights, columns))


def _matrix_cycles(layer: GemmLayer, dot: Dot) -> float:
    k_groups = layer.segments * ceil_div(layer.segment_length, dot.kr)
    return matrix_cycles(layer.target, dot, layer.rows, layer.channels, k_groups)


def _default_cycles(layer: GemmLayer) -> float:
    """Return the default Dot's cycles for one matrix, with the packing and staging it needs."""
    assert layer.operands
    staging = 0.0
    if layer.operands[0].dtype != layer.dot.activation:
        staging = layer.rows * layer.segment_length / layer.target.tier.lanes / 2
    return _matrix_cycles(layer, layer.dot) + layer.packing_cycles + staging


# Only these three can multiply by a matrix that arrives at run time.
_OUTPUT_STATIONARY = OutputStationary("output_stationary")
_IN_ORDER = InOrder("in_order", margin=ALWAYS)
_INNER_PRODUCT = InnerProduct("inner_product", margin=0.95)
RUNTIME_ALGORITHMS = (_OUTPUT_STATIONARY, _IN_ORDER, _INNER_PRODUCT)
GEMM_ALGORITHMS = (
    _OUTPUT_STATIONARY,
    WeightStationary("weight_stationary", margin=ALWAYS),
    _IN_ORDER,
    Amx("amx"),
    LongKGroups("long_k_groups", margin=0.95),
    _INNER_PRODUCT,
)
