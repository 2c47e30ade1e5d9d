"""The kernels of matrix products that skip zeros. Pitches and sizes count elements.

Each tile of rows has a list for each slab of the depth. Lists lie as [slab, tile].
"""

from __future__ import annotations

from ....target.dots import Dot
from ...call import ABSENT, Address, Call, Integer, MaybeAddress, MaybeInteger
from ...weighted.call import EpilogueCall

DEEPEST_SLAB = 256  # so that a place in it fits a byte
LISTED_TOGETHER = {True: 8, False: 16}  # elements of a row, by whether they are floats
# A list starts with these int32s. Only bytes have the last two.
COUNT, IS_WHOLE, ROW_SUM = range(3)
# Floats then have their places. Bytes have their values there, and their places further on.
ENTRIES, ROOM = 16, 320  # which is enough for a turn too many
WHOLE_OFFSET = 127  # the values of a list that `IS_WHOLE` are this, less the inputs


def list_bytes(dot: Dot) -> int:
    return ROOM if dot.is_float else 2 * ROOM


class ListCall(Call, builder="indices_kernel.list_rows"):
    dot: Dot
    height: int
    source: Address
    source_stride: Integer
    rows: Integer
    depth: Integer
    slab: Integer
    lists: Address


class SkippingCall(EpilogueCall, builder="kernel.multiply_listed"):
    """For one panel."""

    dot: Dot
    height: int
    width: int
    source: MaybeAddress = ABSENT  # of floats, whose lists have no values
    source_stride: MaybeInteger = ABSENT
    rows: Integer
    slabs: Integer
    slab: Integer
    lists: Address
    weights: Address
    partial_sums: Address
    target_stride: Integer
    prefetch_lines: Integer  # of the next slab, for each tile
    whole_terms: MaybeAddress = ABSENT  # [slab, lane]: what makes up for `WHOLE_OFFSET`
    excess: MaybeInteger = ABSENT  # that was added to the weights to fit them into bytes
