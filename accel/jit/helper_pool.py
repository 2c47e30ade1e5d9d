"""Share a batch of kernels among helper processes, one for each core that there is memory for."""

from __future__ import annotations

import collections
import os
import selectors
from collections.abc import Iterator, Sequence

from ..cache import toolchain
from ..cache.toolchain import NoCompiler
from ..ops.compute.call import Variant
from ..system import host, interrupts
from .executable import Library
from .helper import CannotStart, Ended, Helper
from .python import python_path

MAX_HELPERS = 8  # The limit is an estimate. With 0, this process compiles for itself.
_KERNELS_PER_HELPER = 6  # Fewer would be done before another helper had imported Numba.
_BYTES_PER_HELPER = 300 << 20  # A helper takes some 160 MiB, so this has room to spare.
_STUCK_SECONDS = 300  # A kernel takes a few seconds at most, even on a small board.

# One helper waits for the next batch. It is kept by process ID, since a fork must not share it.
_idle: dict[int, Helper] = {}


def can_share() -> bool:
    """Whether a large batch would be compiled on several cores."""
    return _helper_count(2 * _KERNELS_PER_HELPER) > 1


def _helper_count(kernels: int) -> int:
    """Return how many helpers to use for a batch of kernels."""
    affordable = min(host.usable_cores(), host.spare_bytes() // _BYTES_PER_HELPER)
    wanted = max(min(kernels // _KERNELS_PER_HELPER, affordable), 1)
    return min(wanted, MAX_HELPERS) if python_path() else 0


def compile_each(variants: Sequence[Variant]) -> Iterator[tuple[Variant, Library]]:
    """Yield each kernel's library, in any order.

    Raises CannotStart if there can be no helper, and NoKernels if the helpers fail.
    """
    if not (count := _helper_count(len(variants))):
        raise CannotStart("there is no Python to start")
    batch = _Batch(variants)
    try:
        for _ in range(count):
            batch.add_helper()
        while batch.busy.get_map():
            yield from batch.results()
    finally:
        batch.close()
    if isinstance(batch.failure, CannotStart) and batch.waiting:
        raise batch.failure
    if batch.waiting:
        toolchain.note_failure("the compiler's process has died, possibly because memory ran out")
        raise NoCompiler(toolchain.why_no_compiler())


class _Batch:
    """A queue of kernels and the helpers that compile them. A lost helper's kernel is requeued."""

    def __init__(self, variants: Sequence[Variant]) -> None:
        self.waiting = collections.deque(variants)
        self.busy = selectors.PollSelector()
        self.failure: OSError | None = None  # This says why the latest helper was lost.
        # This many helpers may end before their first kernel, and still be replaced.
        self._second_chances = 1

    def add_helper(self) -> None:
        try:
            idle = _idle.pop(os.getpid(), None)
            self._employ(idle if idle and idle.is_connected else Helper(python_path() or ""))
        except CannotStart as failure:
            self.failure = failure

    def results(self) -> Iterator[tuple[Variant, Library]]:
        """Wait until some helpers answer, and yield what they have compiled."""
        with interrupts.waiting():
            ready = self.busy.select(_STUCK_SECONDS)
        if not ready:
            for key in [*self.busy.get_map().values()]:
                key.data.kill()
                self._lose(key.data, Ended("it stopped responding"))
        for helper in (key.data for key, _ in ready):
            try:
                library = helper.receive()
            except (CannotStart, Ended) as failure:
                self._lose(helper, failure)
                continue
            if library:
                variant = helper.variant  # `_employ` replaces it.
                assert variant
                self.busy.unregister(helper)
                self._employ(helper)
                yield variant, library

    def _employ(self, helper: Helper) -> None:
        """Give a helper the next kernel. With none left, keep one helper idle and end the rest."""
        if self.waiting:
            self.busy.register(helper, selectors.EVENT_READ, helper)
            helper.begin(self.waiting.popleft())
        elif _idle.setdefault(os.getpid(), helper) is not helper:
            helper.close()

    def _lose(self, helper: Helper, failure: OSError) -> None:
        """Drop a helper. One that has worked is replaced: it may have idled, or grown too large."""
        assert helper.variant
        self.busy.unregister(helper)
        helper.close()
        self.waiting.appendleft(helper.variant)
        self.failure = failure
        if not helper.has_compiled:
            self._second_chances -= 1
        if helper.has_compiled or self._second_chances >= 0 or os.getpid() in _idle:
            self.add_helper()

    def close(self) -> None:
        for key in self.busy.get_map().values():
            key.data.close()
        self.busy.close()
