"""The step for SCATTER_ND."""

from ...core.algebra import estimate, larger
from ...core.elements import BOOL, INT32
from ...core.sizes import Span, product
from ...core.tensor import Tensor, size_table
from ..emitter import Emitter
from ..step import Step
from .call import ScatterCall
from .step import OUT_OF_RANGE

# A column spans several cache lines, so that threads seldom share one. This is an estimate.
_COLUMN_ELEMENTS = 256


class Scatter(Step):
    """Adds slices of `updates` to an output that an earlier step cleared.

    Indices may repeat, so threads cannot divide the slices among them. The grid has one row, and
    each column is the same range of elements in every slice.
    """

    kind = "scatter"
    failure = OUT_OF_RANGE

    def __init__(self, updates: Tensor, indices: Tensor, output: Tensor) -> None:
        super().__init__([updates, indices], output)
        self.dtype = output.dtype
        self.index_depth = int(indices.shape[-1])
        self.sizes = size_table(output.shape[: self.index_depth])
        self.count = product(indices.shape[:-1])
        self.length = product(output.shape[self.index_depth :])
        self.columns = larger(self.length // _COLUMN_ELEMENTS, 1)
        self.cycles = estimate(self.count) * (4 + self.index_depth) + estimate(updates.nbytes) / 8

    def emit(self, emitter: Emitter, rows: Span, columns: Span) -> None:
        first, width, _ = columns.in_elements(self.columns, _COLUMN_ELEMENTS, self.length)
        call = ScatterCall(
            index_depth=self.index_depth,
            is_logical=self.dtype == BOOL,
            updates=self.inputs[0].at(first, self.dtype),
            indices=self.inputs[1].at(0, INT32),
            target=self.output.at(first, self.dtype),
            sizes=self.sizes.at(),
            count=self.count,
            row_stride=self.length,
            width=width,
        )
        emitter.call(call)
