"""Tensors that we take out of the runtime's arena, so that each has memory of its own.

The runtime still allocates that memory when such a tensor is resized.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

from . import abi


def resize(context: abi.Context, index: int, shape: Sequence[int]) -> bool:
    """Returns whether the runtime did so. It takes the array of dimensions over."""
    array = abi.int_array(shape)
    if not (dims := abi.libc.malloc(ctypes.sizeof(array))):
        return False
    ctypes.memmove(dims, array, ctypes.sizeof(array))
    return bool(context.ResizeTensor(ctypes.byref(context), context.tensors[index], dims) == abi.OK)


class TakenTensors:
    """It uses no global name to give them back, since Python may have emptied this module."""

    def __init__(self, context: abi.Context) -> None:
        self._context, self._free, self._arena = context, abi.libc.free, abi.ARENA
        self._types: dict[int, int] = {}  # by index

    def take(self, indices: Sequence[int], allocation_type: int) -> None:
        for index in indices:
            if (tensor := self._context.tensors[index]).allocation_type == abi.ARENA:
                tensor.allocation_type, tensor.data = allocation_type, None
                self._types[index] = allocation_type

    def give_back(self) -> None:
        """The runtime's own kernels would treat them as dynamic or as constant."""
        while self._types:
            index, allocation_type = self._types.popitem()
            if (tensor := self._context.tensors[index]).allocation_type == allocation_type:
                self._free(tensor.data)
                tensor.allocation_type, tensor.data = self._arena, None
