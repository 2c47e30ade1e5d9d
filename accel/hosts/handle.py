"""What a Python interpreter holds in place of its native one."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

from .fallback import Fallback


def _forwarded(name: str) -> property:
    return property(attrgetter(f"_fallback.native.{name}"))


class Handle:
    """Stands in for an InterpreterWrapper. Signature runners share it, and so follow a fallback.

    The runtime's `Interpreter` reads this object's reference count, and refuses to run while
    anything else refers to it. That is how it detects views of tensors, and a call that another
    thread has under way. So those must refer to the handle, but a traceback's frames must not.
    That is why each method deletes `self`, and why the work is done in a separate `Fallback`.
    """

    # `get_input_details` calls these for each tensor, and `__getattr__` is ten times slower.
    InputIndices = _forwarded("InputIndices")
    OutputIndices = _forwarded("OutputIndices")
    TensorName = _forwarded("TensorName")
    TensorSize = _forwarded("TensorSize")
    TensorSizeSignature = _forwarded("TensorSizeSignature")
    TensorType = _forwarded("TensorType")
    TensorQuantization = _forwarded("TensorQuantization")
    TensorQuantizationParameters = _forwarded("TensorQuantizationParameters")
    TensorSparsityParameters = _forwarded("TensorSparsityParameters")

    def __init__(self, fallback: Fallback) -> None:
        self._fallback = fallback
        self.ResizeInputTensor = fallback.resize
        self.SetTensor = fallback.set_tensor
        self.GetTensor = fallback.get_tensor
        self.interpreter = fallback.address

    def __getattr__(self, name: str) -> Any:
        try:
            return getattr(self._fallback.native, name)
        finally:
            del self

    def __reduce__(self) -> Any:
        kind = type(self._fallback.native)
        del self
        raise TypeError(f"cannot pickle '{kind.__module__}.{kind.__name__}' object")

    def AllocateTensors(self, subgraph_index: int = -1) -> None:
        try:
            self._fallback.allocate(subgraph_index)
        finally:
            del self

    def Invoke(self, subgraph_index: int = 0) -> None:
        try:
            self._fallback.invoke(subgraph_index)
        finally:
            del self

    def tensor(self, base_object: object, tensor_index: int, subgraph_index: int = 0) -> Any:
        try:
            if (value := self._fallback.prepare_view(tensor_index, subgraph_index)) is not None:
                return value
            native = self._fallback.native  # The view keeps it alive, even past a fallback.
            return native.tensor((base_object, native), tensor_index, subgraph_index)
        finally:
            del self, base_object
