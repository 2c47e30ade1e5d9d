"""Give a partition's inputs their shapes, with a variable for each number that has changed."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...ops.core.algebra import Algebra, Size
from ...ops.core.sizes import GROWTH
from ...ops.core.tensor import Dense, Tensor, size_array
from ...ops.registry.operands import INDEX_TYPES
from ..analysis.folding import set_sizes
from ..plan.request import Given

_LARGEST = 2**31 - 1


def describe(algebra: Algebra, tensor: Tensor, given: Given) -> None:
    """Give an input its shape, and its value if that decides some shape."""
    if given.bits is None:
        also_variable = given.marked if given.is_open else ()
        tensor.shape = tuple(_sizes(algebra, given.shape, given.changed, also_variable))
        return
    tensor.shape = given.shape
    if tensor.dtype in INDEX_TYPES:
        set_sizes(tensor, size_array(_sizes(algebra, given.bits, given.changed)))
    else:
        bits = np.array(given.bits, f"i{tensor.dtype.itemsize}")
        tensor.content = Dense(bits.view(tensor.dtype).reshape(given.shape), memo=None)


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
        # Equal numbers share a variable, as the lengths of a text and of its mask should. One
        # that has never changed is equal to one that has only by chance.
        sizes.append(algebra.input((number, has_changed), 1, _LARGEST, hint=number))
        algebra.guard(sizes[-1] - 1)
        algebra.guard(min(GROWTH * number, _LARGEST) - sizes[-1])
    return sizes
