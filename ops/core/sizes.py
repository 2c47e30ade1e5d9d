"""Helpers for sizes that may be symbolic, which add as few guards as they can.

`algebra` explains symbolic sizes, hints and guards. Each needless guard narrows the shapes that a
plan serves, so planning code chooses by what it needs the answer for:

    To take a shortcut       provably(a == b) or is_one(a), not a == b
    To compute a cost        estimate(a), not a
    To choose a kernel       fixed_or(a, typical), not a or estimate(a)
    To size a constant       capacity(a), not int(a)
    To take an extreme       smaller, larger or greatest, not min or max
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, ParamSpec, TypeVar

from .algebra import (
    Condition,
    Size,
    Symbolic,
    VariableKeyError,
    bounded,
    estimate,
    highest,
    larger,
    lowest,
)

P = ParamSpec("P")
T = TypeVar("T")
Shape = tuple[Size, ...]
AnySize = TypeVar("AnySize", int, Size)

# A plan serves up to this many times the dimensions that it was made for. Beyond that its choices
# of threads and bands would be poor. The factor is an estimate.
GROWTH = 4


def provably(condition: Condition | bool) -> bool:
    """Whether the condition holds for every shape. It adds no guard.

    False may only mean that there is no proof, so the path taken then must be right in any case.
    """
    return lowest(condition.margin) >= 0 if isinstance(condition, Condition) else condition


def relying_on(condition: Condition | bool) -> bool:
    """Whether the condition holds for the hints. Only a True adds a guard.

    Use it in place of `provably` for a condition that is expected to hold but has no proof.
    """
    if isinstance(condition, Condition):
        return estimate(condition.margin) >= 0 and bool(condition)
    return condition


def varies(*sizes: Size) -> bool:
    """Whether any of the sizes is symbolic."""
    return Symbolic in map(type, sizes)


def is_one(size: Size) -> bool:
    """Whether the size is the fixed number 1. It adds no guard."""
    return not isinstance(size, Symbolic) and size == 1


def fixed_or(size: Size, typical: int) -> int:
    """Return a fixed size itself, or `typical` for a symbolic one.

    Use it to choose a kernel. A choice that followed the hint would compile anew for other shapes.
    """
    return typical if isinstance(size, Symbolic) else size


def capacity(size: Size) -> int:
    """Return a fixed length for a constant that must hold `size` elements, and add a guard."""
    if not isinstance(size, Symbolic):
        return size
    most = GROWTH * (estimate(size) + 1)  # There is room for the shapes to grow, even from 0.
    size.form.algebra.guard(most - size)
    return most


def memoized(function: Callable[P, T]) -> Callable[P, T]:
    """Cache a function's latest results, since models repeat their layers' geometry.

    A call with a symbolic size bypasses the cache.
    """
    cached: Any = functools.lru_cache(maxsize=256)(function)

    def wrapper(*arguments: P.args, **named: P.kwargs) -> T:
        try:
            return cached(*arguments, **named)  # type: ignore[no-any-return]
        except VariableKeyError:
            pass
        return function(*arguments, **named)

    return wrapper


def known_factor(size: Size) -> int:
    """Return a number that divides the size for every shape."""
    return math.gcd(*size.terms.values()) if isinstance(size, Symbolic) else size


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def greatest(sizes: Iterable[Size]) -> Size:
    """Return the greatest of the sizes and 0, with no guard."""
    most: Size = 0
    for size in sizes:
        most = larger(most, size)
    return most


def ceil_div(value: AnySize, divisor: AnySize) -> AnySize:
    return (value + divisor - 1) // divisor


def round_up(value: AnySize, multiple: AnySize) -> AnySize:
    return (value + multiple - 1) // multiple * multiple


def floor_power(number: int) -> int:
    """Return the greatest power of two that does not exceed a positive number."""
    return 1 << (number.bit_length() - 1)


class Span(NamedTuple):
    """A `range` whose start and length may be symbolic."""

    start: Size
    length: Size
    step: int = 1

    @property
    def stop(self) -> Size:
        return self.start + self.length * self.step

    def shifted(self, offset: Size) -> Span:
        return Span(self.start + offset, self.length, self.step)

    def in_elements(self, units: Size, unit: Size, total: Size) -> Span:
        """Convert this span of units into a span of elements.

        `total` elements are cut into `units` units. Each has `unit` elements, except that the last
        takes whatever remains.
        """
        if provably(self.length == units):
            return Span(0, total)
        # The `larger` is 1 if the span includes the last unit, and otherwise 0.
        length = self.length * unit + (total - units * unit) * larger(self.stop - units + 1, 0)
        least = min(lowest(self.length) * lowest(unit), lowest(total))
        return Span(self.start * unit, bounded(length, max(least, 1), highest(total)))
