"""The algorithms for CONV_2D. The table is at the end, and `weighted/algorithm.py` chooses."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from ...core.elements import BYTES, FLOAT32, INT16
from ...core.sizes import fixed_or, varies
from ...core.tensor import Tensor
from ...numerics.scaling import Scaling
from ...numerics.winograd import FLOAT_TRANSFORMS, INTEGER_TRANSFORMS, TAPS, Transform
from ...target.dots import SDOT, Dot
from ...target.tiers import Target
from ..gemm.geometry import Geometry
from ..gemm.step import Gemm
from ..gemm.tiling import TYPICAL_ROWS, matrix_cycles
from ..step import Step
from ..weighted.algorithm import UNPROFITABLE, Algorithm
from ..weighted.weights import Weights
from .byte_winograd import blocking as byte_winograd
from .byte_winograd.call import TRANSFORM_LANES
from .byte_winograd.step import ByteWinograd
from .kn2row import kn2row_steps
from .winograd import blocking as winograd
from .winograd import safety
from .winograd.step import Winograd
from .zero_skipping import blocking as zero_skipping
from .zero_skipping.call import SCAN_LANES
from .zero_skipping.step import SkippingGemm


@dataclass
class Convolution:
    """The layer that an algorithm is chosen for. A hybrid one's `source` is already quantized."""

    source: Tensor
    output: Tensor
    geometry: Geometry
    weights: Weights
    scaling: Scaling
    target: Target

    @functools.cached_property
    def gemm(self) -> Gemm:
        """The direct GEMM's step. Making it packs the weights."""
        weights, geometry = self.weights, self.geometry
        elements = weights.matrices(geometry.groups)
        return Gemm(
            self.source, self.output, geometry, weights, elements, self.scaling, self.target
        )

    @property
    def has_plain_filter(self) -> bool:
        """Whether the layer has one group, and constant weights that are not int4."""
        return self.geometry.groups == 1 and self.weights.known and not self.weights.tensor.is_int4

    @functools.cached_property
    def is_plain_3x3(self) -> bool:
        axes = self.geometry.height, self.geometry.width
        is_3x3 = all((axis.taps, axis.stride, axis.dilation) == (TAPS, 1, 1) for axis in axes)
        return is_3x3 and self.has_plain_filter


ConvAlgorithm = Algorithm[Convolution, Step]


class DirectGemm(ConvAlgorithm):
    """A GEMM whose rows are the input's patches, as in im2col.

    Asking for its cost packs the weights. An algorithm that would not use those packed weights
    therefore estimates its own `baseline`.
    """

    def cost(self, layer: Convolution) -> float:
        return layer.gemm.cycles

    def build(self, layer: Convolution) -> Step:
        return layer.gemm


class WinogradTiles(ConvAlgorithm):
    """Winograd's F(side x side, 3x3), in floats or in int16s. Its costs are times for one image."""

    _TYPICAL_SIDE = 32  # This stands in for an image's height or width, if that is variable.
    # The GEMMs never flush their accumulators, so float16 sums round more as the depth grows. This
    # limit on the input channels is an estimate.
    _DEEPEST_FLOAT16_SUM = 256

    def __init__(self, name: str, side: int, margin: float) -> None:
        super().__init__(name, margin)
        self.side = side

    def applies(self, layer: Convolution) -> bool:
        if not layer.is_plain_3x3:
            return False
        if layer.weights.in_floats and not self._allows_rounding_error(layer):
            return False
        dot = self._dot(layer)
        shape = self._shape(layer)
        # The GEMMs' loop always runs once, and the kernels take only whole vectors of channels.
        fills_an_iteration = shape.inputs >= dot.loop.unroll * dot.kr
        return fills_an_iteration and min(shape.inputs, shape.outputs) >= layer.target.tier.lanes

    def applies_to_weights(self, layer: Convolution) -> bool:
        if not layer.weights.in_floats:
            return safety.stays_exact(layer.weights, self._transform(layer))
        filters = layer.weights.tensor
        return safety.stays_finite(filters) and (
            layer.target.fast_math or safety.reads_whole_window(filters)
        )

    def cost(self, layer: Convolution) -> float:
        weights = layer.weights
        # A dot product of four bytes is already faster than Winograd in 16 bits.
        if not weights.in_floats and layer.target.tier.fastest_dot(weights.tensor.dtype).kr >= 4:
            return UNPROFITABLE
        return self._blockings(layer)[0].cycles

    def baseline(self, layer: Convolution, default: ConvAlgorithm) -> float:
        dot = self._dot(layer)
        if not dot.is_float and layer.source.dtype != INT16:
            dot = layer.target.tier.bytes or dot
        return winograd.direct_cycles(layer.target, dot, self._shape(layer))

    def build(self, layer: Convolution) -> Step:
        weights = layer.weights
        blocking = winograd.with_shared_panel_width(weights.tensor, self._blockings(layer))
        return Winograd(
            layer.source,
            layer.output,
            layer.geometry,
            weights,
            blocking,
            layer.scaling,
            layer.target,
        )

    def _allows_rounding_error(self, layer: Convolution) -> bool:
        """Whether this float layer may take the extra rounding error of Winograd's transforms."""
        target = layer.target
        is_wanted = target.fast_math
        if is_wanted is None:  # The option is not set either way.
            is_wanted = not layer.output.facts.is_sensitive
        is_shallow = (
            target.tier.floats.accumulator == FLOAT32
            or int(layer.geometry.channels) <= self._DEEPEST_FLOAT16_SUM
        )
        return is_wanted and layer.weights.tensor.dtype == FLOAT32 and is_shallow

    def _dot(self, layer: Convolution) -> Dot:
        return layer.target.tier.floats if layer.weights.in_floats else layer.target.tier.shorts

    def _transform(self, layer: Convolution) -> Transform:
        transforms = FLOAT_TRANSFORMS if layer.weights.in_floats else INTEGER_TRANSFORMS
        return next(transform for transform in transforms if transform.side == self.side)

    def _shape(self, layer: Convolution) -> winograd.LayerShape:
        geometry = layer.geometry
        return winograd.LayerShape(
            fixed_or(geometry.height.outputs, self._TYPICAL_SIDE),
            fixed_or(geometry.width.outputs, self._TYPICAL_SIDE),
            int(geometry.channels),
            int(layer.weights.tensor.shape[0]),
        )

    def _blockings(self, layer: Convolution) -> list[winograd.WinogradBlocking]:
        parts = 2 if layer.source.dtype == INT16 else 1  # `winograd/call.py` explains them.
        return winograd.ranked_blockings(
            layer.target, self._dot(layer), parts, self._transform(layer), self._shape(layer)
        )


