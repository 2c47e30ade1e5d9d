"""Which of a partition's input dimensions are variable: those that have been seen to change."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from ...ops.core.buffers import Array
from ...ops.core.elements import INT32, INT64

# In place of a length that is stored as 1. A model of sound may need the longer one.
_TYPICAL_LENGTHS = 64, 4096
_TYPICAL_BATCHES = 2, 64  # a large one runs in bands, which take other kernels


class InputSpec(NamedTuple):
    """An input as a plan is asked for it."""

    shape: tuple[int, ...]
    bits: tuple[int, ...] | None  # of its elements, if they decide some shape
    changed: tuple[bool, ...]  # for each of those if there are any, and else for each dimension
    marked: tuple[int, ...] = ()  # the axes whose sizes the model leaves open
    is_open: bool = False  # whether those are variable even if they have not changed


class History:
    def __init__(self) -> None:
        self._first: dict[Hashable, int] = {}
        self._changed: set[Hashable] = set()

    def note(
        self, tensor: int, shape: tuple[int, ...], value: Array | None, marked: tuple[int, ...]
    ) -> InputSpec:
        if value is None:
            return InputSpec(shape, None, self._changes((tensor, len(shape)), shape), marked)
        bits = tuple(value.view(f"i{value.itemsize}").ravel().tolist())
        are_sizes = value.dtype in (INT32, INT64)
        return InputSpec(shape, bits, self._changes((tensor, shape), bits) if are_sizes else ())

    def _changes(self, name: Hashable, numbers: tuple[int, ...]) -> tuple[bool, ...]:
        for place, number in enumerate(numbers):
            if self._first.setdefault((name, place), number) != number:
                self._changed.add((name, place))
        return tuple((name, place) in self._changed for place in range(len(numbers)))


def has_variables(request: Sequence[InputSpec]) -> bool:
    return any(any(spec.changed) for spec in request)


def is_marked(request: Sequence[InputSpec]) -> bool:
    return any(spec.marked for spec in request)


def opened(request: Sequence[InputSpec]) -> list[InputSpec]:
    """With every marked dimension variable."""
    return [spec._replace(is_open=bool(spec.marked)) for spec in request]


def foreseen(request: Sequence[InputSpec]) -> Iterator[list[list[InputSpec]]]:
    """Later requests that the marked dimensions may bring: other lengths, and then other batches
    too. Each comes as some guesses at the lengths, since a model may not take them all."""

    def guess(spec: InputSpec, batch: int | None, length: int) -> InputSpec:
        shape, changed = [*spec.shape], [*spec.changed]
        for axis in spec.marked:
            if typical := length if axis else batch:
                shape[axis], changed[axis] = shape[axis] if shape[axis] > 1 else typical, True
        return spec._replace(shape=tuple(shape), changed=tuple(changed))

    axes = {axis for spec in request for axis in spec.marked}
    batches: list[int | None] = [None] if axes - {0} else []
    for batch in [*batches, *(_TYPICAL_BATCHES if 0 in axes else ())]:
        yield [[guess(spec, batch, length) for spec in request] for length in _TYPICAL_LENGTHS]
