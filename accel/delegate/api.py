"""The delegate as Python programs see it."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING

from . import callbacks
from .options import Options, configure

if TYPE_CHECKING:
    from ..report import Profile, Report


class Delegate:
    """Pass it to an interpreter in `experimental_delegates`. One can serve many interpreters.

    Options are Arm NN's. As keywords they take underscores, as in `number_of_threads=4`.
    """

    def __init__(self, options: Mapping[str, object] | None = None, **named: object) -> None:
        given = [*(options or {}).items(), *named.items()]
        checked = self._configure(given)
        self._address, self._state = callbacks.lease_struct(checked)
        weakref.finalize(self, callbacks.return_struct, self._address, checked).atexit = False

    def report(self) -> Report:
        """Return what was claimed, fused and declined in this delegate's live interpreters."""
        from . import reporting

        return reporting.report(self._state.options, self._state.subgraphs())

    def profile(self) -> Profile:
        """Return the times of the last `invoke`, taken inside the native executor."""
        if not self._state.options.profiling:
            raise RuntimeError("profile() needs a delegate made with enable-internal-profiling=1")
        from . import reporting

        return reporting.profile(self._state.subgraphs())

    def _configure(self, given: list[tuple[str, object]]) -> Options:
        return configure(given)

    def _get_native_delegate_pointer(self) -> int:
        return self._address
