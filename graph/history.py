"""Which of a partition's input dimensions are variable: those that have been seen to change."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from ..ops.core.buffers import Array
from ..ops.core.elements import INT32, INT64

# In place of a length that is stored as 1. A model of sound may need the longer one.
_TYPICAL_LENGTHS = 64, 4096
_TYPICAL_BATCHES = 2, 64  # a large one runs in bands, which take other kernels


class Given(NamedTuple):
    """An input as a plan is asked for it."""

    shape: tuple[int, ...]
    bits: tuple[int, ...] | None  # of its elements, if they decide some shape
    changed: tuple[bool, ...]  # for each of those if there are any, and else for each dimension
    marked: tuple[int, ...] = ()  # the axes whose sizes the model leaves open

    def with_marked_variable(self) -> Given:
        changed = (is_so or axis in self.marked for axis, is_so in enumerate(self.changed))
        return self._replace(changed=tuple(changed))


class History:
    def __init__(self) -> None:
        self._first: dict[Hashable, int] = {}
        self._changed: set[Hashable] = set()

    def note(
        self, tensor: int, shape: tuple[int, ...], value: Array | None, marked: tuple[int, ...]
    ) -> Given:
        if value is None:
            return Given(shape, None, self._changes((tensor, len(shape)), shape), marked)
        bits = tuple(value.view(f"i{value.itemsize}").ravel().tolist())
        are_sizes = value.dtype in (INT32, INT64)
        return Given(shape, bits, self._changes((tensor, shape), bits) if are_sizes else ())

    def _changes(self, name: Hashable, numbers: tuple[int, ...]) -> tuple[bool, ...]:
        for place, number in enumerate(numbers):
            if self._first.setdefault((name, place), number) != number:
                self._changed.add((name, place))
        return tuple((name, place) in self._changed for place in range(len(numbers)))


def has_variables(request: Sequence[Given]) -> bool:
    return any(any(given.changed) for given in request)


def as_foreseen(request: Sequence[Given]) -> list[Given]:
    """If only marked dimensions have changed, all of those become variable: the kernels for that
    case were compiled with the first plan."""
    changes = (axis in g.marked for g in request for axis, is_so in enumerate(g.changed) if is_so)
    if has_variables(request) and all(changes):
        return [given.with_marked_variable() for given in request]
    return list(request)


def foreseen(request: Sequence[Given]) -> Iterator[list[list[Given]]]:
    """Later requests that the marked dimensions may bring, at this batch and at larger ones.
    Each comes as some guesses at the lengths, since a model may not take them all."""

    def guess(batch: int, length: int) -> list[Given]:
        def size(given: Given, axis: int) -> int:
            is_open = axis in given.marked and given.shape[axis] <= 1
            return (length if axis else batch) if is_open else given.shape[axis]

        shapes = (tuple(size(each, axis) for axis in range(len(each.shape))) for each in request)
        return [g._replace(shape=shape).with_marked_variable() for g, shape in zip(request, shapes)]

    axes = {axis for given in request for axis in given.marked}
    for batch in [1] * bool(axes - {0}) + [*_TYPICAL_BATCHES] * (0 in axes):
        yield [guess(batch, length) for length in _TYPICAL_LENGTHS]
