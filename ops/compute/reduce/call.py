"""The signatures of the kernels that reduce a window or a row, and of the cumulative sum."""

from __future__ import annotations

from typing import NamedTuple

from ..call import ABSENT, Address, Call, Integer, MaybeInteger, MaybeNumber, Number

# A quantized product starts from this marker, since its first factor is not rescaled.
EMPTY_PRODUCT = 1 << 62
# So many rows are reduced side by side, each in a register, and finished as one vector.
ROW_GROUP = 8


class ReduceCall(Call):
    """Combines elements into an accumulator that starts at `initial`, and then finishes it.

    The result is clamped between `low` and `high`. `Reduction` lists the choices of `combine` and
    `finish`.
    """

    combine: str
    finish: str
    source: Address
    target: Address
    initial: Number
    low: Number
    high: Number
    # These requantize a sum or a product. `offset` is subtracted from the sum, or from each factor,
    # and `zero_point` is the output's.
    offset: MaybeInteger = ABSENT
    multiplier: MaybeInteger = ABSENT
    shift_left: MaybeInteger = ABSENT
    shift_right: MaybeInteger = ABSENT
    zero_point: MaybeInteger = ABSENT


class NarrowPixels(NamedTuple):
    """Describes images with so few `channels` that one vector takes several output `pixels`."""

    channels: int
    stride: int  # This is the window's horizontal stride.
    pixels: int


class ReduceWindowsCall(ReduceCall, builder="windows_kernel.reduce_windows"):
    """Pools some channels of a range of output rows, which count through all the NHWC images."""

    block: int  # This many channels are reduced at a time.
    unrolled: tuple[int, int] | None  # This is the window's size, if its taps are unrolled.
    narrow: NarrowPixels | None
    # If this is not 0, the stride is 1 and the pixels are contiguous. So a vector of this many
    # lanes can take any part of a row, wherever its pixels end.
    flat_lanes: int
    prefetches: bool  # If set, a window that is not unrolled prefetches its next block of channels.
    first_row: Integer
    stop_row: Integer
    first_channel: Integer
    stop_channel: Integer
    # These two count the elements from one pixel to the next.
    source_stride: Integer
    target_stride: Integer
    height: Integer
    width: Integer
    output_height: Integer
    output_width: Integer
    window_height: Integer
    window_width: Integer
    stride_height: Integer
    stride_width: Integer
    # These two are the padding above the image and to its left.
    top: Integer
    left: Integer
    fill: MaybeNumber = ABSENT  # This is the padding's value, if the padding takes part.
    # These are for 3-D pools, whose output planes follow one another as images do.
    depth: MaybeInteger = ABSENT
    output_depth: MaybeInteger = ABSENT
    window_depth: MaybeInteger = ABSENT
    stride_depth: MaybeInteger = ABSENT
    front: MaybeInteger = ABSENT


class ReduceColumnsCall(ReduceCall, builder="columns_kernel.reduce_columns"):
    """Reduces the `count` pixels of each image, to one pixel of `channels` elements."""

    lanes: int  # An iteration takes this many elements. `joined` pixels have at least as many.
    block: int  # This many results are finished at a time.
    prefetches: bool  # If set, each band of rows prefetches the next.
    accumulators: Address  # This scratch memory has room for `joined` pixels and one more vector.
    images: Integer
    count: Integer
    channels: Integer
    # These two count the elements from one pixel to the next.
    source_stride: Integer
    target_stride: Integer
    # This many pixels are read as one row. If that is more than 1, they must be contiguous. It is
    # at most `count`, and equals 2**halvings.
    joined: Integer
    halvings: Integer
    # This many rows are combined in registers. Up to 128 keep a sum of bytes within 16 bits.
    band_rows: Integer


class ReduceRowsCall(ReduceCall, builder="rows_kernel.reduce_rows"):
    """Reduces each of `rows` contiguous rows of `length` elements, which is at least `lanes`."""

    lanes: int
    rows: Integer
    length: Integer
    # With 1, a maximum or minimum starts from the row's first element, and so keeps a NaN there.
    from_first: Integer


class ReduceRowGroupsCall(ReduceCall, builder="rows_kernel.reduce_row_groups"):
    """Reduces rows of `length` elements, at least `lanes`. There are at least `ROW_GROUP` rows."""

    lanes: int
    prefetches: bool  # If set, each group prefetches the next.
    rows: Integer
    length: Integer


class ReduceShortRowsCall(ReduceCall, builder="rows_kernel.reduce_short_rows"):
    """Reduces rows of a few elements, one in each lane. There are at least `lanes` rows."""

    length: int
    lanes: int
    rows: Integer


class CumulativeSumCall(Call, builder="cumulative_kernel.cumulative_sum"):
    """Writes the running sums down `width` columns, at least `lanes`, of `length` elements each."""

    lanes: int
    exclusive: bool  # If set, each sum leaves out the element at its own position.
    source: Address
    target: Address
    planes: Integer
    plane_stride: Integer
    length: Integer
    step: Integer  # It leads from one element of a column to the next, and may be negative.
    width: Integer
