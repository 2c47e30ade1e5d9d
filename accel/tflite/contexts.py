"""Ask a subgraph's context about its partitions, its tensors and the other subgraphs."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import math
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..graph.plan.claim import NodeSubset, PartitionIO
from ..graph.plan.request import History, InputSpec
from ..ops.core.buffers import Array
from ..ops.core.elements import DType, element_type
from ..ops.core.errors import Unsupported
from . import abi

# Any C function that ignores its arguments and has no effect would serve.
_DO_NOTHING = ctypes.cast(abi.libc.getpid, ctypes.c_void_p).value
# Outside the delegate's Prepare, the runtime replaces these with functions that only fail.
_ONLY_IN_PREPARE = (
    "GetNodeAndRegistration",
    "AcquireSubgraphContext",
    "ReleaseSubgraphContext",
)

Functions = dict[str, int | None]


def prepare_functions(context: abi.Context) -> Functions:
    """Return the functions that work only during Prepare, so that `using` can put them back."""
    return {name: _function(context, name).value for name in _ONLY_IN_PREPARE}


@contextlib.contextmanager
def using(context: abi.Context, functions: Functions) -> Iterator[None]:
    """Put functions in the context for a while."""
    original = {name: _function(context, name).value for name in functions}
    try:
        _set_functions(context, functions)
        yield
    finally:
        _set_functions(context, original)


def _function(context: abi.Context, name: str) -> ctypes.c_void_p:
    return ctypes.c_void_p.from_buffer(context, getattr(abi.Context, name).offset)


def _set_functions(context: abi.Context, functions: Functions) -> None:
    for name, address in functions.items():
        _function(context, name).value = address


def subset_of(params: abi.DelegateParams) -> NodeSubset:
    arrays = params.nodes, params.inputs, params.outputs
    return NodeSubset(*(tuple(abi.read_array(array)) for array in arrays))


def execution_plan(context: abi.Context) -> list[int]:
    plan = abi.IntArray()
    if context.GetExecutionPlan(ctypes.byref(context), plan) != abi.OK:
        raise RuntimeError("the runtime did not give its execution plan")
    return abi.read_array(plan)


def is_undelegated(context: abi.Context) -> bool:
    """Whether no delegate has replaced a node. A delegate's nodes are numbered after the rest."""
    return (indices := execution_plan(context)) == [*range(len(indices))]


def forget_delegates(context: abi.Context) -> None:
    """Clear the marks that an undone delegation has left on tensors.

    The runtime leaves each output marked as its old delegate's. It would then refuse to give that
    tensor to another, as when a resize changes what we claim.
    """
    if is_undelegated(context):
        unmark_tensors(context)


def unmark_tensors(context: abi.Context) -> None:
    for index in range(context.tensors_size):
        tensor = context.tensors[index]
        if tensor.delegate and tensor.buffer_handle == -1:  # It has no buffer of that delegate's.
            tensor.delegate = None


def preview_partitions(context: abi.Context, nodes: Sequence[int]) -> list[NodeSubset]:
    """Return the partitions that claiming `nodes` would make."""
    partitions, count = ctypes.POINTER(abi.DelegateParams)(), ctypes.c_int()
    claimed = abi.int_array(nodes)
    if (
        context.PreviewDelegatePartitioning(ctypes.byref(context), claimed, partitions, count)
        != abi.OK
    ):
        raise Unsupported("the runtime cannot partition the graph")
    return [*map(subset_of, partitions[: count.value])]


def is_at_least_2_14(context: abi.Context) -> bool:
    """Whether the context has ReleaseSubgraphContext. Before 2.14, other data lies in its place."""
    return abi.library_of(context.ReleaseSubgraphContext) == abi.library_of(context.ResizeTensor)


def allows_float16(context: abi.Context) -> bool:
    """Whether the model's metadata allows float16 for both products and sums, as XNNPACK asks.

    The entry lists one or more formats for products, then "acc", and then the format for sums.
    """
    formats, _, sums = _metadata(context, b"reduced_precision_support").partition(b"acc")
    products = {formats[at : at + 4] for at in range(0, len(formats), 4)}
    return sums == b"fp16" and products - {b"bf16"} == {b"fp16"}


def _metadata(context: abi.Context, name: bytes) -> bytes:
    """Return an entry of the model's metadata, which is empty if the model has none."""
    if abi.library_of(context.GetModelMetadata) != abi.library_of(context.ResizeTensor):
        return b""  # In a very old runtime, other data lies in the function's place.
    start, size = ctypes.c_void_p(), ctypes.c_size_t()
    status = context.GetModelMetadata(ctypes.byref(context), name, start, size)
    return ctypes.string_at(start, size.value) if status == abi.OK else b""


