"""Steps that update a tensor.

DYNAMIC_UPDATE_SLICE is a copy of the whole operand, which the memory plan can usually remove,
followed by an overwrite of one slice.
"""

from __future__ import annotations

from ...core.sizes import provably
from ...core.tensor import Tensor, size_table
from .move import Move
from .step import DynamicOffset, StridedCopy, View


class CopyForUpdate(Move):
    """Copies a whole tensor, so that a later step can modify the copy.

    The two tensors may therefore be aliased only if nothing reads the source afterwards.
    """


class WriteBack(Move):
    """Stores the new value of a state tensor, after every step that reads the old value."""

    is_stateful = True


class Overwrite(StridedCopy):
    """Writes `update` into the output at `starts`, which are clamped so that it fits."""

    kind = "update"

    def __init__(self, update: Tensor, starts: Tensor, output: Tensor) -> None:
        strides = View.of(output).strides
        super().__init__(View.of(update), View(output, update.shape, strides))
        self.inputs.append(starts)
        self.index_type = starts.dtype
        free = [
            (axis, size - length, stride * output.dtype.itemsize)
            for axis, (size, length, stride) in enumerate(zip(output.shape, update.shape, strides))
            if not provably(size == length)
        ]
        self.free_axes = size_table([n for axis in free for n in axis])
        self.free_count = len(free)

    def dynamic_offset(self) -> DynamicOffset:
        starts = self.inputs[1].at(0, self.index_type)
        return DynamicOffset(starts, self.free_axes.at(), self.free_count)
