"""Planning makes many objects and no cycles. On a long graph, Python's search for cycles among
them took a quarter of the time."""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Iterator

_MANY_TENSORS = 3000
_pauses: list[None] = []


@contextlib.contextmanager
def paused_for(tensors: int) -> Iterator[None]:
    if tensors < _MANY_TENSORS or not gc.isenabled():
        yield
        return
    _pauses.append(None)
    gc.disable()
    try:
        yield
    finally:
        # This makes them all old at once, or the next search would go through them after all.
        if not gc.get_freeze_count():  # what the program has frozen must stay so
            gc.freeze()
            gc.unfreeze()
        _resume()


def _resume() -> None:
    if _pauses:
        _pauses.clear()
        gc.enable()


os.register_at_fork(after_in_child=_resume)  # the thread that paused it is not in the child
