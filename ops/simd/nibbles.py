"""Reading packed int4 weights."""

from __future__ import annotations

import copy

import numpy as np

from ..core.elements import INT8, INT32, DType
from .portable import Isa
from .vector import Operand, Pointer, Value, concatenate


class NibbleKGroups(Pointer):
    """A Pointer into a panel of int4 weights, whose loads unpack them.

    Offsets count weights, and must be known at compile time. A load must stay within one k-group,
    which has `k_group_size` weights across the panel. Each byte holds a weight of an even k-group
    in its low half, and the same weight of the next k-group in its high half. With `in_high_half`,
    loads give 16 times the weights, which is quicker.
    """

    def __init__(
        self, isa: Isa, pairs: Pointer, k_group_size: int, weight: DType, in_high_half: bool = False
    ) -> None:
        self.isa = isa
        self.pairs = pairs
        self.k_group_size = k_group_size
        self.in_high_half = in_high_half
        self.offset = 0
        self.dtype = INT8
        self.register_bytes = INT32.itemsize * isa.lanes
        # x86 cannot shift bytes, so there the bytes are widened to the Dot's size before the shift.
        self.wide = INT8 if isa.tier.architecture == "aarch64" else np.dtype(f"i{weight.itemsize}")

    def __add__(self, offset: Operand) -> NibbleKGroups:
        assert isinstance(offset, int)
        moved = copy.copy(self)
        moved.offset += offset
        return moved

    def load(self, lanes: int = 0) -> Value:
        k_group, at = divmod(self.offset, self.k_group_size)
        pairs = (self.pairs + (k_group // 2 * self.k_group_size + at)).view(INT8).load(lanes)
        if self.in_high_half:
            return pairs & -16 if k_group % 2 else pairs << 4  # type: ignore[no-any-return]
        if self.wide != INT8:  # Without `in_own_register`, LLVM shifts the bytes after all.
            parts = pairs.astype(self.wide).pieces(self.register_bytes // self.wide.itemsize)
            pairs = concatenate([self.isa.in_own_register(part) for part in parts])
        # A low nibble goes to the top and back, which extends its sign.
        spare = 8 * self.wide.itemsize - 4
        return pairs >> 4 if k_group % 2 else pairs << spare >> spare  # type: ignore[no-any-return]
