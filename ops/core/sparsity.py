"""Constants that list only some of their elements."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .errors import require

# Or a tiny file could ask for any amount of memory.
_MOST_GROWTH, _SMALL_SIZE = 256, 1 << 16
_MOST_DIMENSIONS = 8


def _require(condition: object) -> None:
    require(condition, "has malformed sparsity")


class Level(NamedTuple):
    """A loop of the traversal. It has `size` turns, or else a segment of `indices` for each
    position that the outer loops reach."""

    size: int = 0
    segments: NDArray[Any] | None = None
    indices: NDArray[Any] | None = None


class Sparse(NamedTuple):
    """As the file has it."""

    shape: tuple[int, ...]
    values: NDArray[Any]
    levels: list[Level]
    order: list[int]  # the axis of each level. Those within a block follow the tensor's own
    blocked: list[int]  # the tensor's axis for each of a block's

    def check(self) -> None:
        """Refuses anything that would take `dense` out of bounds, as a defect of the tensor."""
        most = max(_MOST_GROWTH * self.values.size, _SMALL_SIZE)
        _require(0 < len(self.shape) <= _MOST_DIMENSIONS and min(self.shape) > 0)
        require(math.prod(self.shape) <= most, "is too sparse to expand")
        reached = 1
        for (size, segments, indices), (count, _) in zip(self.levels, self._loops()):
            if segments is None or indices is None:
                _require(size == count)
                reached *= size
            else:
                _require(segments.size == reached + 1 and segments[0] == 0)
                _require((segments[1:] >= segments[:-1]).all())
                reached = int(segments[-1])
                inside = (indices >= 0) & (indices < count)
                _require(reached <= indices.size and inside.all())
            _require(reached <= math.prod(self.shape))
        _require(reached <= self.values.size)

    def _loops(self) -> list[tuple[int, int]]:
        """Each level's count, and its step in the dense tensor."""
        shape, rank, order, blocked = self.shape, len(self.shape), self.order, self.blocked
        _require(len(self.levels) == len(order) == rank + len(blocked))
        _require(sorted(order[:rank]) == [*range(rank)])
        _require(sorted(order) == [*range(len(order))])
        _require(blocked == [axis for axis in range(rank) if axis in blocked])
        loops = [(size, math.prod(shape[axis + 1 :])) for axis, size in enumerate(shape)]
        for number, axis in enumerate(blocked, rank):
            # As in the runtime. It is another axis's side if a block is traversed out of order.
            side, (count, step) = self.levels[order[number]].size, loops[axis]
            _require(side > 0 and count % side == 0)
            loops[axis] = count // side, step * side
            loops.append((side, step))
        return [loops[axis] for axis in order]

    def dense(self) -> NDArray[Any]:
        offsets = np.zeros(1, np.int64)
        for (size, segments, indices), (_, step) in zip(self.levels, self._loops()):
            if segments is None or indices is None:
                offsets = (offsets[:, None] + np.arange(size) * step).ravel()
            else:
                offsets = offsets.repeat(np.diff(segments))
                offsets += indices[: offsets.size].astype(np.int64) * step
        expanded = np.zeros(math.prod(self.shape), self.values.dtype)
        expanded[offsets] = self.values[: offsets.size]
        return expanded.reshape(self.shape)
