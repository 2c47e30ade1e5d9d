"""The emitter, through which a step describes the loops in which it calls its kernels.

The loops are recorded once, and then run natively. So the body of a `for` over any method below
runs at most once in Python, on symbolic sizes that stand for every iteration. Nothing that the body
computes may be used after it.

A branch is written as a loop too: `for _ in emitter.when(rows > 0):` is an `if`, which the plan
decides as it runs. It is a `for` so that Python can skip the body if the condition can never hold,
which a `with` could not. A `for` over `cases` is a `switch`. It is the one exception to the rule
above, since Python runs its body once for each case.
"""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Iterable, Iterator, Sequence

from ..core.algebra import Condition, Size, bounded, highest, larger, lowest, smaller
from ..core.sizes import Span, ceil_div, is_one, provably
from ..core.tensor import Ref, Tensor
from .call import Call


class Emitter:
    def __init__(self) -> None:
        # `in_scratch` has placed these tensors in SCRATCH, each from the given byte on.
        self.scratch_offsets: dict[Tensor, Size] = {}

    def call(self, call: Call) -> None:
        """Record a call of a kernel."""
        raise NotImplementedError

    def repeat(self, count: Size) -> Iterable[Size]:
        """Loop over the numbers from 0 to `count` - 1."""
        raise NotImplementedError

    def when(self, *conditions: Condition | bool) -> Iterable[None]:
        """Run the body once if all the conditions hold. Each is an inequality between sizes."""
        raise NotImplementedError

    def load(self, source: Ref, low: int, high: int) -> Size:
        """Return an int32 that an earlier step wrote, and that lies between `low` and `high`."""
        raise NotImplementedError

    @contextlib.contextmanager
    def in_scratch(self, starts: dict[Tensor, Size]) -> Iterator[None]:
        """Place some tensors in SCRATCH for the duration, each from the given byte on."""
        before = self.scratch_offsets
        self.scratch_offsets = before | starts
        yield
        self.scratch_offsets = before

    def chunks(self, whole: Span, length: Size, multiple: Size = 1) -> Iterator[Span]:
        """Loop over even pieces of a span, of about `length` or less, cut at multiples.

        No piece is shorter than `multiple`, unless the whole span is.
        """
        if provably(whole.length <= length):
            yield whole
            return
        units = larger(whole.length // multiple, 1)
        parts = larger(smaller(ceil_div(whole.length, larger(length, 1)), units), 1)
        for part in self.repeat(parts):
            start, stop = (ceil_div(units * edge, parts) for edge in (part, part + 1))
            taken = Span(start, bounded(stop - start, max(lowest(units // parts), 1)))
            yield taken.in_elements(units, multiple, whole.length).shifted(whole.start)

    def periods(self, whole: Span, period: Size, count: Size) -> Iterator[tuple[Size, Span]]:
        """Loop over the periods that a span overlaps, such as the images of a batch.

        There are `count` periods in all. Yield each one's number, and the part of it that is
        covered.
        """
        if is_one(count):
            yield 0, whole
            return
        first = whole.start // period
        aligned = provably(whole.start % period == 0) and provably(whole.length % period == 0)
        for iteration in self.repeat(ceil_div(whole.stop, period) - first):
            if aligned:
                yield first + iteration, Span(0, period)
            else:
                part = whole.shifted(-(first + iteration) * period)
                start, stop = larger(part.start, 0), smaller(part.stop, period)
                yield first + iteration, Span(start, bounded(stop - start, 1, highest(period)))

    def cases(self, size: Size, choices: Sequence[int]) -> Iterable[int]:
        """Branch on the greatest of some rising choices that the size reaches, or else the first.

        Each choice that can come up is a kernel to compile, so at most three are kept.
        """
        # `first` and `last` count the choices that the size reaches at its least and at its most.
        first = max(bisect.bisect(choices, lowest(size)), 1)
        last = max(bisect.bisect(choices, highest(size)), 1)
        # Keep the least choice, which serves any size, and the two greatest.
        possible = [choices[first - 1], *choices[first:last][-2:]]
        return possible if first == last else self._branches(size, possible)

    def _branches(self, size: Size, choices: list[int]) -> Iterator[int]:
        for choice, following in zip(choices, [*choices[1:], None]):
            enough = choice == choices[0] or size >= choice
            for _ in self.when(enough, following is None or size < following):
                yield choice
