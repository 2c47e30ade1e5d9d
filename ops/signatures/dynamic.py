"""The kernels that quantize floats by their own range, and that dequantize a table's rows."""

from __future__ import annotations

from ..core.linkage import ABSENT, Address, Call, Integer, MaybeAddress, MaybeInteger

RANGE_WORDS = 2  # a float32 scale, and an int32 zero point in the type of the levels


class ExtentCall(Call, builder="dynamic.widen_extent"):
    lanes: int
    source: Address
    extent: Address  # how far the values reach below zero and above; other threads widen it too
    rows: Integer
    width: Integer
    pitch: Integer


class QuantizeRowsCall(Call, builder="dynamic.quantize_rows"):
    lanes: int
    symmetric: bool
    source: Address
    extent: MaybeAddress = ABSENT  # else each row has its own
    target: Address
    ranges: Address
    rows: Integer
    width: Integer


class DequantizeRowsCall(Call, builder="embedding.dequantize_rows"):
    """Each row of the table is `blocks` runs of `block` elements, and each run has a scale."""

    lanes: int
    in_nibbles: bool
    table: Address
    table_rows: Integer
    indices: Address
    target: Address
    rows: Integer
    blocks: Integer
    block: Integer
    scales: Address  # float32, or the bits of float16
    zero_points: MaybeAddress = ABSENT
    scale_pitch: MaybeInteger = ABSENT  # from row to row, unless all have the same
