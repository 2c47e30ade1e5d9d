"""The algorithms for DEPTHWISE_CONV_2D. `weighted/algorithm.py` chooses among them."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from ...core.elements import BYTES, INT16
from ...core.sizes import Span, fixed_or, is_one, varies
from ...core.tensor import Tensor
from ...numerics.scaling import Scaling
from ...target.dots import SDOT, SMLAL_BYTES
from ...target.tiers import Target
from ..copy.step import View, copy
from ..gemm.geometry import Geometry
from ..gemm.step import Gemm
from ..step import Step
from ..weighted.algorithm import ALWAYS, UNPROFITABLE, Algorithm
from ..weighted.weights import Weights
from ..window import Axis
from .call import SLIDING_CHANNELS
from .dilated_row import DilatedRow
from .step import Depthwise
from .strategies import FEW_TAPS, Problem, SlidingStrategy, Strategy, TiledStrategy

_WIDEST_FILTER = 64  # The kernels unroll a filter row.
# An int16 times an int8 is up to 2**22, so 512 such products could overflow an int32.
_MAX_INT16_TAPS = 511
_MAX_SLIDING_TAPS = 3  # A larger filter, along either axis, does not fit the registers.
_IN_ORDER_TAPS = 3  # Each tap is a stream, and an in-order core's prefetcher follows only a few.
_PAGE_BYTES = 4096  # Lines that are a multiple of this apart share a few sets of the level 1 cache.
# On x86, lattices do as well on a shorter row, which stays cached, or on wider pixels.
_LONG_ROW_ELEMENTS, _NARROW_CHANNELS = 1 << 15, 128


@dataclass
class DepthwiseConvolution:
    """The layer that an algorithm is chosen for. A hybrid one's `source` is already quantized."""

    source: Tensor
    output: Tensor
    height: Axis
    width: Axis
    weights: Weights
    scaling: Scaling
    target: Target

    def with_column_as_row(self) -> DepthwiseConvolution:
        """Swap the axes of an image that is one pixel wide, since tiles run along rows."""
        height, width = self.height, self.width
        is_column = is_one(width.size) and width.is_pointwise and not is_one(height.outputs)
        # `sdot` covers a column of the filter, which gains more than a longer tile does.
        has_sdot = self.source.dtype in BYTES and self.target.tier.sliding_bytes is SDOT
        if not is_column or has_sdot or int(height.taps) > _WIDEST_FILTER:
            return self
        return replace(self, height=width, width=height)

    @functools.cached_property
    def problem(self) -> Problem:
        """The layer as the kernels see it: undilated, and with a depth multiplier of 1."""
        source, height, width = self.source, self.height, self.width
        channels = int(self.output.shape[3])
        if int(source.shape[3]) != channels:
            source = source.like((*source.shape[:3], channels))
        # `undilated_phase` returns a lattice's first input and its axis. See `step.py`.
        _, down = height.undilated_phase(Span(0, 1))
        row_step = int(down.stride)
        phases = range(min(width.phase_count, fixed_or(width.outputs, 1)))
        lattices = [width.undilated_phase(Span(0, width.outputs), phase)[1] for phase in phases]
        taps = int(height.taps)
        is_one_row = is_one(height.outputs)
        return Problem(
            self.target, source, self.weights, channels, taps, row_step, lattices, is_one_row
        )


DepthwiseAlgorithm = Algorithm[DepthwiseConvolution, list[Step]]


def _steps(layer: DepthwiseConvolution, strategy: Strategy, kind: type[Depthwise]) -> list[Step]:
    problem = strategy.problem
    steps: list[Step] = []
    if problem.source is not layer.source:  # Each channel is repeated by the depth multiplier.
        multiplier = problem.channels // int(layer.source.shape[3])
        repeated = View(layer.source, (layer.source.size, multiplier), (1, 0))
        steps += copy(repeated, View.of(problem.source, repeated.shape))
    step = kind(strategy, layer.output, layer.height, layer.width, layer.scaling)
    return [*steps, *layer.weights.steps, step]


class TiledKernel(DepthwiseAlgorithm):
    """The general kernels, whose register tile is some pixels of a row by some channels."""

    strategy: type[Strategy] = TiledStrategy

    def applies(self, layer: DepthwiseConvolution) -> bool:
        rows, columns = int(layer.height.taps), int(layer.width.taps)
        is_too_deep = layer.source.dtype == INT16 and rows * columns > _MAX_INT16_TAPS
        # A layer with one input channel is a plain convolution.
        return int(layer.source.shape[3]) > 1 and columns <= _WIDEST_FILTER and not is_too_deep

    def cost(self, layer: DepthwiseConvolution) -> float:
        """Return the cycles for one output pixel."""
        return self.strategy.cycles_per_pixel(
            layer.problem, self.strategy.choose_layout(layer.problem)
        )

    def build(self, layer: DepthwiseConvolution) -> list[Step]:
        return _steps(layer, self.strategy(layer.problem), Depthwise)


