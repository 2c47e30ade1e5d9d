"""The signatures of the kernels that map bytes to bytes."""

from __future__ import annotations

from ..call import ABSENT, Address, Call, Integer, MaybeInteger


class ByteMapCall(Call):
    """Maps a block of `rows` by `width` bytes. `row_stride` is the target's."""

    source: Address
    target: Address
    rows: Integer
    width: Integer
    row_stride: Integer
    source_stride: Integer


class LutCall(ByteMapCall, builder="kernel.lut"):
    """Looks each byte up in a table, which `step._pack` lays out.

    All entries are equal except `span` of them, from the index `first` on and wrapping round. Arm
    searches only those.
    """

    span: int
    table: Address
    first: MaybeInteger = ABSENT  # It is absent if the span is the whole table.


class ShiftedClampCall(ByteMapCall, builder="kernel.shifted_clamp"):
    """Computes `clamp(x, low, high) + offset`, for a table that does no more than that."""

    low: Integer
    high: Integer
    offset: Integer
