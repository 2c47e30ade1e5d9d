"""Which of a partition's input dimensions are variable: those that have been seen to change."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from ..ops.core.buffers import Array
from ..ops.core.elements import INT32, INT64


class Given(NamedTuple):
    """An input as a plan is asked for it."""

    shape: tuple[int, ...]
    bits: tuple[int, ...] | None  # of its elements, if they decide some shape
    changed: tuple[bool, ...]  # for each of those if there are any, and else for each dimension


class History:
    def __init__(self) -> None:
        self._first: dict[Hashable, int] = {}
        self._changed: set[Hashable] = set()

    def note(self, tensor: int, shape: tuple[int, ...], value: Array | None) -> Given:
        if value is None:
            return Given(shape, None, self._changes((tensor, len(shape)), shape))
        bits = tuple(value.view(f"i{value.itemsize}").ravel().tolist())
        are_sizes = value.dtype in (INT32, INT64)
        return Given(shape, bits, self._changes((tensor, shape), bits) if are_sizes else ())

    def _changes(self, name: Hashable, numbers: tuple[int, ...]) -> tuple[bool, ...]:
        for place, number in enumerate(numbers):
            if self._first.setdefault((name, place), number) != number:
                self._changed.add((name, place))
        return tuple((name, place) in self._changed for place in range(len(numbers)))
