"""Find a subgraph's inputs and outputs, in their order, which no function of the context gives.

The runtime's object holds the context, and soon after it a flag and three `std::vector<int>`: the
inputs, the outputs and the variables. We search for those, reading in a way that cannot crash.
"""

from __future__ import annotations

import contextlib
import ctypes
import struct

from ...ops.core.errors import Unsupported, require
from .. import abi
from .layout import Read, safe_reader

_SEARCHED_BYTES = 192  # This estimate leaves room for the context to grow in later runtimes.
_MEMBERS = struct.Struct("B9P")  # Each vector is its start, its end and its capacity's end.
_MAX_INDICES = 1024  # Their bytes must fit in any pipe.


def read_io(context: abi.Context, inputs: int, outputs: int) -> tuple[list[int], list[int]]:
    """Return the indices of a subgraph's inputs and outputs, given how many it must have of each.

    An input that nothing reads may be -1.
    """
    require(max(inputs, outputs) <= _MAX_INDICES, "it has too many inputs or outputs")
    first = ctypes.addressof(context) + ctypes.sizeof(abi.Context)
    with safe_reader() as read:
        for address in range(first, first + _SEARCHED_BYTES, 8):
            with contextlib.suppress(Unsupported):  # The members are not at this address.
                is_consistent, *words = _MEMBERS.unpack(read(address, _MEMBERS.size))
                start, stop, capacity_end = words[6:]  # This vector is the variables.
                require(is_consistent == 1 and start <= stop <= capacity_end, "")
                return (
                    _indices(context, read, words[:3], inputs),
                    _indices(context, read, words[3:6], outputs),
                )
    raise Unsupported("the inputs and outputs of the subgraph that it calls could not be found")


def _indices(context: abi.Context, read: Read, vector: list[int], count: int) -> list[int]:
    start, stop, capacity_end = vector
    require(stop - start == 4 * count and stop <= capacity_end, "")
    indices = list(struct.unpack(f"{count}i", read(start, 4 * count)))
    require(all(-1 <= index < context.tensors_size for index in indices), "")
    return indices
