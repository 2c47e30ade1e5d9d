"""The simulated board's clock and counters, for a program that runs under tools/arm-board."""

import contextlib
import ctypes
import gc
import os
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

_SWITCH, _TRAFFIC, _BLOCKS = 0x1C10, 0x1C11, 0x1C12  # tools/board/plugin.c takes these calls.
_MAX_BLOCKS = 1 << 16
BLOCK = np.dtype([(name, "uint64") for name in ("address", "length", "runs", "cycles")])


class Board(NamedTuple):
    """The limits of a simulated board, as tools/board/boards.h sets them."""

    ghz: float
    dram_gb_per_s: float
    # One core does at most so many multiply-adds a cycle, on float32s and on bytes.
    float_macs: float
    byte_macs: float


BOARDS = {
    "zero2": Board(1.0, 2.1, 4, 8),
    "pi3": Board(1.4, 2.1, 4, 8),
    "pi4": Board(1.8, 3.6, 4, 8),
    "pi5": Board(2.4, 8.0, 8, 32),
    "graviton3": Board(2.6, 60, 16, 128),
}
BOARD_NAME = os.environ["ARM_BOARD"]


def _syscall(*arguments: int) -> None:
    ctypes.CDLL(None).syscall(*map(ctypes.c_long, arguments))


@contextlib.contextmanager
def simulated() -> Iterator[None]:
    """Simulate the enclosed code. Meanwhile the program's clocks show the board's time."""
    gc.disable()  # A collection would be timed.
    _syscall(_SWITCH, 1)
    try:
        yield
    finally:
        _syscall(_SWITCH, 0)
        gc.enable()


def dram_bytes(start_ns: int, stop_ns: int) -> int:
    """Return the traffic between two readings of the clock in the latest measurement."""
    totals = np.zeros(2, "int64")
    for total, ns in enumerate((start_ns, stop_ns)):
        _syscall(_TRAFFIC, ns, totals[total:].ctypes.data)
    return int(totals[1] - totals[0])


class Measurement(NamedTuple):
    milliseconds: float
    dram_bytes: int
    blocks: np.ndarray  # This has a BLOCK for each basic block that ran, summed over the cores.


def measure(run: Callable[[], object]) -> Measurement:
    """Simulate two calls, and return the cost of the second. The first fills the caches."""
    blocks = np.zeros(_MAX_BLOCKS, BLOCK)
    with simulated():
        run()
        _syscall(_BLOCKS, 0, 0)
        start = time.monotonic_ns()
        run()
        stop = time.monotonic_ns()
    _syscall(_BLOCKS, blocks.ctypes.data, len(blocks))
    return Measurement((stop - start) / 1e6, dram_bytes(start, stop), blocks[blocks["runs"] > 0])
