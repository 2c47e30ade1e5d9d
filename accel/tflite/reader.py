"""Copy a subgraph out of the runtime's structs, into plain records."""

from __future__ import annotations

import ctypes
import functools
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..ops.core import model
from ..ops.core.registry import Operator, operators
from . import abi
from .operator_names import BUILTIN_NAMES

TYPES: dict[int, np.dtype] = {
    1: model.FLOAT32,
    2: model.INT32,
    3: model.UINT8,
    4: model.INT64,
    6: model.BOOL,
    7: model.INT16,
    9: model.INT8,
    10: model.FLOAT16,
}
# Imported now: a fork while another thread imports them would leave the child a held import lock.
_OPERATORS = {operator.code: operator for operator in operators().values()}


def read_nodes(context: abi.Context) -> list[model.Node]:
    """The execution plan. The runtime answers only while the delegate's Prepare runs."""
    handle, plan = ctypes.byref(context), ctypes.c_void_p()
    if context.GetExecutionPlan(handle, plan) != abi.OK:
        raise RuntimeError("the runtime did not give its execution plan")
    tensor_at = functools.cache(lambda index: _read_tensor(context, index))
    nodes = []
    for index in abi.read_array(plan.value):
        node, registration = ctypes.POINTER(abi.Node)(), ctypes.POINTER(abi.Registration)()
        if context.GetNodeAndRegistration(handle, index, node, registration) != abi.OK:
            raise RuntimeError(f"the runtime did not describe node {index}")
        operator = _OPERATORS.get(registration[0].builtin_code)
        nodes.append(
            model.Node(
                index,
                operator.name if operator else _foreign_name(registration[0]),
                registration[0].version,
                [tensor_at(at) if at >= 0 else None for at in abi.read_array(node[0].inputs)],
                [tensor_at(at) for at in abi.read_array(node[0].outputs)],
                _read_options(operator, node[0].builtin_data) if operator else SimpleNamespace(),
            )
        )
    return nodes


def preview_partitions(context: abi.Context, nodes: list[int]) -> list[tuple[list[int], list[int]]]:
    """The nodes and the outputs of each partition that claiming `nodes` would make."""
    partitions, count = ctypes.POINTER(abi.DelegateParams)(), ctypes.c_int()
    claimed = abi.int_array(nodes)
    if (
        context.PreviewDelegatePartitioning(ctypes.byref(context), claimed, partitions, count)
        != abi.OK
    ):
        raise model.Unsupported("the runtime cannot partition the graph")
    return [(abi.read_array(p.nodes), abi.read_array(p.outputs)) for p in partitions[: count.value]]


def view_data(tensor: abi.Tensor, dtype: np.dtype, shape: model.Shape) -> model.Array | None:
    """The tensor's own memory, if it has as much as the shape needs."""
    nbytes = model.Tensor(dtype, shape).nbytes
    if min(shape, default=0) < 0 or tensor.bytes < nbytes or (nbytes and not tensor.data):
        return None
    memory: Any = (ctypes.c_char * nbytes).from_address(tensor.data) if nbytes else b""
    return np.frombuffer(memory, dtype).reshape(shape)


def _foreign_name(registration: abi.Registration) -> str:
    if registration.builtin_code in (abi.CUSTOM_OPERATOR, abi.DELEGATE_OPERATOR):
        return f"custom {_text(registration.custom_name)}"
    code = registration.builtin_code
    return BUILTIN_NAMES[code] if 0 <= code < len(BUILTIN_NAMES) else f"builtin {code}"


def _text(name: bytes | None) -> str:
    return (name or b"").decode(errors="replace")


def _read_options(operator: Operator, address: int | None) -> SimpleNamespace:
    # Only the fields themselves: runtimes differ in what follows, and padding holds garbage.
    layout = np.dtype(list(operator.options), align=True)
    record = np.zeros(1, layout)
    if address and layout.fields:
        end = max(offset + dtype.itemsize for dtype, offset, *_ in layout.fields.values())
        ctypes.memmove(record.ctypes.data, address, end)
    return SimpleNamespace(**{name: record[name][0].tolist() for name in layout.names or ()})


def _read_tensor(context: abi.Context, index: int) -> model.Tensor:
    if not 0 <= index < context.tensors_size:
        return model.Tensor(model.UINT8, (), index=index, defect="does not exist")
    raw = context.tensors[index]
    shape = tuple(abi.read_array(raw.dims))
    tensor = model.Tensor(TYPES.get(raw.type, model.UINT8), shape, _text(raw.name), index)
    tensor.resizable = -1 in abi.read_array(raw.dims_signature) or not shape
    if raw.quantization_type == abi.AFFINE_QUANTIZATION and raw.quantization:
        affine = raw.quantization[0]
        tensor.scales = np.array(abi.read_array(affine.scales, ctypes.c_float), model.FLOAT32)
        tensor.zero_points = np.array(abi.read_array(affine.zero_points) or [0], model.INT32)
        tensor.quantized_axis = affine.axis
    if raw.type not in TYPES:
        tensor.defect = f"has type number {raw.type}, which is not implemented"
    elif raw.sparsity:
        tensor.defect = "is sparse"
    elif raw.is_variable:
        tensor.defect = "is a variable"
    elif raw.quantization_type > abi.AFFINE_QUANTIZATION:
        tensor.defect = "is quantized in blocks"
    elif len(tensor.zero_points) > 1 and len(tensor.zero_points) != len(tensor.scales):
        tensor.defect = "has unequal numbers of scales and zero points"
    elif raw.allocation_type == abi.READ_ONLY and tensor.rank <= 32:
        tensor.data, tensor.resizable = view_data(raw, tensor.dtype, shape), False
        tensor.defect = "" if tensor.data is not None else "is larger than its buffer"
    return tensor
