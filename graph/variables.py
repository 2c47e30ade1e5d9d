"""Which of a partition's input dimensions are variable: those that have been seen to change."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from ..ops.core.algebra import Algebra, Size
from ..ops.core.model import Array, Tensor, size_array
from ..ops.core.operands import INDEX_TYPES
from ..ops.core.sizes import GROWTH
from .folding import set_sizes

_LARGEST = 2**31 - 1


class History:
    def __init__(self) -> None:
        self._first: dict[Hashable, int] = {}
        self._changed: set[Hashable] = set()

    def describe(
        self, algebra: Algebra, tensor: Tensor, shape: tuple[int, ...], value: Array | None
    ) -> None:
        """Give an input its shape, and its value if that decides some shape."""
        if value is None:
            tensor.shape = tuple(self._sizes(algebra, (tensor.index, len(shape)), shape))
            return
        tensor.shape = shape
        if tensor.dtype in INDEX_TYPES:
            sizes = self._sizes(algebra, (tensor.index, shape), value.ravel().tolist())
            set_sizes(tensor, size_array(sizes))
        else:
            tensor.data = np.array(value)

    def _sizes(self, algebra: Algebra, name: Hashable, numbers: Sequence[int]) -> list[Size]:
        sizes: list[Size] = []
        for place, number in enumerate(numbers):
            if self._first.setdefault((name, place), number) != number:
                self._changed.add((name, place))
            if (name, place) not in self._changed or not 0 < number <= _LARGEST:
                sizes.append(number)
                continue
            # Equal numbers share a variable, as the lengths of a text and of its mask should.
            sizes.append(algebra.input(number, 1, _LARGEST, hint=number))
            algebra.guard(sizes[-1] - 1)
            algebra.guard(min(GROWTH * number, _LARGEST) - sizes[-1])
        return sizes
