"""The kernels in which an output depends on a whole row or window."""

from __future__ import annotations

from typing import NamedTuple

from ..call import (
    ABSENT,
    Address,
    Call,
    Integer,
    MaybeInteger,
    MaybeNumber,
    Number,
)

EMPTY_PRODUCT = 1 << 62  # where a quantized product starts


class ReduceCall(Call):
    combine: str
    finish: str
    source: Address
    target: Address
    initial: Number
    low: Number
    high: Number
    # For the finish that rescales, and for quantized products.
    offset: MaybeInteger = ABSENT
    multiplier: MaybeInteger = ABSENT
    shift_left: MaybeInteger = ABSENT
    shift_right: MaybeInteger = ABSENT
    zero: MaybeInteger = ABSENT


class NarrowPixels(NamedTuple):
    """Pixels of so few channels that a vector takes several."""

    channels: int
    stride: int
    pixels: int


class ReduceWindowsCall(ReduceCall, builder="kernel.reduce_windows"):
    block: int
    unrolled: tuple[int, int] | None
    narrow: NarrowPixels | None
    first_row: Integer
    stop_row: Integer
    first_channel: Integer
    stop_channel: Integer
    source_stride: Integer  # from pixel to pixel
    target_stride: Integer
    height: Integer
    width: Integer
    output_height: Integer
    output_width: Integer
    window_height: Integer
    window_width: Integer
    stride_height: Integer
    stride_width: Integer
    top: Integer
    left: Integer
    fill: MaybeNumber = ABSENT  # what lies around the image, if that counts
    # For volumes, whose planes of outputs follow one another as images do.
    depth: MaybeInteger = ABSENT
    output_depth: MaybeInteger = ABSENT
    window_depth: MaybeInteger = ABSENT
    stride_depth: MaybeInteger = ABSENT
    front: MaybeInteger = ABSENT


class ReduceRowsCall(ReduceCall, builder="kernel.reduce_rows"):
    lanes: int
    rows: Integer
    length: Integer
    from_first: Integer


class ReduceShortRowsCall(ReduceCall, builder="kernel.reduce_short_rows"):
    length: int
    lanes: int
    rows: Integer
