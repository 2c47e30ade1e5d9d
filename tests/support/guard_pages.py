"""Put tensors, arenas and scratch next to unreadable pages, so that a stray access is a crash."""

import contextlib
import ctypes
import mmap
from unittest import mock

import numpy as np

from tflite_accel.delegate.state import DelegateState
from tflite_accel.graph.plan import assembler
from tflite_accel.ops.core.buffers import ALIGNMENT, SLACK
from tflite_accel.ops.core.sizes import round_up
from tflite_accel.runtime import workspace
from tflite_accel.tflite import abi

_MARGIN = 16 * mmap.PAGESIZE
_VARIABLE_ALLOCATION = 3  # This is kTfLiteArenaRwPersistent.
_UNWRITTEN = 0xA5


def fenced(nbytes, at_end):
    """Return zeroed bytes that start or end at the edge of their pages."""
    inner = round_up(nbytes, mmap.PAGESIZE)
    pages = np.frombuffer(mmap.mmap(-1, inner + 2 * _MARGIN), np.uint8)
    for margin in (pages.ctypes.data, pages.ctypes.data + _MARGIN + inner):
        assert abi.libc.mprotect(ctypes.c_void_p(margin), ctypes.c_size_t(_MARGIN), 0) == 0
    return np.ndarray(nbytes, np.uint8, pages, _MARGIN + (inner - nbytes) * at_end)


class Guard:
    def __init__(self, at_end):
        self.at_end, self.contexts, self._copies = at_end, [], []

    def move(self, allocation_type):
        """Move each tensor of that type so that it starts or ends at the edge of its pages."""
        for context in self.contexts:
            for index in range(context.tensors_size):
                tensor = context.tensors[index]
                if tensor.allocation_type == allocation_type and tensor.data:
                    tensor.data = self._copy(tensor.data, tensor.bytes)

    def _copy(self, source, nbytes):
        self._copies.append(fenced(nbytes, self.at_end))
        return ctypes.memmove(self._copies[-1].ctypes.data, source, nbytes)

    def run(self, interpreter, inputs):
        """Return the outputs. The interpreter must already have allocated its tensors."""
        self.move(abi.ARENA)
        self.move(_VARIABLE_ALLOCATION)
        for detail, value in zip(interpreter.get_input_details(), inputs):
            interpreter.set_tensor(detail["index"], value)
        interpreter.invoke()
        return [interpreter.get_tensor(out["index"]) for out in interpreter.get_output_details()]


@contextlib.contextmanager
def guarded(at_end):
    """Yield a Guard for one interpreter, whose constants move before the delegate reads them."""
    guard, choose_nodes = Guard(at_end), DelegateState.choose_nodes

    def move_and_choose(claims, context, *others):
        guard.contexts.append(context)
        guard.move(abi.READ_ONLY)
        return choose_nodes(claims, context, *others)

    with mock.patch.object(DelegateState, "choose_nodes", move_and_choose):
        yield guard


@contextlib.contextmanager
def guarded_workspace(at_end):
    """Give arenas and scratch only the SLACK that `allocate` promises, and forbid stores to it."""
    slacks = []

    def allocate(nbytes):
        area = fenced(nbytes + SLACK, at_end)
        assert area.ctypes.data % ALIGNMENT == 0
        area[nbytes:] = _UNWRITTEN
        slacks.append(area[nbytes:])
        return area[:nbytes]

    with (
        mock.patch.object(workspace, "allocate", allocate),
        # A thread's scratch has two more paddings, which would hide an overrun of up to a page.
        mock.patch.object(workspace, "_PAGE", ALIGNMENT),
        mock.patch.object(assembler, "SLACK", 0),
    ):
        yield
    assert slacks, "no workspace was guarded"
    assert all((slack == _UNWRITTEN).all() for slack in slacks), "a store went into the slack"
