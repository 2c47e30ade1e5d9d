"""Move the runtime's tensors next to unreadable pages, so that a stray access is a crash."""

import contextlib
import ctypes
import mmap
from unittest import mock

from tflite_accel.ops.core.sizes import round_up
from tflite_accel.tflite import abi
from tflite_accel.tflite.claims import Claims

_MARGIN = 16 * mmap.PAGESIZE


class Guard:
    def __init__(self, at_end):
        self.at_end, self.contexts, self._mappings = at_end, [], []

    def move(self, allocation_type):
        """Each tensor of that type then starts or ends at the edge of its pages."""
        for context in self.contexts:
            for index in range(context.tensors_size):
                tensor = context.tensors[index]
                if tensor.allocation_type == allocation_type and tensor.data:
                    tensor.data = self._copy(tensor.data, tensor.bytes)

    def _copy(self, source, nbytes):
        inner = round_up(nbytes, mmap.PAGESIZE)
        self._mappings.append(mmap.mmap(-1, inner + 2 * _MARGIN))
        base = ctypes.addressof(ctypes.c_char.from_buffer(self._mappings[-1]))
        for margin in (base, base + _MARGIN + inner):
            assert abi.libc.mprotect(ctypes.c_void_p(margin), ctypes.c_size_t(_MARGIN), 0) == 0
        return ctypes.memmove(base + _MARGIN + (inner - nbytes) * self.at_end, source, nbytes)

    def run(self, interpreter, inputs):
        """The interpreter must have its tensors allocated."""
        self.move(abi.ARENA)
        for detail, value in zip(interpreter.get_input_details(), inputs):
            interpreter.set_tensor(detail["index"], value)
        interpreter.invoke()
        return [interpreter.get_tensor(out["index"]) for out in interpreter.get_output_details()]


@contextlib.contextmanager
def guarded(at_end):
    """For one interpreter. Its constants move before the delegate reads them."""
    guard, choose_nodes = Guard(at_end), Claims.choose_nodes

    def move_and_choose(claims, context):
        guard.contexts.append(context)
        guard.move(abi.READ_ONLY)
        return choose_nodes(claims, context)

    with mock.patch.object(Claims, "choose_nodes", move_and_choose):
        yield guard
