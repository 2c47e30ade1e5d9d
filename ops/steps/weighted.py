"""What the steps of matrix products and depthwise convolutions have in common."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core.algebra import Size
from ..core.elements import FLOAT32, INT32, UINT8, limits
from ..core.model import Array, Ref, Tensor, constant
from ..core.step import Step
from ..core.tiers import Dot, Tier
from ..numerics.scaling import Rounding, Scaling, pack_planes, plane_names
from .weights import Weights, staged_offset

_NONE = np.zeros(1, INT32)


class Lanes(NamedTuple):
    """How a packed filter's channels lie in the accumulators."""

    key: Hashable  # equal for equal layouts of one filter
    dot: Dot
    channels: Array  # the output channel of each lane
    depth: int = 0  # products in each sum, if the filter and its bias are known integers
    sums: Array | None = None  # and then each channel's sum of weights, if the Dot needs it


class WeightedStep(Step):
    """Accumulates weighted inputs onto a bias, then rescales and clamps in registers."""

    takes_passes = True
    rounding: Rounding  # these two come from `pack_channels`, unless it computes in floats
    planes: Ref
    bias: Ref  # as does this, if it is of known integers

    def __init__(
        self, source: Tensor, output: Tensor, weights: Weights, scaling: Scaling, tier: Tier
    ) -> None:
        super().__init__([source], output, bounds=scaling.bounds)
        self.weights, self.scaling, self.tier = weights, scaling, tier

    def take_filter(self, packed: list[Tensor], lanes: Lanes) -> None:
        source, self.lanes = self.inputs[0], lanes
        # The part of the input's zero point that staging leaves in, and the bias makes up for.
        self.remainder = source.zero_point - staged_offset(source, lanes.dot)
        self.inputs += [tensor for tensor in packed if tensor.data is None]
        if not lanes.depth:
            weights = self.weights
            bias = weights.once(lanes.key, lambda: weights.pack_bias(lanes.channels, lanes.dot))
            self.bias = bias.at()
            self.inputs += [bias] * (bias.data is None)

    def storing_fields(self, lane: Size, offset: Size) -> dict[str, Any]:
        """For a kernel that starts at this accumulator lane, and this element of the output."""
        bounds, addend = self.epilogue.bounds, self.epilogue.addend
        assert bounds
        fields: dict[str, Any] = {"bias": self.bias.advance(lane)}
        if not self.scaling.weight_scales:
            fields |= {"rounding": Rounding.FLOAT, "target": self.output.at(offset, FLOAT32)}
            if addend:
                fields["addend"] = addend.at(offset)
                fields["sum_low"], fields["sum_high"] = map(float, self.epilogue.sum_bounds)
            if not (addend and bounds == limits(FLOAT32)):  # or the sum's own clamp sees to that
                fields["low"], fields["high"] = map(float, bounds)
            return fields
        fields["planes"] = self.planes.advance(lane * len(plane_names(self.tier, self.rounding)))
        fields |= {"rounding": self.rounding, "target": self.output.at(offset, UINT8)}
        return fields | self.scaling.clamp_fields(bounds)


def pack_channels(steps: Sequence[Step], tier: Tier) -> None:
    """Give the quantized steps their planes, and those that lack one their bias.

    That waits for fusion, which may narrow a clamp. And it takes all the steps at once, since on
    one layer NumPy's overhead would be all the time.
    """
    found: dict[WeightedStep, list[Any]] = {}
    for step in steps:
        if isinstance(step, WeightedStep) and step.scaling.weight_scales:
            key = (step.lanes.key, step.remainder, step.scaling[2:], step.epilogue.bounds)
            found[step] = step.weights.once(key, list)  # which an earlier plan may have filled
    if missing := [step for step, packed in found.items() if not packed]:
        for step, packed in zip(missing, _pack_together(missing, tier)):
            found[step] += packed
    for step, (rounding, planes, bias, *_) in found.items():
        step.rounding, step.planes = rounding, planes
        if step.lanes.depth:
            step.bias = bias


def _pack_together(steps: list[WeightedStep], tier: Tier) -> Iterator[tuple[Rounding, Ref, Ref]]:
    counts = np.array([len(step.lanes.channels) for step in steps])
    channels = np.concatenate([step.lanes.channels for step in steps])

    def by_lane(by_channel: list[Any]) -> Array:
        """From a value for each channel of each step, or one for them all."""
        lengths = np.array(list(map(len, by_channel)))
        starts, varying = np.repeat([lengths.cumsum() - lengths, lengths > 1], counts, axis=1)
        return np.concatenate(by_channel)[starts + channels * varying]  # type: ignore[no-any-return]

    def spread(by_step: Sequence[float]) -> Array:
        return np.repeat(by_step, counts)

    biases = by_lane(
        [s.weights.bias.value.ravel() if s.lanes.depth and s.weights.bias else _NONE for s in steps]
    )
    sums = by_lane([_NONE if step.lanes.sums is None else step.lanes.sums for step in steps])
    # It wraps, as the accumulators do.
    packed = constant(biases - sums * spread([step.remainder for step in steps]), INT32)
    _, scales, inputs, outputs, *_ = zip(*(step.scaling for step in steps))
    real = spread(inputs) * by_lane(list(scales)) / spread(outputs)
    largest = spread([255.0 * 255 * step.lanes.depth or math.inf for step in steps])
    largest += np.abs(biases, dtype=float)
    scalings = [Scaling(step.epilogue.bounds or (0, 0), *step.scaling[1:]) for step in steps]
    rescalings = pack_planes(tier, scalings, counts, real, largest)
    for (rounding, planes), start in zip(rescalings, (counts.cumsum() - counts).tolist()):
        yield rounding, planes, packed.at(start)
