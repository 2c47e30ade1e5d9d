"""The signature of the kernel for softmax and the other functions of whole rows."""

from __future__ import annotations

from ..call import ABSENT, Address, Call, Integer, MaybeAddress, MaybeInteger, MaybeReal

# A softmax processes rows in groups of about this many elements. With 4 bytes of scratch memory for
# each, a group stays in the level 1 cache.
GROUP_ELEMENTS = 2048


class NormalizeCall(Call, builder="kernel.normalize_rows"):
    """Applies a function from `kernel.py` to `rows` contiguous rows of `width` elements.

    A call gives only the parameters that its function uses.
    """

    function: str
    short_width: int  # This is the width if each row takes one lane, and otherwise 0.
    lanes: int
    source: Address
    target: Address
    rows: Integer
    width: Integer

    scratch: MaybeAddress = ABSENT
    # On 8 bits `exp_table` has the exponential, in Q0.31, of each distance from 255 to 0 below the
    # row's maximum. On int16 it is a piecewise-linear table, as `reciprocals` is.
    exp_table: MaybeAddress = ABSENT
    reciprocals: MaybeAddress = ABSENT
    # These four are the options of LOCAL_RESPONSE_NORMALIZATION. A float softmax has `beta` too.
    alpha: MaybeReal = ABSENT
    beta: MaybeReal = ABSENT
    bias: MaybeReal = ABSENT
    radius: MaybeInteger = ABSENT
    # LOG_SOFTMAX ignores an input that is this far below the maximum.
    input_radius: MaybeInteger = ABSENT
    # A multiplier and two shifts rescale a difference from the maximum to the exponential's input.
    multiplier: MaybeInteger = ABSENT
    left: MaybeInteger = ABSENT
    right: MaybeInteger = ABSENT
    # LOG_SOFTMAX undoes that rescaling with this multiplier and power of two.
    inverse: MaybeInteger = ABSENT
    inverse_exponent: MaybeInteger = ABSENT
    zero_point: MaybeInteger = ABSENT  # This is the input's zero point, for L2_NORMALIZATION.
