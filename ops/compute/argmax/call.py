"""The signatures of the kernels that find the position of the greatest element."""

from __future__ import annotations

from ..call import Address, Call, Integer

BYTE_ROWS = 8  # that `argmax.in_byte_rows` searches at once


class ArgmaxCall(Call):
    source: Address
    target: Address
    rows: Integer
    length: Integer
    width: Integer
    row_stride: Integer
    flip: Integer


class ArgmaxColumnsCall(ArgmaxCall, builder="kernel.argmax_columns"):
    lanes: int


class ArgmaxRowsCall(ArgmaxCall, builder="kernel.argmax_rows"):
    lanes: int


class ArgmaxByteRowsCall(ArgmaxCall, builder="kernel.argmax_byte_rows"):
    row_length: int
