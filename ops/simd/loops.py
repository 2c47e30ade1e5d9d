"""Loops, branches and reductions across lanes, built on `vector.repeat`."""

from collections.abc import Callable, Sequence
from typing import Any

from ..core.elements import BOOL, INT32, INT64
from .vector import Value, call, emit, minimum, repeat, scalar, vector, when

# This emits a part of a computation. Its argument and its result are states, as in `repeat`.
Stage = Callable[[Any], Any]


def repeat_if_any(count: Value, body: Callable[..., Any], state: Any) -> Any:
    """Like `repeat`, but the count may be zero."""
    before = emit().block
    with when(count > 0):
        result = repeat(count, body, state)
        after = emit().block

    return _merged([before, after], [state, result])


def either(condition: Value, chosen: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """Emit an if-else, and return the state of the branch that runs. `chosen` is the likelier."""
    blocks, states = [], []
    with emit().if_else(condition.ir, likely=True) as branches:
        for branch, make in zip(branches, (chosen, otherwise)):
            with branch:
                states.append(make())
                blocks.append(emit().block)
    return _merged(blocks, states)


def repeat_unrolled(count: Value, body: Callable[[Any], Any], state: Any, copies: int) -> Any:
    """Run `state = body(state)` `count` times, in a loop with that many `copies` of the body.

    The loop can be left before any copy, so the count may be anything from 0 up. If the body
    rotates `copies` registers, they are back in place after each trip, and the loop needs no moves.
    """
    done = emit().append_basic_block("done")
    blocks, states = [], []

    def all_copies(index: Value, state: Any) -> Any:
        remaining, state = state
        for _ in range(copies):
            blocks.append(emit().block)
            states.append(state)
            following = emit().append_basic_block("iteration")
            emit().cbranch(remaining.equals(0).ir, done, following)
            emit().position_at_end(following)
            remaining, state = remaining - 1, body(state)
        return remaining, state

    # A count of -1 makes `repeat` endless, so the only exits are the branches to `done`.
    repeat(scalar(-1, INT64), all_copies, (count, state))
    emit().unreachable()
    emit().position_at_end(done)
    return _merged(blocks, states)


def _merged(blocks: Sequence[Any], states: Sequence[Any]) -> Any:
    """Return the state of whichever of the blocks ran before this one, as phi nodes."""
    if states[-1] is None:  # A body that returns nothing has no state.
        return None
    if isinstance(states[0], list | tuple):
        return [_merged(blocks, parts) for parts in zip(*states, strict=True)]
    phi = emit().phi(states[0].ir.type)
    for block, state in zip(blocks, states):
        phi.add_incoming(state.ir, block)
    return type(states[0])(phi, states[0].dtype)


def cover(length: Value, lanes: int, body: Callable[[Value], Any]) -> None:
    """Run `body(start)` for spans of `lanes` elements that cover `length`, which is no shorter.

    The last span steps back to stay whole, so the body may run twice on an element.
    """
    last = length - lanes

    def span(index: Value, _: None) -> None:
        body(minimum(index * lanes, last))

    repeat(quotient(length + (lanes - 1), lanes), span)


def new_lanes(length: Value, leading: Value, lanes: int) -> Value:
    """Return a mask of the lanes of a row's last vector that the `leading` ones do not cover."""
    remainder = (length - leading * lanes).astype(INT32)
    return vector(range(lanes)[::-1], INT32) < remainder  # type: ignore[no-any-return]


def is_within(index: Value, limit: Value) -> Value:
    """Whether `0 <= index < limit`, for int64s. Read as unsigned, a negative index is too large."""
    return index.view("uint64") < limit.view("uint64")  # type: ignore[no-any-return]


def quotient(number: Value, divisor: int) -> Value:
    """Divide a number that is not negative, which spares the correction for a sign."""
    return (number.view("uint64") / divisor).view(number.dtype)


def pairwise(combine: Callable[[Any, Any], Any], items: Sequence[Any]) -> Any:
    """Combine the items as a balanced tree, which keeps dependency chains short."""
    half = len(items) // 2
    if not half:
        return items[0]
    return combine(pairwise(combine, items[:half]), pairwise(combine, items[half:]))


def across_lanes(combine: Callable[[Value, Value], Value], value: Value) -> Value:
    """Reduce a vector whose length is a power of two into a vector of one lane."""
    return folded(combine, value, 1)


def folded(combine: Callable[[Value, Value], Value], value: Value, lanes: int) -> Value:
    """Combine a vector's two halves, until it has at most `lanes` or an odd number of them."""
    while value.lanes > lanes and value.lanes % 2 == 0:
        value = combine(*value.pieces(value.lanes // 2))
    return value


def any_lane(conditions: Value) -> Value:
    """Return whether any of the conditions holds, as a scalar."""
    if not conditions.lanes:
        return conditions
    return call(f"llvm.vector.reduce.or.v{conditions.lanes}i1", BOOL, 0, conditions)  # type: ignore[no-any-return]


def in_turn(stages: Sequence[Stage], value: Any) -> Any:
    """Pass a value through each of the stages."""
    for stage in stages:
        value = stage(value)
    return value


def pipelined(count: Value, stages: Sequence[Stage], finish: Callable[[Value, Any], None]) -> None:
    """Run `finish(index, in_turn(stages, index))` for each index, as a software pipeline.

    In an iteration each stage works on another index, so none waits for the one before it. There
    must be at least two stages, and `count` must be no less than their number.
    """
    *early, last = stages

    def advance(first: int, inputs: list[Any]) -> list[Any]:
        """Run some stages from `first` on. The latest goes first, since it frees its registers."""
        return [stage(each) for stage, each in reversed([*zip(early[first:], inputs)])][::-1]

    def iteration(index: Value, carried: list[Any]) -> list[Any]:
        finish(index, last(carried[-1]))
        return advance(0, [index + len(early), *carried])

    carried: list[Any] = []
    for index in range(len(early)):
        carried = advance(0, [scalar(index, INT64), *carried])
    carried = repeat(count - len(early), iteration, carried)
    for done in range(1, len(stages)):
        finish(count - len(carried), last(carried[-1]))
        carried = advance(done, carried)
