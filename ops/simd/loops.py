"""Loop shapes and lane reductions, on top of `repeat`."""

from collections.abc import Callable, Sequence
from typing import Any

from .vector import Value, emit, minimum, repeat, when


def repeat_if_any(count: Value, body: Callable[..., Any], state: Any) -> Any:
    """`repeat`, for a count that may be zero."""
    before = emit().block
    with when(count > 0):
        result = repeat(count, body, state)
        after = emit().block

    def merge(skipped: Any, done: Any) -> Any:
        if isinstance(skipped, list | tuple):
            return [merge(*pair) for pair in zip(skipped, done, strict=True)]
        phi = emit().phi(skipped.ir.type)
        phi.add_incoming(skipped.ir, before)
        phi.add_incoming(done.ir, after)
        return type(skipped)(phi, skipped.dtype)

    return merge(state, result)


def cover(length: Value, lanes: int, body: Callable[[Value], Any]) -> None:
    """Run `body(start)` for spans of `lanes` that cover a length of at least that.

    The last span steps back to stay whole, so the body must bear running twice on an element.
    """
    last = length - lanes

    def span(index: Value, _: None) -> None:
        body(minimum(index * lanes, last))

    repeat(quotient(length + (lanes - 1), lanes), span)


def quotient(number: Value, divisor: int) -> Value:
    """For a number that is not negative, which spares the sign's correction."""
    return (number.view("uint64") / divisor).view(number.dtype)


def pairwise(combine: Callable[[Any, Any], Any], items: Sequence[Any]) -> Any:
    """Combine as a balanced tree, which keeps dependency chains short."""
    half = len(items) // 2
    if not half:
        return items[0]
    return combine(pairwise(combine, items[:half]), pairwise(combine, items[half:]))


def across_lanes(combine: Callable[[Value, Value], Value], value: Value) -> Value:
    """Reduce a power of two of lanes into a vector of one."""
    while value.lanes > 1:
        value = combine(*value.pieces(value.lanes // 2))
    return value
