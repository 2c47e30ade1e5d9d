"""The steps that gather slices of a tensor, or rows of a quantized table, by their indices."""

from typing import Any

import numpy as np

from ...core.algebra import estimate
from ...core.elements import FLOAT32, INT32, UINT8, BlockQuantization
from ...core.sizes import Span, product
from ...core.tensor import Int4, Tensor, borrowed, constant, size_table
from ..copy.step import run_pieces
from ..emitter import Emitter
from ..step import Block, Step
from .call import DequantizeRowsCall, GatherCall

OUT_OF_RANGE = "an index is out of range"
# In-place post-ops run after each chunk of so many bytes, the size of a typical level 1 cache.
_CHUNK_BYTES = 32 << 10


class Pick(Step):
    """Gathers slices by indexing the source's `axes`.

    Each position along the first `batch_rank` axes has its own indices. The grid has a row for each
    slice of the output.
    """

    kind = "gather"
    takes_passes = True

    def __init__(
        self, source: Tensor, indices: Tensor, output: Tensor, axes: range, batch_rank: int = 0
    ) -> None:
        super().__init__([source, indices], output)
        shape, self.itemsize = source.shape, source.dtype.itemsize
        self.index_type, self.index_depth = indices.dtype, len(axes)
        self.sizes = size_table(shape[axes.start : axes.stop])
        self.length, outer_count = product(shape[axes.stop :]), product(shape[: axes.start])
        self.outer_stride = source.nbytes // outer_count
        self.outer_per_batch = product(shape[batch_rank : axes.start])
        self.rows = output.size // self.length
        self.count = self.rows // outer_count
        self.cycles = estimate(self.rows) * (2 + self.index_depth) + estimate(output.nbytes) / 16
        self.failure = "" if indices.is_constant else OUT_OF_RANGE

    def emit(self, emitter: Emitter, rows: Span, columns: Span) -> None:
        run = self.length * self.itemsize
        for chunk in self.cached_parts(emitter, rows, _CHUNK_BYTES // run):
            for piece, pieces in run_pieces(emitter, run):
                call = GatherCall(
                    index_depth=self.index_depth,
                    piece=piece,
                    pieces=pieces,
                    source=self.inputs[0].at(0, UINT8),
                    indices=self.inputs[1].at(0, self.index_type),
                    target=self.output.at(0, UINT8),
                    sizes=self.sizes.at(),
                    first_row=chunk.start,
                    stop_row=chunk.stop,
                    count=self.count,
                    outer_stride=self.outer_stride,
                    outer_per_batch=self.outer_per_batch,
                    run=run,
                )
                emitter.call(call)
            self.finish(
                emitter, Block(chunk.start * self.length, chunk.length, self.length, self.length)
            )


class PickQuantized(Step):
    """Gathers and dequantizes rows of a constant table, which it reads where the model stores it.

    The grid has a row for each index.
    """

    kind = "embedding"
    takes_passes = True

    def __init__(self, table: Tensor, indices: Tensor, output: Tensor) -> None:
        super().__init__([indices], output)
        self.rows, self.index_type = indices.size, indices.dtype
        self.length = int(product(table.shape[1:]))
        self.fields = table.once("table", lambda: _table_fields(table, self.length))
        self.cycles = estimate(output.size) / 4 + 20 * estimate(self.rows)
        self.failure = "" if indices.is_constant else OUT_OF_RANGE

    def emit(self, emitter: Emitter, rows: Span, columns: Span) -> None:
        for chunk in self.cached_parts(emitter, rows, _CHUNK_BYTES // (4 * self.length)):
            indices = self.inputs[0].at(chunk.start, self.index_type)
            start = chunk.start * self.length
            target = self.output.at(start, FLOAT32)
            emitter.call(
                DequantizeRowsCall(indices=indices, target=target, rows=chunk.length, **self.fields)
            )
            self.finish(emitter, Block(start, chunk.length, self.length, self.length))


def _table_fields(table: Tensor, length: int) -> dict[str, Any]:
    quantization, is_int4 = table.quantization, table.is_int4
    fields: dict[str, Any] = {"in_nibbles": is_int4, "table_rows": table.shape[0]}
    stored = table.content.pairs if isinstance(table.content, Int4) else table.value
    fields["table"] = borrowed(stored).at()
    if isinstance(quantization, BlockQuantization):
        bits = quantization.block_scales.view("uint16")
        scales, blocks = borrowed(bits), bits.shape[1]
    else:
        scales, blocks = constant(np.array(quantization.scales), FLOAT32), 1
        if any(quantization.zero_points):
            zero_points = np.resize(quantization.zero_points, len(quantization.scales))
            fields["zero_points"] = constant(zero_points, INT32).at()
    block = length // blocks
    fields["lanes"] = 16 if block >= 16 and not (is_int4 and block % 2) else 1
    fields["scale_stride"] = blocks if scales.size > 1 else None
    return fields | {"scales": scales.at(), "blocks": blocks, "block": block}
