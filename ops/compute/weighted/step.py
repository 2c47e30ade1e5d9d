"""What the steps of matrix products and depthwise convolutions have in common."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...core.algebra import Size
from ...core.buffers import Array
from ...core.elements import (
    FLOAT16,
    FLOAT32,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    is_quantized,
    limits,
)
from ...core.tensor import Ref, Tensor, constant
from ...numerics.scaling import (
    UNSCALED,
    Rounding,
    Scaling,
    pack_requantization,
    requantization_names,
)
from ...target.dots import Dot
from ...target.tiers import Target, Tier
from ..quantize.call import PARAMS_WORDS
from ..quantize.step import DynamicQuantization
from ..step import Bounds, Step
from .call import DequantizationArgs, EpilogueArgs, ResidualArgs
from .weights import Weights, staged_offset

_ZERO = np.zeros(1, INT32)


class Lanes(NamedTuple):
    """How a packed filter's channels lie in the accumulators."""

    key: Hashable  # equal for equal layouts of one filter
    dot: Dot
    channels: Array  # the output channel of each lane
    depth: int = 0  # products in each sum, if the filter and its bias are known integers
    sums: Array | None = None  # and then each channel's sum of weights
    block_scales: Tensor | None = None  # with these, the sums are of real values
    biases: Tensor | None = None  # if packing makes them as the model runs, as [matrix, lane]
    reach: float = 0  # the most that a sum of int16 inputs can come to, without its bias


