"""The inner loops that a GEMM can use, if `panels.py` packs its weights.

The operands' types decide the Dot that a GEMM starts with. An entry builds the Dot to use instead.
"""

from __future__ import annotations

from typing import NamedTuple

from ...core.elements import INT8, DType
from ...core.sizes import ceil_div, round_up
from ...target.dots import (
    FMLA,
    FMLA_IN_ORDER,
    SADALP,
    SADALP_IN_ORDER,
    SDOT,
    Dot,
    weight_stationary,
)
from ...target.tiers import Target
from ..weighted.algorithm import ALWAYS, UNPROFITABLE, Algorithm
from .tiling import best_height

_MAX_STATIONARY_DEPTH = 32  # A deeper panel does not fit the registers.
# Fewer rows would not repay the loading of a whole panel. This is an estimate.
_MIN_STATIONARY_ROWS = 32
_IN_ORDER_DOTS = {FMLA: FMLA_IN_ORDER, SADALP: SADALP_IN_ORDER}


class GemmLayer(NamedTuple):
    target: Target
    dot: Dot
    weight_type: DType  # The panels store the weights in this type.
    is_known: bool  # If set, the weights and the bias are constants.
    rows: int
    segments: int
    segment_length: int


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


GEMM_ALGORITHMS = (
    OutputStationary("output_stationary"),
    WeightStationary("weight_stationary", margin=ALWAYS),
    InOrder("in_order", margin=ALWAYS),
    Amx("amx"),
)
