"""The signatures of the zero-skipping GEMM's kernels. Strides and sizes count elements.

The depth is cut into `kc` blocks. For each block, each tile of rows has a list of the indices at
which any of its rows is not zero. The lists are laid out as [`kc` block, tile].
"""

from __future__ import annotations

from ....target.dots import Dot
from ...call import ABSENT, Address, Call, Integer, MaybeAddress, MaybeInteger
from ...weighted.call import EpilogueCall

LARGEST_KC = 256  # An index within a block must fit a byte.
# The scan takes this many elements of a row at a time. The key is whether they are floats.
SCAN_LANES = {True: 8, False: 16}
# A list starts with these int32s, of which a float list has only the first. A dense list has every
# index. ROW_SUM is the sum of the row's inputs, up to the end of this block.
COUNT, IS_DENSE, ROW_SUM = range(3)
# From byte ENTRIES on, a float list has its indices. A byte list has its values there, and its
# indices CAPACITY bytes later. CAPACITY leaves room for the scan to overrun by one iteration.
ENTRIES, CAPACITY = 16, 320
DENSE_OFFSET = 127  # A dense list holds this minus each input, which always fits an int8.


def index_list_bytes(dot: Dot) -> int:
    return CAPACITY if dot.is_float else 2 * CAPACITY


class FindNonzeroCall(Call, builder="indices_kernel.find_nonzero"):
    """Writes the lists of non-zero indices for a block of rows."""

    dot: Dot
    height: int
    source: Address
    source_stride: Integer
    rows: Integer
    depth: Integer
    kc: Integer
    index_lists: Address


class SkippingGemmCall(EpilogueCall, builder="kernel.multiply_nonzero"):
    """Multiplies a block of rows by one panel, at the listed indices only."""

    dot: Dot
    height: int
    width: int
    source: MaybeAddress = ABSENT  # Only floats need it, since byte lists hold their values.
    source_stride: MaybeInteger = ABSENT
    rows: Integer
    kc_blocks: Integer
    kc: Integer
    index_lists: Address
    weights: Address
    partial_sums: Address  # The accumulators wait here from one `kc` block to the next.
    target_stride: Integer
    prefetch_lines: Integer  # Each tile prefetches this many cache lines of the next `kc` block.
    # These undo `DENSE_OFFSET`, and are laid out as [`kc` block, lane].
    dense_terms: MaybeAddress = ABSENT
    excess: MaybeInteger = ABSENT  # This was added to the weights to fit them into bytes.
