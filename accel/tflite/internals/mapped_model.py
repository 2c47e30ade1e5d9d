"""Find a model by the file that is mapped at the address of one of its constants.

Under the C API, a constant has no pointer to the runtime's record of the model.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...cache import storage
from ...ops.core.buffers import Array
from ...ops.core.elements import UINT8
from .. import abi
from .flatbuffer import ModelBytes
from .pages import shared_read_only_mappings


class MappedModel(NamedTuple):
    content: Array
    path: str  # It is empty if an earlier interpreter has mapped the snapshot in the file's place.


def find(context: abi.Context, number: int) -> MappedModel | None:
    """Return the model of subgraph `number`, if it is the whole of a mapped file."""
    for index in range(context.tensors_size):
        tensor = context.tensors[index]
        if tensor.allocation_type == abi.READ_ONLY and tensor.data:
            with contextlib.suppress(OSError, IndexError, struct.error):
                return _around(tensor.data, number, index)
            break
    return None


def _around(address: int, number: int, index: int) -> MappedModel | None:
    for span, name in shared_read_only_mappings().items():
        if address in span:
            path = Path(os.fsdecode(name))
            is_snapshot = path.suffix == f".{storage.MODEL}" and path.parent.samefile(
                storage.folder()
            )
            size = storage.content_bytes(path.stat()) if is_snapshot else path.stat().st_size
            if not 0 < size <= len(span):
                return None
            memory: Any = (ctypes.c_char * size).from_address(span.start)
            content = np.frombuffer(memory, UINT8)
            # The file may hold several models, of which this is not the first.
            if span[ModelBytes(content.data).constant_offset(number, index)] == address:
                return MappedModel(content, "" if is_snapshot else str(path))
    return None
