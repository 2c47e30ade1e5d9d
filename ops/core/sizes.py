"""Working with sizes that may be variable, while asking no more of the shapes than is needed."""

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
# of threads and bands would be poor.
GROWTH = 4


def provably(condition: Condition | bool) -> bool:
    """Whether it holds for every shape. For a shortcut, when the long way is always right."""
    return lowest(condition.margin) >= 0 if isinstance(condition, Condition) else condition


def relying_on(condition: Condition | bool) -> bool:
    """Like `provably`, for what is true but beyond proof. Only a yes leaves a guard."""
    if isinstance(condition, Condition):
        return estimate(condition.margin) >= 0 and bool(condition)
    return condition


def varies(*sizes: Size) -> bool:
    return Symbolic in map(type, sizes)


def is_one(size: Size) -> bool:
    return not isinstance(size, Symbolic) and size == 1


def fixed_or(size: Size, typical: int) -> int:
    """For a choice of kernel, which must be the same whatever value a variable size has today."""
    return typical if isinstance(size, Symbolic) else size


def capacity(size: Size) -> int:
    """How much to set aside in a constant whose length must be at least `size`."""
    if not isinstance(size, Symbolic):
        return size
    most = GROWTH * (estimate(size) + 1)
    size.form.algebra.guard(most - size)
    return most


def memoized(function: Callable[P, T]) -> Callable[P, T]:
    """Keeps its latest results for fixed sizes, since models repeat their layers' geometry."""
    cached: Any = functools.lru_cache(maxsize=256)(function)

    def wrapper(*arguments: P.args, **named: P.kwargs) -> T:
        try:
            return cached(*arguments, **named)  # type: ignore[no-any-return]
        except VariableKeyError:
            pass
        return function(*arguments, **named)

    return wrapper


def known_factor(size: Size) -> int:
    """A number that divides the size for every shape."""
    return math.gcd(*size.terms.values()) if isinstance(size, Symbolic) else size


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def greatest(sizes: Iterable[Size]) -> Size:
    """Or 0, if that is more."""
    most: Size = 0
    for size in sizes:
        most = larger(most, size)
    return most


def ceil_div(value: AnySize, divisor: AnySize) -> AnySize:
    return (value + divisor - 1) // divisor


def round_up(value: AnySize, multiple: AnySize) -> AnySize:
    return (value + multiple - 1) // multiple * multiple


def floor_power(number: int) -> int:
    """The greatest power of two that does not exceed a positive number."""
    return 1 << (number.bit_length() - 1)


class Span(NamedTuple):
    """A `range` of sizes."""

    start: Size
    length: Size
    step: int = 1

    @property
    def stop(self) -> Size:
        return self.start + self.length * self.step

    def shifted(self, offset: Size) -> Span:
        return Span(self.start + offset, self.length, self.step)

    def in_elements(self, units: Size, unit: Size, total: Size) -> Span:
        """This span counts some of the `units` that `whole` is cut into. Each is `unit` long, but
        the last takes what remains."""
        if provably(self.length == units):
            return Span(0, total)
        length = self.length * unit + (total - units * unit) * larger(self.stop - units + 1, 0)
        least = min(lowest(self.length) * lowest(unit), lowest(total))
        return Span(self.start * unit, bounded(length, max(least, 1), highest(total)))
