"""Plain records of a model's tensors and nodes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, fields
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .algebra import Size
from .buffers import Array, aligned
from .elements import INT64, UINT8, UNQUANTIZED, DType, Quantization
from .errors import Unsupported
from .sizes import Shape
from .sparsity import Sparse

T = TypeVar("T")

MAX_RANK = 8


class Memo(dict[Hashable, Any]):
    """What was derived from a constant or a node. Every plan that uses them shares it."""

    __slots__ = ()
    __hash__, __eq__ = object.__hash__, object.__eq__  # type: ignore[assignment]

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if (found := self.get(key, self)) is self:
            found = self[key] = make()
        return found  # type: ignore[no-any-return]


class Parameters(SimpleNamespace):
    """A node's options. They never change, and like nodes share them."""

    __hash__ = object.__hash__  # type: ignore[assignment]


@dataclass(eq=False, slots=True)
class Tensor:
    dtype: DType
    shape: Shape
    quantization: Quantization = UNQUANTIZED
    name: str = ""
    index: int = -1  # in the runtime's subgraph; -1 for tensors of our own
    data: Array | None = None  # the value, if it is the same for all the shapes of a plan
    memo: Memo | None = None  # goes with `data`
    release: Callable[[Array], None] | None = None  # gives back the memory of a part that was read
    padded: bool = False  # whether `data` is aligned and followed by SLACK
    # Narrow forms of a constant. With any of them, `data` is a mere placeholder.
    nibbles: Array | None = None  # int4 values, two to a byte and the low half first
    quantized: Tensor | None = None  # what a DEQUANTIZE would make this of
    sparse: Sparse | None = None  # only DENSIFY may read it
    derived: dict[Hashable, Tensor] | None = None  # what earlier steps of the plan made of it
    sizes: Array | None = None  # the value as Sizes, if it follows from variable dimensions
    lasting: Hashable = None  # if set, it names memory of ours that outlives each run
    is_variable: bool = False  # whether the runtime keeps its value from run to run
    is_stored: bool = False  # whether `data` lies in the model's file
    is_rectified: bool = False  # whether a ReLU made it, so that many elements are zeros
    is_sensitive: bool = False  # whether a later node magnifies its errors near zero
    defect: str = ""  # why no operator may touch it, such as "is sparse"
    resizable: bool = False  # whether the stored shape may be a mere placeholder

    def copy(self) -> Tensor:
        return Tensor(*_fields_of(self))

    def like(self, shape: Shape) -> Tensor:
        """A tensor of our own, whose stored values mean the same."""
        return Tensor(self.dtype, shape, self.quantization, self.name)

    def holding(self, values: Array) -> Tensor:
        """A constant whose stored values mean the same."""
        tensor = self.like(values.shape)
        tensor.data, tensor.memo = values, Memo()
        return tensor

    @property
    def size(self) -> Size:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> Size:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def scale(self) -> np.float32:
        return self.quantization.scale

    @property
    def zero_point(self) -> int:
        return self.quantization.zero_point

    @property
    def is_known(self) -> bool:
        """Whether the value is there before the model runs, so that no step computes it."""
        return self.data is not None or self.sizes is not None

    @property
    def is_narrow(self) -> bool:
        return self.nibbles is not None or self.quantized is not None or self.sparse is not None

    @property
    def known(self) -> Array:
        """The value, whose elements may be variable Sizes."""
        return self.value if self.sizes is None else self.sizes

    @property
    def value(self) -> Array:
        """The value in its own type. That pins any variable sizes in it."""
        if self.is_narrow:
            raise Unsupported(f"{self.name!r} is stored in a narrower type")
        if self.data is not None:
            return self.data
        if self.sizes is None:
            raise Unsupported(f"the value of {self.name!r} is not known in advance")
        return np.array([int(size) for size in self.sizes.flat], self.dtype).reshape(self.shape)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """`make()`, which for a constant happens once, whatever the shapes and signatures."""
        return make() if self.memo is None else self.memo.once(key, make)

    def at(self, index: Size = 0, view: DType | None = None) -> Ref:
        """The address of an element, optionally as a pointer to another type."""
        return Ref(self, index * self.dtype.itemsize, self.dtype if view is None else view)


_fields_of = operator.attrgetter(*(each.name for each in fields(Tensor)))


# The running thread's own memory, indexed in bytes. A step reserves it through `Step.scratch`.
SCRATCH = Tensor(UINT8, (), name="scratch")


def zeros(shape: tuple[int, ...], dtype: DType) -> Tensor:
    """A constant that kernels can read, to be filled in."""
    return Tensor(dtype, shape, data=aligned(shape, dtype), padded=True)


def constant(values: Array, dtype: DType | None = None) -> Tensor:
    """A copy of `values` that kernels can read."""
    tensor = zeros(values.shape, values.dtype if dtype is None else dtype)
    tensor.value[...] = values
    return tensor


def placeholder(shape: Shape, dtype: DType) -> Array:
    """Marks a tensor as constant, and takes no memory."""
    return np.broadcast_to(dtype.type(), tuple(map(int, shape)))


def size_array(sizes: Sequence[Size]) -> Array:
    return np.fromiter(sizes, object, len(sizes))


def size_table(sizes: Sequence[Size]) -> Tensor:
    """Sizes that a kernel reads from memory, as int64s."""
    return Tensor(INT64, (len(sizes),), sizes=size_array(sizes))


@dataclass(eq=False, slots=True)
class Node:
    index: int
    name: str  # the builtin operator, such as CONV_2D
    version: int
    operands: list[Tensor | None]  # as the model lists them, with None for an absent one
    outputs: list[Tensor]
    options: Parameters = field(default_factory=Parameters)
    # (before, after) for height and width: a PAD that was absorbed into this node's window.
    border: tuple[tuple[int, int], ...] = ((0, 0), (0, 0))
    absorbed: tuple[int, ...] = ()  # the nodes that were absorbed into this one
    memo: Memo = field(default_factory=Memo)
    intermediates: tuple[Tensor, ...] = ()  # they hold no value, only scales for inner results
    inputs: list[Tensor] = field(init=False)  # the operands that are present

    def __post_init__(self) -> None:
        self.inputs = [tensor for tensor in self.operands if tensor is not None]

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    def optional(self, position: int) -> Tensor | None:
        return self.operands[position] if position < len(self.operands) else None

    def __str__(self) -> str:
        return f"node {self.index} ({self.name})"


class Body(NamedTuple):
    """Another subgraph, which a node calls."""

    nodes: list[Node]
    inputs: list[Tensor]
    outputs: list[Tensor]


class Ref(NamedTuple):
    """A typed address inside a tensor. Kernels receive it as a pointer."""

    tensor: Tensor
    offset: Size  # in bytes
    dtype: DType

    def advance(self, elements: Size) -> Ref:
        return Ref(self.tensor, self.offset + elements * self.dtype.itemsize, self.dtype)
