"""Plain records of a model's tensors and nodes."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]

FLOAT16, FLOAT32, BOOL = np.dtype("float16"), np.dtype("float32"), np.dtype("bool")
INT8, UINT8, INT16 = np.dtype("int8"), np.dtype("uint8"), np.dtype("int16")
INT32, INT64 = np.dtype("int32"), np.dtype("int64")
BYTES = (UINT8, INT8)

ALIGNMENT = 64
# Readable bytes after each buffer of our own, so that kernels may load whole vectors.
SLACK = 256


class Unsupported(Exception):
    """A node that cannot be run exactly. The message is the reason shown to the user."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


@dataclass(eq=False)
class Tensor:
    dtype: np.dtype[Any]
    shape: Shape
    name: str = ""
    index: int = -1  # in the runtime's subgraph; -1 for tensors of our own
    scales: Array = field(default_factory=lambda: np.zeros(0, FLOAT32))
    zero_points: Array = field(default_factory=lambda: np.zeros(0, INT32))
    quantized_axis: int = 0
    data: Array | None = None  # the value, if it is known before the model runs
    padded: bool = False  # whether `data` is aligned and followed by SLACK
    defect: str = ""  # why no operator may touch it, such as "is sparse"
    resizable: bool = False  # whether the stored shape may be a mere placeholder

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def scale(self) -> np.float32:
        """The per-tensor scale; 0 if there is none, as in the runtime."""
        return self.scales[0] if len(self.scales) == 1 else np.float32(0)

    @property
    def zero_point(self) -> int:
        return int(self.zero_points[0]) if len(self.scales) == 1 else 0

    @property
    def value(self) -> Array:
        if self.data is None:
            raise Unsupported(f"the value of {self.name!r} is not known in advance")
        return self.data

    def at(self, index: int = 0, view: DTypeLike | None = None) -> Ref:
        """The address of an element, optionally as a pointer to another type."""
        dtype = self.dtype if view is None else np.dtype(view)
        return Ref(self, index * self.dtype.itemsize, dtype)


class Ref(NamedTuple):
    """A typed address inside a tensor. Kernels receive it as a pointer."""

    tensor: Tensor
    offset: int  # in bytes
    dtype: np.dtype[Any]

    def advance(self, elements: int) -> Ref:
        return Ref(self.tensor, self.offset + elements * self.dtype.itemsize, self.dtype)


# The running thread's own memory, indexed in bytes. A step reserves it through `Step.scratch`.
SCRATCH = Tensor(UINT8, (), "scratch")


def allocate(nbytes: int) -> Array:
    """Zeroed bytes, aligned and followed by SLACK."""
    block = np.zeros(nbytes + ALIGNMENT + SLACK, UINT8)
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + nbytes]


def constant(values: Array, dtype: np.dtype[Any] | None = None) -> Tensor:
    """A copy of `values` that kernels can read."""
    dtype = values.dtype if dtype is None else dtype
    data = allocate(values.size * dtype.itemsize).view(dtype).reshape(values.shape)
    data[...] = values
    return Tensor(dtype, values.shape, data=data, padded=True)


@dataclass(eq=False)
class Node:
    index: int
    name: str  # the builtin operator, such as CONV_2D
    version: int
    operands: list[Tensor | None]  # as the model lists them, with None for an absent one
    outputs: list[Tensor]
    options: SimpleNamespace = field(default_factory=SimpleNamespace)
    # (before, after) for height and width: a PAD that was absorbed into this node's window.
    border: tuple[tuple[int, int], ...] = ((0, 0), (0, 0))
    absorbed: tuple[int, ...] = ()  # the nodes that were absorbed into this one

    @property
    def inputs(self) -> list[Tensor]:
        """The operands that are present. Only trailing ones are ever optional."""
        return [tensor for tensor in self.operands if tensor is not None]

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    def optional(self, position: int) -> Tensor | None:
        return self.operands[position] if position < len(self.operands) else None

    def __str__(self) -> str:
        return f"node {self.index} ({self.name})"
