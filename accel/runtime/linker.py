"""Bind a plan to memory and to compiled kernels, for the native executor."""

import ctypes
import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..graph.plan.format import REGISTERS_BASE, Binding, Plan, Register, Stage
from ..graph.plan.request import Request
from ..jit import loader
from ..jit.loader import entry_points
from ..ops.compute.call import Call, Variant, c_function
from ..ops.core.buffers import Array, Relocation, address_of, aligned, allocate
from ..ops.core.elements import INT32, INT64, UINT8
from ..ops.target.tiers import Tier
from ..tflite import abi
from .structs import (
    PROGRAM,
    SLOT,
    STAGE,
    TIMING,
    InterpretCall,
    InvokeCall,
    PrepareCall,
    TaskCall,
    WorkerCall,
    records,
)
from .workspace import Workspace

# This holds the state that outlives a run, such as resource variables, by name and size in bytes.
# In this module, a "variable" is one of its entries, and never a variable size.
PersistentMemory = dict[tuple[Hashable, int], Array]
Shaped = tuple[tuple[int, ...], Array]  # These are a tensor's shape and its bytes.


class SavedRun(NamedTuple):
    """Copies of what a run started from."""

    inputs: dict[int, Shaped]  # The keys are the tensors' indices.
    variables: PersistentMemory


@functools.cache
def node_entries(tier: Tier) -> list[int]:
    """Return the addresses of the C functions `prepare` and `invoke` of a delegated node."""
    return entry_points(node_kernels(tier))


@functools.cache
def node_kernels(tier: Tier) -> tuple[Variant, ...]:
    return c_function(PrepareCall, tier), c_function(InvokeCall, tier)


def executor_kernels(tier: Tier, is_parallel: bool) -> list[Variant]:
    """Return the kernels that a partition needs beside its plan's own."""
    calls: list[type[Call]] = [InterpretCall, TaskCall, PrepareCall, InvokeCall]
    if is_parallel:
        calls.append(WorkerCall)
    return [c_function(call, tier) for call in calls]


class KernelSupply:
    """Implements `cache.protocols.Kernels` for one tier.

    Without `run_here` the kernels are for another machine, and so are cached but not loaded.
    `model_name` gives the name for the notice of a compile.
    """

    def __init__(
        self, tier: Tier, run_here: bool = True, model_name: Callable[[], str] = str
    ) -> None:
        self.tier = tier
        self.run_here = run_here
        self._model_name = model_name

    def of_executor(self, is_parallel: bool) -> list[Variant]:
        return executor_kernels(self.tier, is_parallel)

    def are_compiled(self, kernels: Iterable[Variant]) -> bool:
        return all(map(loader.is_cached, kernels))

    def load_compiled(self, keys: Iterable[Variant | str]) -> bool:
        return all(map(loader.is_at_hand, keys))

    def fetch(self, kernels: Sequence[Variant]) -> None:
        with loader.compiling_for(self._model_name()):
            if self.run_here:
                entry_points(kernels)
            else:
                loader.fill_cache(kernels)


class _LinkedPlan:
    """All of a program that no run changes, which the programs of one plan therefore share."""

    def __init__(self, plan: Plan, tier: Tier, timed: bool) -> None:
        entries = entry_points([*plan.kernels, *executor_kernels(tier, plan.is_parallel)])
        interpret, run_task, *_ = entries[len(plan.kernels) :]
        self.is_parallel = plan.is_parallel

        # The variables' sizes lie in further registers, after the plan's own.
        registers = [*plan.registers, *(nbytes for _, nbytes in plan.persistent)]
        for register, entry in zip(plan.kernels.values(), entries):
            registers[register] = entry
        self.constants = [(values.ctypes.data, register) for values, register in plan.constants]
        for address, register in self.constants:
            registers[register] = address
        self.registers = np.array(registers, INT64)
        variables = zip(plan.persistent.values(), range(len(plan.registers), len(registers)))
        self.sources = [*((binding.base, binding.nbytes) for binding in plan.inputs), *variables]

        joined = plan if timed else plan.with_serial_stages_joined()
        self._messages = {text: _message(text) for text in {stage.failure for stage in plan.stages}}
        addresses = {text: message.ctypes.data for text, message in self._messages.items()}
        stages = [_stage_record(stage, addresses[stage.failure]) for stage in joined.stages]
        # The record holds only the addresses of these arrays, so `_tables` keeps them alive.
        self._tables: dict[str, Array] = {
            "sources": np.array(self.sources, INT64),
            "code": np.array(joined.code, INT32),
            "stages": np.array(stages, STAGE),
            "tasks": np.array(plan.tasks, INT64),
            "bindings": np.array(plan.inputs + plan.outputs, INT64),
        }
        self.record = records(PROGRAM)
        fields = {
            **{name: table.ctypes.data for name, table in self._tables.items()},
            "interpret": interpret,
            "run_task": run_task,
            "stage_count": len(stages),
            "source_count": len(self.sources),
            "private_bytes": plan.private_bytes,
            "arena_bytes": plan.arena_bytes,
            "thread_bytes": plan.thread_bytes,
            "input_count": len(plan.inputs),
            "binding_count": len(plan.inputs) + len(plan.outputs),
        }
        for name, value in fields.items():
            self.record[name] = value


# For each plan that is alive, these go by whether the stages are timed.
_linked: weakref.WeakKeyDictionary[Plan, dict[bool, _LinkedPlan]] = weakref.WeakKeyDictionary()


