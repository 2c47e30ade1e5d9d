"""The kernels of matrix products that skip zeros. Pitches and sizes count elements.

Each tile of rows has a list for each slab of the depth. Lists lie as [slab, tile].
"""

from __future__ import annotations

from ....target.dots import Dot
from ...call import ABSENT, Address, Call, Integer, MaybeAddress, MaybeInteger
from ...weighted.call import EpilogueCall

LARGEST_KC = 256  # so that a place in it fits a byte
SCAN_LANES = {True: 8, False: 16}  # elements of a row, by whether they are floats
# A list starts with these int32s. Only bytes have the last two.
COUNT, IS_DENSE, ROW_SUM = range(3)
# Floats then have their places. Bytes have their values there, and their places further on.
ENTRIES, CAPACITY = 16, 320  # which is enough for a turn too many
DENSE_OFFSET = 127  # the values of a list that `IS_DENSE` are this, less the inputs


def index_list_bytes(dot: Dot) -> int:
    return CAPACITY if dot.is_float else 2 * CAPACITY


class FindNonzeroCall(Call, builder="indices_kernel.find_nonzero"):
    dot: Dot
    height: int
    source: Address
    source_stride: Integer
    rows: Integer
    depth: Integer
    kc: Integer
    index_lists: Address


class SkippingGemmCall(EpilogueCall, builder="kernel.multiply_nonzero"):
    """For one panel."""

    dot: Dot
    height: int
    width: int
    source: MaybeAddress = ABSENT  # of floats, whose lists have no values
    source_stride: MaybeInteger = ABSENT
    rows: Integer
    kc_blocks: Integer
    kc: Integer
    index_lists: Address
    weights: Address
    partial_sums: Address
    target_stride: Integer
    prefetch_lines: Integer  # of the next slab, for each tile
    dense_terms: MaybeAddress = ABSENT  # [slab, lane]: what makes up for `DENSE_OFFSET`
    excess: MaybeInteger = ABSENT  # that was added to the weights to fit them into bytes
