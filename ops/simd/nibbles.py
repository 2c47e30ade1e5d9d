"""Reading packed int4 weights."""

from __future__ import annotations

from ..core.elements import INT8
from .vector import Operand, Pointer, Value


class NibblePlies(Pointer):
    """Reads as a panel of int8s, at offsets that are known while compiling.

    Each byte holds a weight of an even ply in its low half, and that of the next in its high half.
    """

    def __init__(self, pairs: Pointer, ply_size: int, offset: int = 0) -> None:
        self.pairs, self.ply_size, self.offset, self.dtype = pairs, ply_size, offset, INT8

    def __add__(self, offset: Operand) -> NibblePlies:
        assert isinstance(offset, int)
        return NibblePlies(self.pairs, self.ply_size, self.offset + offset)

    def load(self, lanes: int = 0) -> Value:
        ply, at = divmod(self.offset, self.ply_size)
        pairs = (self.pairs + (ply // 2 * self.ply_size + at)).view(INT8).load(lanes)
        return (pairs if ply % 2 else pairs << 4) >> 4  # type: ignore[no-any-return]
