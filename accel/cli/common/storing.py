"""The delegate with which a command fills the cache."""

from __future__ import annotations

from ...delegate.api import Delegate
from ...delegate.options import Options, configure


class StoringDelegate(Delegate):
    """Stores all that it plans for this machine."""

    def _configure(self, given: list[tuple[str, object]]) -> Options:
        return configure(given)._replace(ahead=True)
