"""The signatures of the kernels that gather and scatter by indices."""

from __future__ import annotations

from ..call import ABSENT, Address, Call, Integer, MaybeAddress, MaybeInteger


class GatherCall(Call, builder="kernel.gather"):
    index_depth: int
    piece: int
    pieces: int
    source: Address
    indices: Address
    target: Address
    sizes: Address
    first_row: Integer
    stop_row: Integer
    count: Integer  # of runs picked from each slab
    outer_stride: Integer
    outer_per_batch: Integer
    run: Integer


class ScatterCall(Call, builder="scatter_kernel.scatter"):
    """Its counts are of elements."""

    index_depth: int
    is_logical: bool
    updates: Address
    indices: Address
    target: Address
    sizes: Address
    count: Integer  # of runs
    row_stride: Integer
    width: Integer


class DequantizeRowsCall(Call, builder="embedding_kernel.dequantize_rows"):
    """Each row of the table is `blocks` runs of `block` elements, and each run has a scale."""

    lanes: int
    is_int4: bool
    table: Address
    table_rows: Integer
    indices: Address
    target: Address
    rows: Integer
    blocks: Integer
    block: Integer
    scales: Address  # float32, or the bits of float16
    zero_points: MaybeAddress = ABSENT
    scale_stride: MaybeInteger = ABSENT  # from row to row, unless all have the same