class SlidingKernel(TiledKernel):
    """The kernel that keeps a small filter of bytes in registers, and slides it along each row."""

    strategy = SlidingStrategy

    def applies(self, layer: DepthwiseConvolution) -> bool:
        is_static = layer.source.dtype in BYTES and layer.scaling.weight_scales  # It is not hybrid.
        # The kernel only requantizes, and must know at load whether the weights fit a byte.
        if not (layer.target.tier.sliding_bytes and is_static and layer.weights.known):
            return False
        if not super().applies(layer):
            return False
        problem = layer.problem
        taps, stride = int(problem.typical.taps), int(problem.typical.stride)
        return (
            problem.channels >= SLIDING_CHANNELS
            and max(problem.filter_height, taps) <= _MAX_SLIDING_TAPS
            # The kernel looks for padding on the left only under the first window.
            and problem.margins[0] <= taps
            # The window cannot skip a column.
            and stride <= taps
            # With a longer step, neighbouring output rows would share no input row.
            and problem.row_step <= 2
        )


_TILED = TiledKernel("depthwise_tiles")
_SLIDING = SlidingKernel("depthwise_sliding", margin=ALWAYS)


class DilatedRowInMemoryOrder(DepthwiseAlgorithm):
    """One of those kernels, which `dilated_row.py` takes along a row in memory order.

    It loads an input once for each tap. So it pays only where lattices would wait for memory.
    """

    def applies(self, layer: DepthwiseConvolution) -> bool:
        height, width = layer.height, layer.width
        is_row = height.is_pointwise and is_one(height.size) and not varies(*width)
        if not is_row or width.dilation == 1 or width.stride > 1:
            return False
        return int(width.size) >= int(width.extent) and _TILED.applies(layer)

    def cost(self, layer: DepthwiseConvolution) -> float:
        pays = self._pays_on_arm if layer.target.tier.is_arm else self._pays_on_x86
        return 0 if pays(layer) else UNPROFITABLE

    def _pays_on_x86(self, layer: DepthwiseConvolution) -> bool:
        """It has been timed only on AVX2, where it wins on a long row of narrow float pixels."""
        target, source = layer.target, layer.source
        if target.tier.name != "avx2" or source.dtype.kind != "f":
            return False
        is_long = int(layer.width.size) * layer.problem.channels >= _LONG_ROW_ELEMENTS
        is_narrow = layer.problem.channels <= _NARROW_CHANNELS
        return is_long and is_narrow and int(layer.width.taps) <= FEW_TAPS

    def _pays_on_arm(self, layer: DepthwiseConvolution) -> bool:
        width, problem, in_order = layer.width, layer.problem, layer.target.costs.in_order
        if layer.source.dtype.kind == "f":
            return problem.outgrows_caches and not (in_order and int(width.taps) > _IN_ORDER_TAPS)
        # Any other kernel of bytes would have to interleave the taps' rows.
        if problem.tier.sliding_bytes is not SMLAL_BYTES or not _SLIDING.applies(_as_column(layer)):
            return False
        shares_sets = width.dilation * problem.channels % _PAGE_BYTES == 0
        fills_strip = int(width.outputs) > SlidingStrategy.shortest_strip * width.dilation
        return in_order or (shares_sets and fills_strip)

    def build(self, layer: DepthwiseConvolution) -> list[Step]:
        column = _as_column(layer)
        kernel = _SLIDING if _SLIDING.applies(column) else _TILED
        return _steps(layer, kernel.strategy(column.problem), DilatedRow)


def _as_column(layer: DepthwiseConvolution) -> DepthwiseConvolution:
    """Return a layer of one row as `DilatedRow` shows it to the kernels."""
    taps, outputs = layer.width.taps, layer.width.outputs
    return replace(layer, height=Axis(taps, 1, taps), width=Axis(outputs, outputs))


class GroupedGemm(DepthwiseAlgorithm):
    """A grouped convolution with one group for each input channel. It takes any layer."""

    def cost(self, layer: DepthwiseConvolution) -> float:
        return UNPROFITABLE  # Without a depth multiplier it uses one lane of each vector.

    def build(self, layer: DepthwiseConvolution) -> list[Step]:
        source, output, weights = layer.source, layer.output, layer.weights
        groups, channels = int(source.shape[3]), int(output.shape[3])
        geometry = Geometry(
            source.shape[0], Axis(), layer.height, layer.width, channels=groups, groups=groups
        )
        elements = weights.elements.reshape(-1, channels).T.reshape(groups, channels // groups, -1)
        step = Gemm(source, output, geometry, weights, elements, layer.scaling, layer.target)
        return [*weights.steps, step]


DEPTHWISE_ALGORITHMS = (
    _TILED,
    DilatedRowInMemoryOrder("depthwise_dilated_row", margin=ALWAYS),
    _SLIDING,
    GroupedGemm("gemm"),
)
