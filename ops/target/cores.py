"""What the cost models know of a CPU core and of its memory system."""

from typing import NamedTuple


class Core(NamedTuple):
    in_order: bool = False  # If set, the core stalls on each result that is not ready.


class MemorySystem(NamedTuple):
    level1_bytes: int = 32 << 10
    level2_bytes: int = 256 << 10  # This is one core's share.
