"""The shapes of operands that broadcast against each other."""

from __future__ import annotations

from .algebra import Size
from .errors import Unsupported
from .sizes import Shape, is_one


def broadcast_shape(*shapes: Shape) -> Shape:
    """Return the shape that the shapes broadcast to, by NumPy's rules."""
    rank = max(map(len, shapes))
    result = []
    for sizes in zip(*(with_rank(shape, rank) for shape in shapes)):
        widest: Size = 1
        for size in sizes:
            # Each comparison of symbolic sizes adds a guard, so the tests that need none are first.
            if is_one(widest):
                widest = size
            elif not (is_one(size) or size == widest or size == 1):
                if widest != 1:
                    text = " and ".join(map(str, shapes))
                    raise Unsupported(f"the shapes {text} do not broadcast")
                widest = size  # It was a variable whose hint is 1.
        result.append(widest)
    return tuple(result)


def lined_up(shape: Shape, result: Shape) -> Shape:
    """Return `shape` at the rank of `result`, with each dimension that of `result` or a fixed 1."""
    pairs = zip(with_rank(shape, len(result)), result)
    return tuple(1 if is_one(size) or size != full else full for size, full in pairs)


def with_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape
