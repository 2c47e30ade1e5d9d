"""The records that Python fills and the native executor reads. Pointers are int64 addresses."""

from __future__ import annotations

import numpy as np

from ..graph.plan.format import Binding
from ..ops.compute.call import Call, Integer
from ..ops.core.buffers import Array, allocate


def _record(names: str, size: int = 0) -> np.dtype:
    fields = names.split()
    layout = {"names": fields, "formats": ["i8"] * len(fields), "itemsize": size or 8 * len(fields)}
    return np.dtype(layout)  # type: ignore[call-overload,no-any-return]


# Fields that different threads write lie on different cache lines.
_CACHE_LINE = 128

# The runtime's `user_data` for a partition. `programs` starts a list, of which `program` was the
# last to be sized; it is `ready` until the next prepare. `tensors` holds the indices of the inputs
# whose values decide shapes, and then of the outputs.
# `handed_back` is set while the runtime's own kernels run the partition's nodes.
# A run whose inputs and state take at most `save_limit` bytes first copies them to `saved`, and
# then `saved_by` is its program.
SLOT = _record(
    """programs program ready invoking tensors watched_count output_count prepare ask handed_back
    cleared cleared_count save_limit saved saved_bytes saved_by"""
)
# An input that `prepare` fills with zeros if it was resized, which replaces its `dims`.
CLEARED = _record("tensor dims")
# What `ask(context, slot, need)` asks of Python. It never happens in a steady state, unless the
# partition is handed back.
NEED_PLAN, NEED_ROOM, NEED_EXPLANATION, NEED_THREADS, NEED_ROOM_TO_SAVE = range(5)
NEED_RUNTIME_INVOKE, NEED_TAKING_OVER = range(5, 7)

PROGRAM = _record(
    """next interpret run_task registers code stages stage_count tasks own_bytes arena_bytes
    thread_bytes bindings input_count binding_count workspace pool timings has_run failed
    sources source_count"""
)
BINDING = _record(" ".join(Binding._fields))
SOURCE = _record("base nbytes")  # the registers of an input or a variable
STAGE = _record("start first_task task_count failure branch_register branch_stage")  # 0 for no leap
TIMING = _record("start stop thread")
WORKSPACE = _record("arena arena_bytes threads thread_bytes")

# `process` is the one whose workers were started, which a child of a fork is not.
POOL = _record("queues size counters asleep running stopping process", _CACHE_LINE)
COUNTERS = _record("unfinished caller_asleep", _CACHE_LINE)
# One for each thread: its share of the current stage is the `unclaimed` tasks before `stop`.
QUEUE = _record("unclaimed stop program stage pool number", _CACHE_LINE)


def records(layout: np.dtype, count: int = 1) -> Array:
    return allocate(layout.itemsize * count).view(layout)


class InterpretCall(Call, builder="interpreter.interpret", is_c_function=True):
    code: Integer
    shared: Integer
    own: Integer


class TaskCall(Call, builder="executor.run_task", is_c_function=True):
    program: Integer
    stage: Integer
    number: Integer
    thread: Integer


class NodeCall(Call):
    context: Integer
    node: Integer


class PrepareCall(NodeCall, builder="sizing.prepare", is_c_function=True):
    pass


class InvokeCall(NodeCall, builder="executor.invoke", is_c_function=True):
    pass


class WorkerCall(Call, builder="executor.worker", is_c_function=True):
    queue: Integer
