"""The records that Python fills and the native executor reads. Pointers are int64 addresses."""

import numpy as np


def _record(names: str, size: int = 0) -> np.dtype:
    fields = names.split()
    layout = {"names": fields, "formats": ["i8"] * len(fields), "itemsize": size or 8 * len(fields)}
    return np.dtype(layout)  # type: ignore[call-overload,no-any-return]


# Fields that different threads write lie on different cache lines.
_LINE = 128

# The runtime's `user_data` for a partition. `replan(context, slot)` calls back into Python.
SLOT = _record("program replan")
PROGRAM = _record(
    """stages stage_count tasks bases scratch scratch_size pool failed timings
    bindings binding_count"""
)
# A tensor of the runtime's. If `expected` is set, the program holds only for that value.
BINDING = _record("index nbytes expected")
STAGE = _record("first_task task_count failure")
# A task is a run of words. Each call is an entry point, a count of words, and its arguments.
TASK = _record("start stop")
TIMING = _record("start stop thread")

POOL = _record("seats size counters asleep running stopping", _LINE)
COUNTERS = _record("unfinished caller_asleep", _LINE)
# One for each thread: its share of the current stage is the `unclaimed` tasks before `stop`.
SEAT = _record("unclaimed stop program pool number", _LINE)
