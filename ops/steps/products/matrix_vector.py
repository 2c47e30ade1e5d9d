"""The product of a few rows with a matrix that is too large for any cache."""

import numpy as np

from ...core.algebra import Size, estimate
from ...core.elements import is_quantized
from ...core.model import Tensor
from ...core.sizes import Span, ceil_div, varies
from ...core.step import Block
from ...core.tiers import Tier
from ...core.walk import Walk
from ...numerics.scaling import Scaling
from ...signatures.products import MATRIX_VECTOR_TURN, MatrixVectorCall
from ..weighted import Lanes, WeightedStep
from ..weights import Weights
from .gemm import BYTES_FETCHED_PER_CYCLE
from .panels import MATRIX_VECTOR_ROWS

# Such a product runs at the speed of memory however its weights lie, so a packed copy would only
# double the memory that they take.
_LEAST_BYTES = 8 << 20


def reads_in_place(rows: Size, weights: Weights, tier: Tier) -> bool:
    channels, depth = weights.tensor.shape
    few = not varies(rows) and rows <= MATRIX_VECTOR_ROWS
    whole_vectors = channels >= tier.lanes and depth >= MATRIX_VECTOR_TURN
    return bool(few and weights.known and weights.tensor.nbytes >= _LEAST_BYTES and whole_vectors)


class MatrixVector(WeightedStep):
    """Reads the weights where the model has them. Its columns are blocks of channels.

    The last block overlaps the one before it, so those two make one column.
    """

    kind = "gemm"
    takes_addend = True

    def __init__(
        self, source: Tensor, output: Tensor, weights: Weights, scaling: Scaling, tier: Tier
    ) -> None:
        super().__init__(source, output, weights, scaling, tier)
        self.channels, self.depth = map(int, weights.tensor.shape)
        self.source_type, self.source_zero = source.dtype, source.zero_point
        self.height = source.size // self.depth
        self.columns, self.blocks = self.channels // tier.lanes, ceil_div(self.channels, tier.lanes)
        self.macs = self.height * weights.tensor.size
        self.cycles = estimate(self.height * weights.tensor.nbytes) / BYTES_FETCHED_PER_CYCLE
        starts = np.minimum(np.arange(self.blocks) * tier.lanes, self.channels - tier.lanes)
        order = (starts[:, None] + np.arange(tier.lanes)).ravel()
        dot = tier.shorts if is_quantized(source.dtype) else tier.floats
        self.take_filter([], Lanes(("in place", tier), dot, order))

    def walk(self, walk: Walk, rows: Span, columns: Span) -> None:
        blocks = columns.in_elements(self.columns, 1, self.blocks)
        call = MatrixVectorCall(
            dot=self.lanes.dot,
            source=self.inputs[0].at(0, self.source_type),
            weights=self.weights.tensor.at(),
            source_zero=self.source_zero,
            weight_zero=self.weights.tensor.zero_point,
            rows=self.height,
            depth=self.depth,
            channels=self.channels,
            first_block=blocks.start,
            stop_block=blocks.stop,
            **self.storing_fields(0, 0),
        )
        walk.call(call)
        channels = columns.in_elements(self.columns, self.tier.lanes, self.channels)
        self.finish(walk, Block(channels.start, self.height, channels.length, self.channels))