class Program:
    """A plan that can run. `persistent` holds the state that it shares with other plans."""

    def __init__(
        self, plan: Plan, workspace: Workspace, persistent: PersistentMemory, timed: bool = False
    ) -> None:
        self.plan = plan
        self.workspace = workspace
        pool = workspace.pool
        shared = _linked.setdefault(plan, {})
        if timed not in shared:
            shared[timed] = _LinkedPlan(plan, pool.tier, timed)
        self._linked = linked = shared[timed]
        if linked.is_parallel:
            pool.start()

        self.registers = registers = aligned(linked.registers.shape, INT64)
        registers[:] = linked.registers
        registers[REGISTERS_BASE] = base = address_of(registers)
        self.bind_variables(persistent)
        self._relocation: Relocation | None = None

        self.record = record = records(PROGRAM)
        self.address = address_of(record)
        record[:] = linked.record
        record["registers"], record["pool"] = base, pool.address
        record["workspace"] = workspace.address
        if timed:
            self._timings = records(TIMING, len(plan.tasks))
            record["timings"] = self._timings.ctypes.data

    def bind_variables(self, persistent: PersistentMemory) -> None:
        """Keep the state in this memory from now on, and add any variable that it lacks."""
        self._persistent = persistent
        for (name, nbytes), register in self.plan.persistent.items():
            if (name, nbytes) not in persistent:
                persistent[name, nbytes] = allocate(nbytes)
            self.registers[register] = persistent[name, nbytes].ctypes.data

    def relocate(self, relocation: Relocation) -> None:
        """Read the constants that lie in some memory from its copy instead."""
        if relocation == self._relocation:  # A program tends to load the same `bytes` each time.
            return
        start, nbytes, target = relocation
        for address, register in self._linked.constants:
            if start <= address < start + nbytes:
                self.registers[register] = address - start + target
        self._relocation = relocation

    def holds_for(self, request: Request) -> bool:
        """Run the shape code on a request, as `prepare` does, and return whether it passes."""
        for binding, (shape, bits, *_) in zip(self.plan.inputs, request, strict=True):
            values = bits or ()  # An input has these only if they decide some shape.
            if binding.rank != len(shape) or binding.value_count != len(values):
                return False
            numbers = shape + values
            self.registers[binding.first : binding.first + len(numbers)] = numbers
        code, interpret = self.record["code"].item(), self.record["interpret"].item()
        word = ctypes.c_int64
        run_code = ctypes.CFUNCTYPE(word, word, word, word)(interpret)
        # The last argument is null, since the shape code uses no thread's own registers.
        return not run_code(code, self.registers.ctypes.data, 0)

    def size(self, size: int | Register) -> int:
        """Return a size's value for the shapes that the shape code last ran on."""
        return int(self.registers[size.number]) if isinstance(size, Register) else size

    @property
    def arena_bytes(self) -> int:
        return self.size(Register(self.plan.arena_bytes))

    @property
    def source_bytes(self) -> list[int]:
        """The sizes of the inputs, and then of the variables."""
        return [int(self.registers[nbytes]) for _, nbytes in self._linked.sources]

    def shape(self, binding: Binding) -> tuple[int, ...]:
        return tuple(self.registers[binding.first :][: binding.rank].tolist())

    def allocate(self, binding: Binding) -> Shaped:
        return self.shape(binding), allocate(int(self.registers[binding.nbytes]))

    def unpack(self, saved: Array) -> SavedRun:
        """Copy the inputs and variables out of what the executor saved as this program last ran."""
        copies, start = [], 0
        for nbytes in self.source_bytes:
            copies.append(allocate(nbytes))
            copies[-1][:] = saved[start : start + nbytes]
            start += nbytes
        inputs = {b.tensor: (self.shape(b), copy) for b, copy in zip(self.plan.inputs, copies)}
        return SavedRun(inputs, dict(zip(self.plan.persistent, copies[len(inputs) :])))

    def make_room(self) -> None:
        self.workspace.reserve(self.arena_bytes, self.size(Register(self.plan.thread_bytes)))

    def task_times(self) -> list[list[tuple[int, int, int]]]:
        """Return the start, stop and thread of each summary's tasks in the last run.

        They are zeros before the first run. A loop counts as one task.
        """
        times, registers = self._timings.tolist(), self.registers.tolist()
        spans = ((registers[s.first_task], registers[s.task_count]) for s in self.plan.stages)
        tasks = [times[first : first + count] for first, count in spans]

        def as_one_task(stages: range) -> list[tuple[int, int, int]]:
            stop = max(stop for stage in stages for _, stop, _ in tasks[stage])
            return [(tasks[stages[0]][0][0], stop, 0)]

        groups = (summary.stages for summary in self.plan.summaries)
        return [as_one_task(stages) if len(stages) > 1 else tasks[stages[0]] for stages in groups]

    def run(self, tensors: Sequence[Array]) -> bool:
        """Run without the runtime, and return whether every kernel succeeded.

        `tensors` has the memory of the inputs and then of the outputs, in the latest shapes.
        """
        self.make_room()
        for binding, memory in zip(self.plan.inputs + self.plan.outputs, tensors, strict=True):
            self.registers[binding.base] = memory.ctypes.data
        self.record["binding_count"] = 0  # So `invoke` looks for no tensor of the runtime's.
        slot = records(SLOT)
        slot["program"], slot["ready"] = self.address, 1
        (entry,) = entry_points([c_function(InvokeCall, self.workspace.pool.tier)])
        invoke = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(entry)
        return not invoke(None, ctypes.byref(abi.Node(user_data=slot.ctypes.data)))


def _stage_record(stage: Stage, failure: int) -> tuple[int, ...]:
    """Return the fields of a STAGE. `failure` is the address of its message."""
    return (stage.start, stage.first_task, stage.task_count, failure, *(stage.branch or (0, 0)))


def _message(failure: str) -> Array:
    """Return the printf format that the runtime raises if a kernel of the stage fails."""
    return np.frombuffer(f"tflite-accel: {failure}\n\0".replace("%", "%%").encode(), UINT8)
