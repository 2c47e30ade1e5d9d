"""What the steps of matrix products and depthwise convolutions have in common."""

from __future__ import annotations

import functools
from dataclasses import replace

from ..core.model import FLOAT32, UINT8, Array, Tensor
from ..core.step import Argument, Step
from ..core.tiers import Dot, Tier
from ..numerics.quantization import narrow_range
from ..numerics.scaling import Rounding, Scaling, plane_names
from .weights import Weights


class WeightedStep(Step):
    """Accumulates weighted inputs onto a bias, then rescales and clamps in registers."""

    takes_epilogue = True

    def __init__(self, source: Tensor, output: Tensor, scaling: Scaling, tier: Tier) -> None:
        super().__init__([source], output)
        self.scaling, self.tier = replace(scaling), tier

    def pack_channels(
        self, weights: Weights, packed: list[Tensor], by_channel: Array, order: Array, dot: Dot
    ) -> None:
        """`order` gives the output channel of each accumulator lane."""
        self.channel_order = order
        correction, self.largest_sums = weights.summarize(by_channel, self.inputs[0], dot)
        self.bias = weights.pack_bias(order, dot, correction)
        self.inputs += [tensor for tensor in (*packed, self.bias) if tensor.data is None]

    def clamp(self, low: float, high: float) -> bool:
        self.scaling.bounds = narrow_range(self.scaling.bounds, (low, high))
        return True

    # These two wait for the first call, since fusion may still narrow the clamp.
    @functools.cached_property
    def rounding(self) -> Rounding:
        return self.scaling.rounding(self.largest_sums)

    @functools.cached_property
    def _planes(self) -> Tensor:
        return self.scaling.pack(self.tier, self.rounding, self.channel_order)

    def output_arguments(self, lane: int, offset: int) -> dict[str, Argument]:
        """For a kernel that starts at this accumulator lane, and this element of the output."""
        return self.scaling.arguments(self.rounding) | {
            "bias": self.bias.at(lane),
            "planes": self._planes.at(lane * len(plane_names(self.tier, self.rounding))),
            "target": self.output.at(offset, FLOAT32 if self.rounding == Rounding.FLOAT else UINT8),
        }
