"""The upper half of a float32."""

from ..core.buffers import Array
from ..core.elements import BFLOAT16, UINT32


def to_bfloat16(values: Array) -> Array:
    """The bits of the nearest, with ties to even, for finite float32s."""
    bits = values.view(UINT32)
    return ((bits + (0x7FFF + (bits >> 16 & 1))) >> 16).astype(BFLOAT16)  # type: ignore[no-any-return]