@contextlib.contextmanager
def _acquiring(context: abi.Context, number: int) -> Iterator[abi.Context | None]:
    """Give a subgraph's context, which meanwhile answers as in Prepare.

    Gives None for a bad number, or in a runtime before 2.14.
    """
    address, other = ctypes.addressof(context), ctypes.c_void_p()
    if not is_at_least_2_14(context):
        yield None
        return
    functions = prepare_functions(context)
    # An error that the runtime reported would turn up in the application's next exception.
    with using(context, {"ReportError": _DO_NOTHING}):
        status = context.AcquireSubgraphContext(address, number, other)
    if status != abi.OK or not other.value:
        yield None
        return
    try:
        yield abi.Context.from_address(other.value)
    finally:
        context.ReleaseSubgraphContext(address, number)
        _set_functions(context, functions)  # Releasing a subgraph's own context removes them.


@contextlib.contextmanager
def acquired(context: abi.Context, number: int) -> Iterator[abi.Context | None]:
    """Give another subgraph's context, or None for a bad number or for this subgraph's own."""
    with _acquiring(context, number) as other:
        is_own = other is not None and ctypes.addressof(other) == ctypes.addressof(context)
        yield None if is_own else other


def every_subgraph(context: abi.Context) -> Generator[tuple[int, abi.Context], None, None]:
    """Yield each subgraph's number and context. Only an error tells how many there are."""
    for number in itertools.count():
        with _acquiring(context, number) as subgraph:
            if subgraph is None:
                return
            yield number, subgraph


def context_addresses(context: abi.Context) -> list[int]:
    """Return the address of each subgraph's context. This is much quicker than `every_subgraph`."""
    addresses: list[int] = []
    if is_at_least_2_14(context):
        address, other = ctypes.addressof(context), ctypes.c_void_p()
        functions = prepare_functions(context)
        with using(context, {"ReportError": _DO_NOTHING}):
            while context.AcquireSubgraphContext(address, len(addresses), other) == abi.OK:
                context.ReleaseSubgraphContext(address, len(addresses))
                if other.value == address:  # Releasing a subgraph's own context removes them.
                    _set_functions(context, functions)
                addresses.append(other.value or 0)
    return addresses


def is_first_subgraph(context: abi.Context) -> bool:
    with _acquiring(context, 0) as first:
        return first is not None and ctypes.addressof(first) == ctypes.addressof(context)


def subgraph_contexts(context: abi.Context, numbers: Iterable[int]) -> Iterator[int]:
    """Yield the addresses of other subgraphs' contexts."""
    for number in numbers:
        with acquired(context, number) as other:
            if other is not None:
                yield ctypes.addressof(other)


def view_data(tensor: abi.Tensor, dtype: DType, shape: tuple[int, ...]) -> Array | None:
    """Return a view of the tensor's memory, if it has as much as the shape needs."""
    nbytes = math.prod(shape) * dtype.itemsize
    if (shape and min(shape) < 0) or tensor.bytes < nbytes or (nbytes and not tensor.data):
        return None
    memory: Any = (ctypes.c_char * nbytes).from_address(tensor.data) if nbytes else b""
    return np.ndarray(shape, dtype, memory)


def data_of(tensor: abi.Tensor) -> Array | None:
    """Return a view of the tensor's memory in its own type and shape, if it has enough."""
    dtype = element_type(tensor.type).dtype
    return None if dtype is None else view_data(tensor, dtype, tuple(abi.read_array(tensor.dims)))


def typed(tensor: abi.Tensor, shape: tuple[int, ...], content: Array) -> Array:
    """View bytes from elsewhere as values of the tensor's type."""
    return content.view(element_type(tensor.type).dtype or content.dtype).reshape(shape)


def read_request(
    context: abi.Context,
    io: PartitionIO,
    history: History,
    saved: Mapping[int, tuple[tuple[int, ...], Array]] | None = None,
) -> list[InputSpec]:
    """Describe a partition's inputs as they are now, or else by a saved run's shapes and bytes."""
    request = []
    for index in io.inputs:
        raw = context.tensors[index]
        value = None
        shape = saved[index][0] if saved else tuple(abi.read_array(raw.dims))
        if index in io.value_inputs:
            value = typed(raw, *saved[index]) if saved else data_of(raw)
            if value is None:
                raise Unsupported(f"tensor {name_of(raw)!r} decides a shape, but has no value")
        signature = abi.read_array(raw.dims_signature)[: len(shape)]
        marked = tuple(axis for axis, size in enumerate(signature) if size < 0)
        request.append(history.note(index, shape, value, marked))
    return request


def name_of(tensor: abi.Tensor) -> str:
    return text(tensor.name)


def text(name: bytes | None) -> str:
    return (name or b"").decode(errors="replace")
