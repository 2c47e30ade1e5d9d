"""The step for TOPK_V2."""

from ...core.algebra import estimate
from ...core.elements import INT32, INT64
from ...core.sizes import Span, product, round_up
from ...core.tensor import SCRATCH, Ref, Tensor
from ..emitter import Emitter
from ..step import Step
from .call import BLOCK, TopKCall


class TopKRows(Step):
    """Finds the k greatest elements along the last axis. The grid's rows are the source's rows."""

    kind = "top k"

    def __init__(self, source: Tensor, values: Tensor, indices: Tensor) -> None:
        super().__init__([source], values, indices)
        self.dtype, self.index_type = source.dtype, indices.dtype
        self.key_type = INT64 if source.dtype == INT64 else INT32
        self.rows, self.length = product(source.shape[:-1]), source.shape[-1]
        self.k = values.shape[-1]
        self.capacity = round_up(self.length, BLOCK) + BLOCK
        self.scratch = 2 * self.capacity * (self.key_type.itemsize + INT32.itemsize)
        # The costs of scanning an element, and of sorting a result, are rough estimates.
        self.cycles = estimate(source.size) / 2 + 50 * estimate(values.size + self.rows)

    def emit(self, emitter: Emitter, rows: Span, columns: Span) -> None:
        call = TopKCall(
            source=self.inputs[0].at(rows.start * self.length, self.dtype),
            values=self.outputs[0].at(rows.start * self.k, self.dtype),
            indices=self.outputs[1].at(rows.start * self.k, self.index_type),
            keys=Ref(SCRATCH, 2 * self.capacity * INT32.itemsize, self.key_type),
            positions=Ref(SCRATCH, 0, INT32),
            capacity=self.capacity,
            rows=rows.length,
            length=self.length,
            k=self.k,
        )
        emitter.call(call)
