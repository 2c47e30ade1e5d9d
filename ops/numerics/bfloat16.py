"""The bfloat16 format, which is the upper half of a float32."""

from ..core.buffers import Array
from ..core.elements import BFLOAT16, UINT32


def to_bfloat16(values: Array) -> Array:
    """Round finite float32s to bfloat16, with ties to even, and return the bits."""
    bits = values.view(UINT32)
    return ((bits + (0x7FFF + (bits >> 16 & 1))) >> 16).astype(BFLOAT16)  # type: ignore[no-any-return]