class ZeroSkipping(ConvAlgorithm):
    """A float 1x1 convolution that multiplies only where its input is not zero.

    The first input shape that a filter meets decides for all later shapes, so the costs are for
    that shape.
    """

    # These limits are estimates.
    _MIN_ROWS = 8  # Fewer rows do not repay the fetching of each block of weights.
    _SHALLOWEST, _NARROWEST = 128, 32  # A network's first layers have too few zeros.

    def applies(self, layer: Convolution) -> bool:
        # The kernels read each row in place as one pixel, from weights that are packed at load.
        if not (layer.geometry.is_dense and layer.has_plain_filter):
            return False
        tier, filters = layer.target.tier, layer.weights.tensor
        in_float32 = layer.source.dtype == filters.dtype == tier.floats.weight == FLOAT32
        # The scan reads only whole vectors.
        return in_float32 and bool(tier.skipping_floats) and int(filters.shape[3]) % SCAN_LANES == 0

    def applies_to_weights(self, layer: Convolution) -> bool:
        weights = layer.weights
        return weights.tensor.once("skipping is exact", lambda: zero_skipping.is_exact(weights))

    def cost(self, layer: Convolution) -> float:
        # Only a ReLU leaves enough zeros. An in-order core would wait for each index's loads.
        if not layer.source.facts.is_rectified or layer.target.costs.in_order:
            return UNPROFITABLE
        first = self._first_problem(layer)
        is_small = first.depth < self._SHALLOWEST or first.channels < self._NARROWEST
        if is_small or first.rows < self._MIN_ROWS:
            return UNPROFITABLE
        return first.rows * zero_skipping.best_blocking(first).row_cycles(first.channels)

    def baseline(self, layer: Convolution, default: ConvAlgorithm) -> float:
        return zero_skipping.direct_cycles(self._first_problem(layer))

    def build(self, layer: Convolution) -> Step:
        blocking = zero_skipping.best_blocking(self._first_problem(layer))
        weights = layer.weights
        return SkippingGemm(
            layer.source,
            layer.output,
            layer.geometry,
            weights,
            blocking,
            layer.scaling,
            layer.target,
        )

    def _first_problem(self, layer: Convolution) -> zero_skipping.Problem:
        """Return the GEMM's shape as it was when this filter was first planned."""
        filters, dot = layer.weights.tensor, layer.target.tier.skipping_floats
        assert dot
        channels, _, _, depth = map(int, filters.shape)
        rows = fixed_or(layer.geometry.rows, TYPICAL_ROWS)
        problem = zero_skipping.Problem(layer.target, dot, rows, depth, channels)
        return filters.once(("skipping", dot), lambda: problem)