class WeightedStep(Step):
    """Accumulates weighted inputs onto a bias, then rescales and clamps in registers."""

    takes_passes = takes_factor = True
    rounding: Rounding  # these two come from `pack_channels`, unless it computes in floats
    requantization: Ref
    bias: Ref  # as does this, if it is of known integers

    def __init__(
        self, source: Tensor, output: Tensor, weights: Weights, scaling: Scaling, target: Target
    ) -> None:
        super().__init__([source], output, bounds=scaling.bounds)
        self.weights, self.output_type = weights, output.dtype
        self.tier, self.memory = target.tier, target.memory
        self.scaling = scaling._replace(to_shorts=True) if output.dtype == INT16 else scaling
        self.scaled = not scaling.weight_scales and is_quantized(weights.tensor.dtype)
        self.dynamic = None
        if isinstance(source.quantization, DynamicQuantization):
            self.dynamic = source.quantization
            self.inputs.append(self.dynamic.params)

    def take_filter(self, packed: list[Tensor], lanes: Lanes) -> None:
        source, self.lanes, weights = self.inputs[0], lanes, self.weights
        # The part of the input's zero point that staging leaves in, and the bias makes up for.
        self.remainder = (
            source.zero_point - staged_offset(source, lanes.dot) - lanes.dot.packing.offset
        )
        self.is_wide = self.scaling.in_64_bits and lanes.reach + weights.largest_bias >= 2**31
        self.inputs += [tensor for tensor in packed if not tensor.is_constant]
        if self.scaled:
            self.scales, self.sums = weights.once(("scales", lanes.key), self._pack_scales)
        if lanes.biases:
            self.bias = lanes.biases.at()
            self.inputs.append(lanes.biases)
        elif self.scaled or not lanes.depth:
            dtype = INT64 if self.is_wide else lanes.dot.accumulator
            dtype = FLOAT32 if self.scaled else dtype
            bias = weights.once(
                ("bias", dtype, lanes.key), lambda: weights.pack_bias(lanes.channels, dtype)
            )
            self.bias = bias.at()
            self.inputs += [bias] * (not bias.is_constant)

    @property
    def largest_sum(self) -> float:
        """A bound on its accumulators, but for a bias that `pack_channels` packs."""
        if not self.scaling.in_64_bits:
            return 255.0 * 255 * self.lanes.depth or math.inf
        return self.lanes.reach + (0 if self.lanes.depth else self.weights.largest_bias)

    def _pack_scales(self) -> tuple[Tensor, Tensor | None]:
        lanes, sums = self.lanes, None
        if lanes.sums is not None:
            sums = constant(-lanes.sums[lanes.channels], FLOAT32 if lanes.block_scales else INT32)
        scales = np.array(self.weights.tensor.quantization.scales, FLOAT32)
        return lanes.block_scales or constant(scales.take(lanes.channels, mode="wrap")), sums

    def output_at(self, offset: Size) -> Ref:
        """Return the address of an element of the output, in the type that the epilogue stores."""
        if not self.scaling.weight_scales:
            return self.output.at(offset, self.output_type)
        if self._stores_signed_bytes:
            return self.output.at(offset, INT8)
        return self.output.at(offset, INT16 if self.scaling.to_shorts else UINT8)

    @property
    def _stores_signed_bytes(self) -> bool:
        """Whether a saturating narrow to int8 is all the clamp that the results need."""
        return self.rounding == Rounding.SIGNED and self.epilogue.bounds == limits(INT8)

    def epilogue_args(
        self,
        lane: Size,
        offset: Size,
        first_range: Size = 0,
        bias: Ref | None = None,
        target: Ref | None = None,
    ) -> EpilogueArgs:
        """Return the epilogue of a call that starts at this accumulator lane, this element of the
        output, and this set of dynamic quantization parameters.

        `bias` and `target` replace the addresses that the lane and the offset would give.
        """
        bounds = self.epilogue.bounds
        assert bounds
        bias, target = bias or self.bias.advance(lane), target or self.output_at(offset)
        if self.scaling.weight_scales:
            words = len(requantization_names(self.tier, self.rounding))
            zero_point, least, most = self._integer_clamp(*map(int, bounds))
            return EpilogueArgs(
                rounding=self.rounding,
                target=target,
                bias=bias,
                requantization=self.requantization.advance(lane * words),
                zero_point=zero_point,
                low=least,
                high=most,
            )
        # Sums of bytes are always finite, and float16s that overflow had better show it.
        skips_finite_clamp = self.dynamic or self.lanes.dot.accumulator == FLOAT16
        low, high = _float_clamp(
            UNSCALED.bounds if skips_finite_clamp and bounds == limits(FLOAT32) else bounds
        )
        return EpilogueArgs(
            rounding=Rounding.SCALED if self.scaled else Rounding.FLOAT,
            target=target,
            bias=bias,
            dequantization=self._dequantization_args(lane, first_range) if self.scaled else None,
            factor=self.epilogue.factor,
            low=low,
            high=high,
            residual=self._residual_args(offset),
        )

    def _integer_clamp(self, low: int, high: int) -> tuple[int | None, int | None, int | None]:
        """Return the zero point and the bounds, with None for those that the kernel can skip."""
        if self._stores_signed_bytes:
            return self.scaling.zero_point, None, None
        if self.scaling.to_shorts:
            least, most = limits(INT16)
            return None, None if low == least else low, None if high == most else high
        return self.scaling.zero_point, low or None, high if high - low < 255 else None

    def _dequantization_args(self, lane: Size, first_range: Size) -> DequantizationArgs:
        scales = self.scales.at(lane * (self.scales.size // len(self.lanes.channels)))
        if not (dynamic := self.dynamic):
            return DequantizationArgs(scales=scales)
        has_zero_point = not (dynamic.is_symmetric and self.inputs[0].dtype == INT8)
        return DequantizationArgs(
            scales=scales,
            params=dynamic.params.at(first_range * PARAMS_WORDS),
            params_stride=PARAMS_WORDS if dynamic.by_rows else None,
            sums=self.sums.at(lane) if self.sums and has_zero_point else None,
        )

    def _residual_args(self, offset: Size) -> ResidualArgs | None:
        if not (addend := self.epilogue.addend):
            return None
        low, high = _float_clamp(self.epilogue.sum_bounds)
        return ResidualArgs(addend=addend.at(offset), sum_low=low, sum_high=high)


def _float_clamp(bounds: Bounds) -> tuple[float | None, float | None]:
    return (None, None) if bounds == UNSCALED.bounds else (float(bounds[0]), float(bounds[1]))


def pack_channels(steps: Sequence[Step], tier: Tier) -> None:
    """Give the quantized steps their planes, and those that lack one their bias.

    That waits for fusion, which may narrow a clamp. And it takes all the steps at once, since on
    one layer NumPy's overhead would be all the time.
    """
    cached: dict[WeightedStep, list[Any]] = {}
    for step in steps:
        if isinstance(step, WeightedStep) and step.scaling.weight_scales:
            key = (step.lanes.key, step.remainder, step.scaling[2:], step.epilogue.bounds)
            cached[step] = step.weights.once(key, list)  # which an earlier plan may have filled
    if missing := [step for step, packed in cached.items() if not packed]:
        for step, packed in zip(missing, _pack_together(missing, tier)):
            cached[step] += packed
    for step, (rounding, requantization, bias, *_) in cached.items():
        step.rounding, step.requantization = rounding, requantization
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
        [s.weights.bias.value.ravel() if s.lanes.depth and s.weights.bias else _ZERO for s in steps]
    )
    sums = by_lane([_ZERO if step.lanes.sums is None else step.lanes.sums for step in steps])
    exact = biases - sums * spread([step.remainder for step in steps])
    packed = constant(exact, INT32)  # it wraps, as the accumulators do
    _, scales, inputs, outputs, *_ = zip(*(step.scaling for step in steps))
    real = spread(inputs) * by_lane(list(scales)) / spread(outputs)
    largest = spread([float(step.largest_sum) for step in steps])
    largest += np.abs(biases, dtype=float)
    scalings = [Scaling(step.epilogue.bounds or (0, 0), *step.scaling[1:]) for step in steps]
    rescalings = pack_requantization(tier, scalings, counts, real, largest)
    starts = (counts.cumsum() - counts).tolist()
    for step, (rounding, requantization), start, count in zip(steps, rescalings, starts, counts):
        if step.is_wide:
            yield rounding, requantization, constant(exact[start : start + count], INT64).at()
        else:
            yield rounding, requantization, packed.at(start)
