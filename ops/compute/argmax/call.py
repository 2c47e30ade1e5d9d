"""The signatures of the kernels that find the position of the greatest element."""

from __future__ import annotations

from ..call import Address, Call, Integer

BYTE_ROWS = 8  # that `argmax.in_byte_rows` searches at once


class SearchCall(Call):
    source: Address
    target: Address
    rows: Integer
    length: Integer
    width: Integer
    row_stride: Integer
    flip: Integer


class SearchColumnsCall(SearchCall, builder="kernel.in_columns"):
    lanes: int


class SearchRowsCall(SearchCall, builder="kernel.in_rows"):
    lanes: int


class SearchByteRowsCall(SearchCall, builder="kernel.in_byte_rows"):
    row_length: int
