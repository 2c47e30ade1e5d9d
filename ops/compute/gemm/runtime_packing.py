"""The step that packs a right operand which is computed at run time, as in attention."""

from __future__ import annotations

from typing import NamedTuple

from ...core.algebra import Size, estimate
from ...core.elements import FLOAT32, INT8, INT16, INT32, is_quantized
from ...core.sizes import (
    Shape,
    Span,
    capacity,
    fixed_or,
    product,
    provably,
    round_up,
    varies,
)
from ...core.tensor import Tensor
from ...target.dots import SADALP, SADALP_SUBTRACTING, Dot
from ...target.tiers import Target, Tier
from ..copy.layout import Layout
from ..copy.progression import offset_of
from ..emitter import Emitter
from ..step import Step
from ..weighted.algorithm import choose
from ..weighted.step import ChannelLayout
from ..weighted.weights import Weights, staged_offset
from .algorithms import RUNTIME_ALGORITHMS, GemmLayer
from .call import PackPanelsCall
from .layout import PanelLayout, Panels, lane_channels, lay_out
from .panels import row_sum_panel
from .tiling import PanelRun
from .unpacked import row_major_panels, unpacked_panels

_SMALLEST_SQUARE = 4  # A depth that whole vectors do not divide is transposed in such squares.
_ONE_TILE_ROWS = 6  # A single tile reads each weight once, and so cannot repay its packing.
_TYPICAL_CHANNELS = 256  # This stands in for a variable number, when the algorithm is chosen.


def has_rows(matrices: Layout) -> bool:
    """Whether the matrices' rows are contiguous and evenly spaced, as the kernels need."""
    return matrices.is_contiguous(-1) and matrices.stride(-2) is not None


class RuntimeMatrices(NamedTuple):
    """A right operand that is not constant, and the left operand that it multiplies."""

    right: Layout  # It is [..., depth, channel], and is contiguous along one of those two.
    left: Tensor

    @property
    def shape(self) -> Shape:
        """The shape as [matrix, channel, depth]."""
        *batches, depth, channels = self.right.shape
        return product(batches), channels, depth


def _choose_dot(tier: Tier, weights: Weights, left: Tensor, depth: Size) -> Dot:
    right = weights.tensor
    if not is_quantized(right.dtype):
        return tier.floats
    if left.dtype == INT16:
        return tier.shorts_for(right.dtype)
    if not tier.bytes or right.dtype != INT8:
        return tier.shorts
    # These weights cannot be checked at load for a pair that would overflow SADALP's 16 bits.
    dot = SADALP_SUBTRACTING if tier.bytes is SADALP else tier.bytes
    # The row sums need a constant panel, and so a fixed depth.
    has_row_terms = right.zero_point or dot.packing.complements
    return tier.shorts if has_row_terms and varies(depth) else dot


def _choose_loop(
    target: Target, dot: Dot, weights: Weights, source: RuntimeMatrices, rows: int
) -> Dot:
    """Return the Dot of the cheapest inner loop. A variable depth keeps the default's."""
    _, channels, depth = source.shape
    if varies(depth):
        return dot
    count = fixed_or(channels, _TYPICAL_CHANNELS)
    layer = GemmLayer(
        target,
        dot,
        weight_type=dot.weight,
        is_known=False,
        rows=rows,
        segments=1,
        segment_length=int(depth),
        channels=count,
        operands=(source.left, weights.tensor) if has_rows(source.right.swapped()) else None,
        packing_cycles=count * int(depth) * target.costs.gemm.transposing / dot.kr,
    )
    return choose(RUNTIME_ALGORITHMS, layer, target.algorithm).build(layer)


