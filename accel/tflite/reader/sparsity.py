"""Read how a sparse constant is stored."""

from __future__ import annotations

from ctypes import POINTER, Structure, c_int
from typing import Any

import numpy as np

from ...ops.core.buffers import Array
from ...ops.core.errors import Unsupported
from ...ops.core.sparsity import Level, Sparse
from ...ops.core.tensor import SparseConstant, Tensor
from .. import abi

_DENSE = 0  # This is kTfLiteDimDense.


class _Dimension(Structure):
    _fields_ = (
        ("format", c_int),
        ("size", c_int),
        ("segments", abi.IntArray),
        ("indices", abi.IntArray),
    )


class _Sparsity(Structure):
    _fields_ = (
        ("order", abi.IntArray),
        ("blocked", abi.IntArray),
        ("dimensions", POINTER(_Dimension)),
        ("count", c_int),
    )


def read_sparsity(raw: abi.Tensor, values: Array, tensor: Tensor) -> None:
    """Make the tensor a sparse constant, or else give it a defect."""
    shape = tuple(map(int, tensor.shape))
    stored = _Sparsity.from_address(raw.sparsity)
    levels = [
        Level(level.size)
        if level.format == _DENSE
        else Level(0, _viewed(level.segments), _viewed(level.indices))
        for level in (stored.dimensions[: stored.count] if stored.dimensions else ())
    ]
    sparse = Sparse(shape, values, levels, *map(abi.read_array, (stored.order, stored.blocked)))
    try:
        sparse.check()
    except Unsupported as defect:
        tensor.defect = str(defect)
    else:
        tensor.content = SparseConstant(sparse, is_in_model_file=True)


def _viewed(array: Any) -> Array:
    """View a TfLiteIntArray in the runtime's memory, which lasts as long as the tensor."""
    if not array or array[0] <= 0:
        return np.zeros(0, np.int32)
    return np.ctypeslib.as_array(array, (1 + array[0],))[1:]
