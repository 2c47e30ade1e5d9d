"""Give a partition's inputs their shapes, with a variable for each number that has changed."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...ops.core.algebra import Algebra, Size
from ...ops.core.sizes import GROWTH
from ...ops.core.tensor import Dense, Tensor, size_array
from ...ops.registry.operands import INDEX_TYPES
from ..analysis.folding import set_sizes
from ..plan.request import InputSpec

_LARGEST = 2**31 - 1


def bind_input(algebra: Algebra, tensor: Tensor, spec: InputSpec) -> None:
    """Give an input its shape, and its value if that decides some shape."""
    if spec.bits is None:
        also_variable = spec.marked if spec.is_open else ()
        tensor.shape = tuple(_sizes(algebra, spec.shape, spec.changed, also_variable))
        return
    tensor.shape = spec.shape
    if tensor.dtype in INDEX_TYPES:
        set_sizes(tensor, size_array(_sizes(algebra, spec.bits, spec.changed)))
    else:
        bits = np.array(spec.bits, f"i{tensor.dtype.itemsize}")
        tensor.content = Dense(bits.view(tensor.dtype).reshape(spec.shape), memo=None)


def _sizes(
    algebra: Algebra,
    numbers: Sequence[int],
    changed: Sequence[bool],
    also_variable: Sequence[int] = (),
) -> list[Size]:
    sizes: list[Size] = []
    for axis, (number, has_changed) in enumerate(zip(numbers, changed, strict=True)):
        if not ((has_changed or axis in also_variable) and 0 < number <= _LARGEST):
            sizes.append(number)
            continue
        # Equal numbers share a variable, as the lengths of a text and of its mask should. But a
        # number that has never changed can equal one that has only by chance, so those do not.
        sizes.append(algebra.input((number, has_changed), 1, _LARGEST, hint=number))
        algebra.guard(sizes[-1] - 1)
        algebra.guard(min(GROWTH * number, _LARGEST) - sizes[-1])
    return sizes
