"""Memory that belongs to an interpreter: a tensor that we add to one of its subgraphs."""

from __future__ import annotations

import ctypes

from ..ops.core.elements import UINT8
from ..ops.core.model import Array
from . import abi
from .reader import view_data

_NAME = abi.immortal(ctypes.create_string_buffer(b"tflite-accel variables"))
_FIRST_HANDLE = abi.immortal(ctypes.c_int(0))


def _name_of(tensor: abi.Tensor) -> ctypes.c_void_p:
    """Its address, which no model can imitate."""
    return ctypes.c_void_p.from_buffer(tensor, abi.Tensor.name.offset)


def find(context: abi.Context) -> Array | None:
    tensors = (context.tensors[index] for index in reversed(range(context.tensors_size)))
    ours = next((t for t in tensors if _name_of(t).value == ctypes.addressof(_NAME)), None)
    return view_data(ours, UINT8, (ours.bytes,)) if ours else None


def add(context: abi.Context, nbytes: int) -> Array:
    """The runtime allocates its bytes, and frees them with the subgraph."""
    address, index, shape = ctypes.addressof(context), ctypes.c_int(), abi.int_array([nbytes])
    if context.AddTensors(address, 1, index) == abi.OK and (dims := abi.libc.malloc(8)):
        tensor = context.tensors[index.value]
        tensor.type, tensor.allocation_type = abi.UINT8_TYPE, abi.DYNAMIC
        ctypes.memmove(dims, shape, ctypes.sizeof(shape))
        status = context.ResizeTensor(address, tensor, dims)
        if status == abi.OK and (memory := view_data(tensor, UINT8, (nbytes,))) is not None:
            _name_of(tensor).value = ctypes.addressof(_NAME)
            return memory
    raise MemoryError(f"the runtime could not give {nbytes} bytes for the model's variables")


def retire(handle: abi.Tensor) -> None:
    """Give a handle that nothing will write a value of its own. Left dynamic, it would have all
    that follows it prepared late, and `get_tensor` would crash on it."""
    if not handle.data:
        handle.allocation_type, handle.data = abi.CUSTOM_MEMORY, ctypes.addressof(_FIRST_HANDLE)
        handle.bytes = ctypes.sizeof(_FIRST_HANDLE)
