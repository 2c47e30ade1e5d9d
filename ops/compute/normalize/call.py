"""The signature of the kernel that normalizes whole rows."""

from __future__ import annotations

from ..call import (
    ABSENT,
    Address,
    Call,
    Integer,
    MaybeAddress,
    MaybeInteger,
    MaybeReal,
)

GROUP_ELEMENTS = 2048  # a softmax takes rows together until they have more


class NormalizeCall(Call, builder="kernel.rows"):
    """A function of `kernels.normalization`, with whichever of these parameters it has."""

    function: str
    short_width: int
    lanes: int
    source: Address
    target: Address
    rows: Integer
    width: Integer

    scratch: MaybeAddress = ABSENT
    powers: MaybeAddress = ABSENT
    reciprocals: MaybeAddress = ABSENT
    alpha: MaybeReal = ABSENT
    beta: MaybeReal = ABSENT
    bias: MaybeReal = ABSENT
    radius: MaybeInteger = ABSENT
    reach: MaybeInteger = ABSENT
    multiplier: MaybeInteger = ABSENT
    left: MaybeInteger = ABSENT
    right: MaybeInteger = ABSENT
    inverse: MaybeInteger = ABSENT
    inverse_exponent: MaybeInteger = ABSENT
    zero_point: MaybeInteger = ABSENT
