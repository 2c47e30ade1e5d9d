"""The signatures of the kernels that map bytes to bytes. Strides count elements."""

from __future__ import annotations

from ..call import (
    ABSENT,
    Address,
    Call,
    Integer,
    MaybeInteger,
)


class ByteMapCall(Call):
    source: Address
    target: Address
    rows: Integer
    width: Integer
    row_stride: Integer
    source_stride: Integer


class LutCall(ByteMapCall, builder="kernel.lut"):
    """Entries are all alike, but for a window of `span` from the index `first` on, which wraps."""

    span: int
    table: Address
    first: MaybeInteger = ABSENT  # unless the window is the whole table


class ShiftedClampCall(ByteMapCall, builder="kernel.shifted_clamp"):
    low: Integer
    high: Integer
    offset: Integer
