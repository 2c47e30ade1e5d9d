"""The kernel that finds the greatest elements of rows."""

from __future__ import annotations

from ..call import Address, Call, Integer

BLOCK = 16  # elements that the kernel looks at together


class TopKCall(Call, builder="kernel.top_k"):
    source: Address
    values: Address
    indices: Address
    # Scratch memory, each with two halves of `room` elements.
    keys: Address
    positions: Address
    capacity: Integer  # at least a row and a block
    rows: Integer
    length: Integer
    k: Integer
