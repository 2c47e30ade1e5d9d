"""The signatures of the kernels that find the min/max of floats, and quantize them by it."""

from __future__ import annotations

from ..call import ABSENT, Address, Call, Integer, MaybeAddress

# A set of dynamic quantization parameters is a float32 scale and an int32 zero point. The zero
# point is for the type in which the quantized values are stored.
PARAMS_WORDS = 2


class MinMaxCall(Call, builder="kernel.update_min_max"):
    """Widens an image's min/max to cover a block of its floats."""

    lanes: int  # The kernel loads this many floats at a time, so `width` must be no less.
    source: Address
    # `min_max` holds -min and max, both at least zero. Other threads update them at the same time.
    min_max: Address
    rows: Integer
    width: Integer
    row_stride: Integer


class QuantizeRowsCall(Call, builder="kernel.quantize_rows"):
    """Quantizes contiguous rows to bytes, and stores each row's scale and zero point."""

    lanes: int
    symmetric: bool
    source: Address
    min_max: MaybeAddress = ABSENT  # If this is left out, the kernel finds each row's own min/max.
    target: Address
    params: Address
    rows: Integer
    width: Integer
