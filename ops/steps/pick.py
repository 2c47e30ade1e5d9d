"""The step that copies the runs that some indices pick."""

from ..core.algebra import estimate
from ..core.elements import UINT8
from ..core.model import Tensor, size_table
from ..core.sizes import Span, product
from ..core.step import Block, Step
from ..core.walk import Walk
from ..signatures.movement import GatherCall
from .strided import run_pieces

OUT_OF_RANGE = "an index is out of range"
_BAND_BYTES = 32 << 10


class Pick(Step):
    """Indexes the source's `axes`. Each of its first `batch_rank` axes has indices of its own.

    Its rows are the runs that the indices pick.
    """

    kind = "gather"
    takes_passes = True

    def __init__(
        self, source: Tensor, indices: Tensor, output: Tensor, axes: range, batch_rank: int = 0
    ) -> None:
        super().__init__([source, indices], output)
        shape, self.itemsize = source.shape, source.dtype.itemsize
        self.index_type, self.depth = indices.dtype, len(axes)
        self.sizes = size_table(shape[axes.start : axes.stop])
        self.length, slabs = product(shape[axes.stop :]), product(shape[: axes.start])
        self.slab_bytes = source.nbytes // slabs
        self.slabs_in_batch = product(shape[batch_rank : axes.start])
        self.rows = output.size // self.length
        self.count = self.rows // slabs
        self.cycles = estimate(self.rows) * (2 + self.depth) + estimate(output.nbytes) / 16
        self.failure = OUT_OF_RANGE if indices.data is None else ""

    def walk(self, walk: Walk, rows: Span, columns: Span) -> None:
        run = self.length * self.itemsize
        for band in self.cached_parts(walk, rows, _BAND_BYTES // run):
            for piece, pieces in run_pieces(walk, run):
                call = GatherCall(
                    depth=self.depth,
                    piece=piece,
                    pieces=pieces,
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
                walk.call(call)
            self.finish(
                walk, Block(band.start * self.length, band.length, self.length, self.length)
            )