class ByteWinogradColumns(ConvAlgorithm):
    """Winograd's F(2, 3) down the columns, in bytes, with the direct GEMM as a run-time fallback.

    Each transformed weight that does not fit a byte is an outlier, which costs time. So it is
    faster only for small weights, which are mostly in filters with one scale for all channels.
    """

    # The transformed filter is a third larger. With fewer pixels, fetching it is estimated to undo
    # the gain.
    _MIN_PIXELS = 128
    _DEEPEST = 4096  # Up to this many channels, the sums of small weights fit 32 bits.
    _DEEPEST_FOR_ANY_WEIGHTS = _DEEPEST // 6  # A transformed uint8 weight can be 6 times 127.

    def applies(self, layer: Convolution) -> bool:
        geometry, tier = layer.geometry, layer.target.tier
        if not (tier.bytes == SDOT and layer.source.dtype in BYTES and layer.is_plain_3x3):
            return False
        # The step's bands and its table of offsets are fixed when it is planned.
        if varies(geometry.channels, *geometry.height, *geometry.width):
            return False
        channels = int(geometry.channels)
        if channels % TRANSFORM_LANES or channels > self._DEEPEST:
            return False
        # Making the direct GEMM packs its weights, which the layer needs either way.
        layout = layer.gemm.layout
        # The kernels share that GEMM's panels and epilogue. They take only `sdot`, integer outputs,
        # and panels of one width that fill whole vectors.
        if layout.dot != SDOT or layer.gemm.scaled or len(layout.runs) > 1:
            return False
        return layout.runs[0].width % tier.lanes == 0 and self._bands(layer).holds_a_tile

    def applies_to_weights(self, layer: Convolution) -> bool:
        return self._filter(layer) is not None

    def cost(self, layer: Convolution) -> float:
        """Return the cycles without outliers, which `applies_to_weights` keeps within the margin.

        One outlier's cycles are subtracted, so a layer is refused only if it misses the margin by
        at least that much.
        """
        if layer.geometry.height.outputs * layer.geometry.width.outputs < self._MIN_PIXELS:
            return UNPROFITABLE
        bands = self._bands(layer)
        return bands.cycles - bands.outlier_cycles

    def build(self, layer: Convolution) -> Step:
        geometry, weights = layer.geometry, layer.weights
        transformed = self._filter(layer)
        assert transformed
        blocking = byte_winograd.make_blocking(layer.gemm, self._bands(layer), transformed)
        return ByteWinograd(
            layer.source,
            layer.output,
            geometry,
            weights,
            weights.matrices(),
            blocking,
            layer.scaling,
            layer.target,
        )

    def _bands(self, layer: Convolution) -> byte_winograd.Bands:
        return byte_winograd.choose_bands(layer.gemm, layer.target)

    def _filter(self, layer: Convolution) -> byte_winograd.TransformedFilter | None:
        """Return the transformed filter, unless it has too many outliers for the first shape."""
        weights = layer.weights
        (panel_run,) = layer.gemm.layout.runs
        is_forced = layer.target.algorithm == self.name

        def transform_once() -> byte_winograd.TransformedFilter | None:
            bands = self._bands(layer)
            # `allowance` is the number of outliers at which the layer would miss its margin.
            allowance = (self.margin * layer.gemm.cycles - bands.cycles) / bands.outlier_cycles
            if is_forced and int(layer.geometry.channels) <= self._DEEPEST_FOR_ANY_WEIGHTS:
                allowance = math.inf
            return byte_winograd.transform_filter(weights, panel_run, allowance)

        return weights.tensor.once(("byte winograd", panel_run, is_forced), transform_once)


class Kn2Row(ConvAlgorithm):
    """A float layer with few output channels, whose taps fill the vectors. See `kn2row.py`."""

    _MOST_CHANNELS = 8  # With more, the direct GEMM fills its vectors and reuses its loads.

    def applies(self, layer: Convolution) -> bool:
        geometry, floats = layer.geometry, layer.target.tier.floats
        types = layer.source.dtype, layer.output.dtype, layer.weights.tensor.dtype, floats.weight
        if not (layer.has_plain_filter and geometry.taps > 1 and {*types} == {FLOAT32}):
            return False
        sizes = geometry.images, *geometry.height, *geometry.width
        return not varies(*sizes) and int(layer.output.shape[3]) <= self._MOST_CHANNELS

    def cost(self, layer: Convolution) -> float:
        geometry, target = layer.geometry, layer.target
        depth, count = int(geometry.channels), int(layer.output.shape[3]) * geometry.taps
        pixels = int(layer.source.size) // depth
        # Each product is then padded, gathered and added. That cost is an estimate.
        term = target.costs.gemm.store + 1.5 * target.costs.gemm.float_epilogue
        multiplying = matrix_cycles(target, target.tier.floats, pixels, count, depth)
        return multiplying + int(geometry.rows) * count * term

    def build(self, layer: Convolution) -> Step:
        *earlier, last = kn2row_steps(
            layer.source, layer.output, layer.geometry, layer.weights, layer.scaling, layer.target
        )
        layer.weights.steps += earlier
        return last


# The margins are estimates. They allow for the errors of each entry's cost model.
CONV_ALGORITHMS = (
    DirectGemm("gemm"),
    WinogradTiles("winograd_4x4", side=4, margin=0.92),
    WinogradTiles("winograd_2x2", side=2, margin=0.92),
    Kn2Row("kn2row", margin=0.8),
    ZeroSkipping("zero_skipping", margin=0.9),
    ByteWinogradColumns("byte_winograd", margin=0.92),
)
