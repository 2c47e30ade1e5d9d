"""The signatures of the kernels around byte Winograd's GEMMs.

The input transform works down the columns. For each pair of output rows it makes four rows, one for
each transform point. A transformed value that overflows its byte is stored modulo 256, and is
recorded in a list. That list has int32s: a count, and from `OVERFLOW_WORDS` on, the entries.
"""

from __future__ import annotations

from ....target.dots import Dot
from ...call import Address, Call, Integer
from ...gemm.call import OutlierArgs
from ...weighted.call import EpilogueCall

POINTS = 4
TRANSFORM_LANES = 16  # The input transform takes this many channels at a time.
SAFE_RANGE = 128  # Inputs that lie in a range of this many values never overflow.
# These are the words of an entry. K_GROUP is four bytes for `sdot`, all zero but the channel's own.
# That one is 1 or -1: the multiple of 256 that the stored value lacks.
OVERFLOW_WORDS = 5
K_GROUP, POINT, PAIR, COLUMN, CHANNEL = range(OVERFLOW_WORDS)


class ByteInputTransformCall(Call, builder="kernel.transform_byte_input"):
    """Transforms a band of the input, and lists the values that overflow.

    It stops listing once the count exceeds `most_overflows`. The list must have room for one more
    vector of channels at every point.
    """

    source: Address  # This is the image's first pixel.
    pixel_stride: Integer
    height: Integer
    width: Integer
    padding_pixel: Address
    top: Integer  # This input row lies under the first pair. It is negative in the padding.
    left: Integer  # This many columns are padding.
    lowest_safe: Integer  # The safe range of inputs starts here.
    pairs: Integer
    columns: Integer  # This includes the padding.
    channels: Integer
    target: Address  # It is laid out as [point, pair, column, channel].
    point_stride: Integer
    overflows: Address
    most_overflows: Integer


class OverflowFixUpCall(Call, builder="kernel.fix_up_overflows"):
    """Corrects one panel's sums for the transformed inputs that overflowed."""

    dot: Dot
    panel_width: int
    overflows: Address
    weights: Address  # The panel's weights for each point follow each other here.
    outliers: OutlierArgs
    channels: Integer
    width: Integer  # This counts the output's columns.
    sums: Address  # They are laid out as [pair, column, point, channel].


class ByteOutputTransformCall(EpilogueCall, builder="kernel.transform_byte_output"):
    """Transforms one panel's sums into pairs of output rows, and applies the epilogue."""

    panel_width: int
    source: Address  # These are the sums, as in `OverflowFixUpCall`.
    bias_correction: Address  # Each channel's entry undoes the offset of the input transform.
    height: Integer
    width: Integer
    pixel_stride: Integer
