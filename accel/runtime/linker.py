"""A schedule, encoded for the native executor."""

from __future__ import annotations

import array
import ctypes
import struct
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..graph.scheduler import Schedule, Stage, lower, schedule_steps
from ..jit.loader import entry_points
from ..ops.core.linkage import ABSOLUTE_BASE, FIRST_TENSOR_BASE, SCRATCH_BASE, Variant, variant_of
from ..ops.core.model import SCRATCH, SLACK, Array, Node, Ref, Tensor, Unsupported, allocate
from ..ops.core.step import kernel, round_up
from ..ops.core.tiers import Target, Tier
from ..tflite import abi
from .pool import Pool, records, worker_variant
from .structs import BINDING, PROGRAM, SLOT, STAGE, TASK, TIMING

MAX_SCRATCH_BYTES = 1 << 30
_PAGE = 4096


def invoke_entry(tier: Tier) -> int:
    """The address of the C function `invoke(context, node)`."""
    parameters = (("context", "int64"), ("node", "int64"))
    return entry_points(
        [Variant(tier, kernel(f"{__package__}.executor.invoke"), parameters, True)]
    )[0]


class Program:
    """Owns all the memory that a run touches, but for the runtime's tensors.

    `watched` are inputs whose values the schedule was made for.
    """

    def __init__(
        self,
        schedule: Schedule,
        target: Target,
        pool: Pool,
        watched: Sequence[Tensor] = (),
        timed: bool = False,
    ) -> None:
        if schedule.scratch_bytes > MAX_SCRATCH_BYTES:
            raise Unsupported("a node needs more than 1 GiB of working memory for each thread")
        self.pool = pool
        self._arena = allocate(schedule.arena_bytes)
        scratch_size = round_up(schedule.scratch_bytes + SLACK, _PAGE)
        self._scratch = allocate(scratch_size * target.threads)
        self._constants: list[Array] = [tensor.value for tensor in watched]
        self._places: dict[Tensor, tuple[int, int]] = {SCRATCH: (SCRATCH_BASE, 0)}
        for number, tensor in enumerate(schedule.external):
            self._places[tensor] = FIRST_TENSOR_BASE + number, 0
        for tensor, offset in schedule.offsets.items():
            self._places[tensor] = ABSOLUTE_BASE, self._arena.ctypes.data + offset

        shared = any(len(stage.tasks) > 1 for stage in schedule.stages)
        self._encode_tasks(schedule, target.tier, [worker_variant(target.tier)] * shared)
        self._encode_stages(schedule.stages)
        del self._places
        if shared:
            pool.start()

        bound = [(tensor.index, tensor.nbytes, 0) for tensor in schedule.external]
        bound += [(tensor.index, tensor.nbytes, tensor.value.ctypes.data) for tensor in watched]
        self._bindings = np.array(bound, BINDING)
        self.bases = np.zeros(FIRST_TENSOR_BASE + len(bound), np.int64)
        self.timings = records(TIMING, len(self._tasks) * timed)
        self.record = records(PROGRAM)
        for name, value in {
            "stages": self._stages.ctypes.data,
            "stage_count": len(self._stages),
            "tasks": self._tasks.ctypes.data,
            "bases": self.bases.ctypes.data,
            "scratch": self._scratch.ctypes.data,
            "scratch_size": scratch_size,
            "pool": pool.address,
            "timings": self.timings.ctypes.data if timed else 0,
            "bindings": self._bindings.ctypes.data,
            "binding_count": len(bound),
        }.items():
            self.record[name] = value

    @property
    def nbytes(self) -> int:
        return sum(
            part.nbytes for part in (self._arena, self._scratch, self._words, *self._constants)
        )

    def task_times(self) -> list[list[tuple[int, int, int]]]:
        """Start, stop and thread of each stage's tasks in the last run; zeros before the first."""
        times = self.timings.tolist()
        return [times[first : first + count] for first, count, _ in self._stages.tolist()]

    def _place(self, tensor: Tensor, schedule: Schedule) -> tuple[int, int]:
        owner, offset = schedule.aliases.resolve(tensor)
        if owner not in self._places:
            self._constants.append(np.ascontiguousarray(owner.value))
            self._places[owner] = ABSOLUTE_BASE, self._constants[-1].ctypes.data
        base, start = self._places[owner]
        self._places[tensor] = base, start + offset
        return base, start + offset

    def _encode_tasks(self, schedule: Schedule, tier: Tier, also_needed: list[Variant]) -> None:
        words, bounds = array.array("q"), []
        uses: dict[Variant, list[int]] = {}
        self.variants: list[dict[Variant, None]] = [{} for _ in schedule.stages]  # ordered sets
        stages = zip(schedule.stages, self.variants)
        for task, variants in ((task, used) for stage, used in stages for task in stage.tasks):
            start = len(words)
            for call in task:
                variant, head = variant_of(call, tier), len(words)
                uses.setdefault(variant, []).append(head)
                variants[variant] = None
                words.extend((0, 0))
                for name, kind in variant.parameters:
                    value = call.arguments[name]
                    if isinstance(value, Ref):
                        base, offset = self._places.get(value.tensor) or self._place(
                            value.tensor, schedule
                        )
                        words.extend((base, offset + value.offset))
                    elif kind == "float32":
                        words.extend(struct.unpack("i", struct.pack("f", value)))
                    else:
                        words.append(int(value))
                words[head + 1] = len(words) - head - 2
            bounds.append((start, len(words)))
        self._words = np.array(words, np.int64)
        for heads, entry in zip(uses.values(), entry_points([*uses, *also_needed])):
            self._words[heads] = entry
        addresses = self._words.ctypes.data + self._words.itemsize * np.array(bounds, np.int64)
        self._tasks = addresses.ravel().view(TASK)

    def _encode_stages(self, stages: list[Stage]) -> None:
        self._failures = [ctypes.create_string_buffer(_failure(stage)) for stage in stages]
        self._stages = records(STAGE, len(stages))
        counts = np.array([len(stage.tasks) for stage in stages], np.int64)
        self._stages["task_count"], self._stages["first_task"] = counts, counts.cumsum() - counts
        self._stages["failure"] = [ctypes.addressof(text) for text in self._failures]


def _failure(stage: Stage) -> bytes:
    """What the runtime raises if a kernel of the stage fails. It is a printf format."""
    parts = [part for step in stage.steps for part in (step, *step.epilogue) if part.failure]
    text = " or ".join(f"node {part.nodes[0]} failed: {part.failure}" for part in parts)
    return f"tflite-accel: {text}\n".replace("%", "%%").encode()


def evaluate(node: Node, target: Target) -> list[Array] | None:
    """Run a node whose inputs are known, in the same kernels that a model would use."""
    target = replace(target, threads=1, fuse=False)
    outputs = [replace(tensor) for tensor in node.outputs]
    steps = lower(replace(node, outputs=outputs), target)
    program = Program(schedule_steps(steps, outputs, target), target, Pool(target.tier, 1))
    values = [allocate(tensor.nbytes).view(tensor.dtype) for tensor in outputs]
    program.bases[FIRST_TENSOR_BASE:] = [value.ctypes.data for value in values]
    program.record["binding_count"] = 0
    slot = records(SLOT)
    slot["program"] = program.record.ctypes.data
    invoke = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(
        invoke_entry(target.tier)
    )
    failed = invoke(None, ctypes.byref(abi.Node(user_data=slot.ctypes.data)))
    return None if failed else values
