"""The delegate as Python programs see it."""

from __future__ import annotations

import weakref
from collections.abc import Mapping

from .ops.core.linkage import Variant
from .options import configure
from .report import Profile, Report, StepTime, TaskTime
from .tflite import callbacks


class Delegate:
    """Pass it to an interpreter in `experimental_delegates`. One can serve many interpreters.

    Options are Arm NN's. As keywords they take underscores, as in `number_of_threads=4`.
    """

    _by_path = False

    def __init__(self, options: Mapping[str, object] | None = None, **named: object) -> None:
        given = [*(options or {}).items(), *named.items()]
        self._address, self._claims = callbacks.lease_struct(configure(given, self._by_path))
        weakref.finalize(self, callbacks.return_struct, self._address).atexit = False

    def report(self) -> Report:
        """What was claimed, fused and declined in the live interpreters that use this delegate."""
        return self._claims.report()

    def profile(self) -> Profile:
        """The times of the last `invoke`, taken inside the native executor."""
        if not self._claims.options.profiling:
            raise RuntimeError("profile() needs a delegate made with enable-internal-profiling=1")
        runs = [
            (number, step, tasks)
            for number, partition in enumerate(self._claims.partitions())
            if (program := partition.program)
            for step, tasks in zip(partition.report().steps, program.task_times())
            if tasks and all(stop for _, stop, _ in tasks)
        ]
        zero = min((start for _, _, tasks in runs for start, _, _ in tasks), default=0)
        steps = [
            StepTime(number, step, tuple(TaskTime(a - zero, b - zero, by) for a, b, by in tasks))
            for number, step, tasks in runs
        ]
        return Profile(tuple(sorted(steps, key=lambda step: step.start_ns)))

    def _variants(self) -> list[list[Variant]]:
        """The kernels of each of the report's partitions, as the compiler takes them."""
        programs = [partition.program for partition in self._claims.partitions()]
        return [list(program.plan.kernels) if program else [] for program in programs]

    def _get_native_delegate_pointer(self) -> int:
        return self._address
