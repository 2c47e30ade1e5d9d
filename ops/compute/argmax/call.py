"""The signatures of the argmax kernels."""

from __future__ import annotations

from ..call import Address, Call, Integer

# `argmax_byte_rows` takes this many rows at once, since a 128-bit register holds eight 16-bit keys.
BYTE_ROWS = 8


class ArgmaxCall(Call):
    """Finds the first maximum along the middle axis of a [rows, length, row_stride] source."""

    source: Address
    target: Address
    rows: Integer
    length: Integer
    width: Integer  # The call covers this many positions of the last axis.
    row_stride: Integer
    flip: Integer  # Each value is XORed with `flip`. All ones reverse the order, which is argmin.


class ArgmaxColumnsCall(ArgmaxCall, builder="kernel.argmax_columns"):
    """For a last axis longer than 1. Each lane takes one position of that axis."""

    lanes: int


class ArgmaxRowsCall(ArgmaxCall, builder="kernel.argmax_rows"):
    """For a last axis of 1. The lanes lie along the middle axis."""

    lanes: int


class ArgmaxByteRowsCall(ArgmaxCall, builder="kernel.argmax_byte_rows"):
    """For short contiguous rows of unsigned bytes. `row_length` repeats `length` as a setting."""

    row_length: int
