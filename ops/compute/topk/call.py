"""The signature of the top-k kernel."""

from __future__ import annotations

from ..call import Address, Call, Integer

# The kernel compares this many elements at a time, and gets a 16-bit mask of the results.
BLOCK = 16


class TopKCall(Call, builder="kernel.top_k"):
    """Writes the `k` greatest `values` of each of `rows` rows of `length`, and their `indices`."""

    source: Address
    values: Address
    indices: Address
    # Scratch memory holds the candidates' positions and keys, which are integers that order as the
    # values do. Each array has two halves of `capacity` elements, and sorting alternates them.
    keys: Address
    positions: Address
    capacity: Integer  # It is at least `length + BLOCK`.
    rows: Integer
    length: Integer
    k: Integer
