"""The step that copies the runs that some indices pick."""

import math
from collections.abc import Iterator

import numpy as np

from ..core.model import INT64, UINT8, Tensor, constant
from ..core.step import Block, Call, Step, chunks, kernel
from .strided import run_settings

OUT_OF_RANGE = "an index is out of range"
_BAND_BYTES = 32 << 10


class Pick(Step):
    """Indexes the source's `axes`. Each of its first `batch_rank` axes has indices of its own.

    Its rows are the runs that the indices pick.
    """

    kind = "gather"
    takes_epilogue = True

    def __init__(
        self, source: Tensor, indices: Tensor, output: Tensor, axes: range, batch_rank: int = 0
    ) -> None:
        super().__init__([source, indices], output)
        shape, self.itemsize = source.shape, source.dtype.itemsize
        self.index_type, self.depth = indices.dtype, len(axes)
        self.sizes = constant(np.array(shape[axes.start : axes.stop], INT64))
        self.length, slabs = math.prod(shape[axes.stop :]), math.prod(shape[: axes.start])
        self.slab_bytes = source.nbytes // slabs
        self.slabs_in_batch = math.prod(shape[batch_rank : axes.start])
        self.rows = output.size // self.length
        self.count = self.rows // slabs
        self.cycles = self.rows * (2 + self.depth) + output.nbytes / 16
        self.failure = OUT_OF_RANGE if indices.data is None else ""

    def calls(self, rows: range, columns: range) -> Iterator[Call]:
        run = self.length * self.itemsize
        for band in chunks(rows, _BAND_BYTES // run) if self.epilogue else [rows]:
            yield kernel("copying.gather", depth=self.depth, **run_settings(run))(
                source=self.inputs[0].at(0, UINT8),
                indices=self.inputs[1].at(0, self.index_type),
                target=self.output.at(0, UINT8),
                sizes=self.sizes.at(),
                first_row=band.start,
                stop_row=band.stop,
                count=self.count,
                slab_bytes=self.slab_bytes,
                slabs_in_batch=self.slabs_in_batch,
                run=run,
            )
            yield from self.finish(
                Block(band.start * self.length, len(band), self.length, self.length)
            )
