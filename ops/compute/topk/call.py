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
    # The candidates' keys and positions lie in scratch memory. Each array has two halves of
    # `capacity` elements, between which sorting goes back and forth.
    keys: Address
    positions: Address
    capacity: Integer  # It is at least `length + BLOCK`.
    rows: Integer
    length: Integer
    k: Integer