def pack_at_run_time(
    target: Target, weights: Weights, source: RuntimeMatrices, rows: int
) -> Panels:
    """Return the panels, and append any steps that fill them to `weights.steps`."""
    tier = target.tier
    matrices, channels, depth = source.shape
    dot = _choose_dot(tier, weights, source.left, depth)
    looping_dot = _choose_loop(target, dot, weights, source, rows)
    if looping_dot.loop.along_depth:
        return unpacked_panels(target, looping_dot, source.right.swapped(), 1, rows)
    in_floats = weights.tensor.dtype == dot.weight == FLOAT32
    if in_floats and has_rows(source.right) and rows <= _ONE_TILE_ROWS and not varies(channels):
        return row_major_panels(target, dot, source.right, rows)
    dot = looping_dot
    weight_offset = weights.tensor.zero_point if dot.is_bytewise else 0
    layout = lay_out(target, dot, dot.weight, rows, (channels, 1, depth), weight_offset)
    widths = [round_up(run.width, tier.lanes) for run in layout.runs]
    padded_channels = sum(width * run.panels for width, run in zip(widths, layout.runs))
    bias = [Tensor(INT32, (matrices, padded_channels))] if dot.is_bytewise else []
    # With variable channels the last panel is partial, and its kernel reads a whole one's entries.
    max_channels = capacity(channels) + (widths[0] if varies(channels) else 0)
    order = lane_channels(1, max_channels, tier.lanes)
    own_bias = weights.pack_bias(order, INT32) if bias and weights.bias else None
    packed = []
    for run, width in zip(layout.runs, widths):
        shape = (matrices, run.panels, 1, layout.k_groups, width, dot.kr)
        packed.append(Tensor(dot.weight, shape))
        weights.steps.append(PackPanels(source, own_bias, [packed[-1], *bias], layout, run, target))
    channel_layout = ChannelLayout(None, dot, order, biases=bias[0] if bias else None)
    if source.left.dtype == INT16:
        channel_layout = channel_layout._replace(max_int16_sum=weights.max_int16_sum_of_type(depth))
    return Panels(layout, channel_layout, packed, row_sum_panel(layout, depth, tier.lanes))


class PackPanels(Step):
    """Packs one run of panels. Its grid has a row for each of them, through all the matrices.

    A Dot of bytes leaves the zero points in its operands. A second output then receives the bias
    that cancels the left operand's, added to `own_bias` if the node has one.
    """

    kind = "repack"

    def __init__(
        self,
        source: RuntimeMatrices,
        own_bias: Tensor | None,
        outputs: list[Tensor],
        layout: PanelLayout,
        run: PanelRun,
        target: Target,
    ) -> None:
        right, tier = source.right, target.tier
        super().__init__([right.tensor, own_bias] if own_bias else [right.tensor], *outputs)
        self.run = run
        self.dot = layout.dot
        self.matrices, self.channels, self.depth = source.shape
        self.right = right
        self.batches = right.batch_loops
        self.transposes = not has_rows(right)
        self.row_stride = (right.swapped() if self.transposes else right).row_stride
        self.input_zero_point = source.left.zero_point - staged_offset(source.left, layout.dot)
        self.rows = self.matrices * run.panels
        # Packing from rows transposes no squares.
        self.width, self.square, self.is_ragged = run.width, 0, varies(self.channels)
        if self.transposes:
            self.width = round_up(run.width, tier.lanes)  # Lanes beyond the last column repeat it.
            is_whole = provably(self.depth % (tier.lanes * layout.dot.kr) == 0)
            self.square = tier.lanes if is_whole else _SMALLEST_SQUARE
            self.is_ragged = not provably(self.depth % (self.square * layout.dot.kr) == 0)
        self.overreads = self.is_ragged or varies(self.channels)
        # The cycles for each element of a row are an estimate.
        each = target.costs.gemm.transposing / layout.dot.kr if self.transposes else 2 / tier.lanes
        self.cycles = estimate(outputs[0].size) * each

    def emit(self, emitter: Emitter, rows: Span, columns: Span) -> None:
        packed, *bias = self.outputs
        first = self.run.first_channel
        # One call packs matrices that lie at one stride, which the innermost batch loop gives.
        evenly_spaced, step = self.batches[-1] if self.batches else (1, 0)
        panels_per_call = evenly_spaced * self.run.panels
        for group, panels in emitter.periods(rows, panels_per_call, self.matrices // evenly_spaced):
            matrix = group * evenly_spaced
            corner = self.right.offset + offset_of(matrix, self.batches)
            corner += first * (self.row_stride if self.transposes else 1)
            call = PackPanelsCall(
                dot=self.dot,
                columns_per_panel=self.width,
                square=self.square,
                is_ragged=self.is_ragged,
                source=self.inputs[0].at(corner, self.right.tensor.dtype),
                target=packed.at(matrix * product(packed.shape[1:])),
                first_panel=panels.start,
                stop_panel=panels.stop,
                panels=self.run.panels,
                matrix_stride=step,
                depth=self.depth,
                row_stride=self.row_stride,
                columns=self.channels - first,
                zero_point=self.right.tensor.zero_point,
                bias=bias[0].at(matrix * bias[0].shape[1] + first) if bias else None,
                bias_stride=bias[0].shape[1] if bias else None,
                own_bias=self.inputs[1].at(first) if len(self.inputs) > 1 else None,
                left_zero=self.input_zero_point if bias else None,
            )
            emitter.call(call)
