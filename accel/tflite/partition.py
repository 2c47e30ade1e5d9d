"""A delegated partition: its programs, and what native code asks of Python to get another."""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from ..graph.copies import copy_nodes
from ..graph.inference import needed_values
from ..graph.plan import Plan
from ..graph.scheduler import plan_partition
from ..graph.variables import History
from ..ops.core.algebra import Algebra
from ..ops.core.elements import INT64
from ..ops.core.errors import Unsupported
from ..ops.core.model import Node
from ..ops.core.tiers import Target
from ..report import DeclinedNode, PartitionReport, SourceNode
from ..runtime.linker import Lasting, Program, evaluate
from ..runtime.structs import NEED_PLAN, NEED_ROOM, SLOT, records
from ..runtime.workspace import Workspace
from . import abi, collector
from .describe import fused_steps
from .reader import LoadedModel, view_data

_KEPT_PROGRAMS = 32


@dataclass
class Subgraph:
    """What the partitions of one subgraph share."""

    number: int
    model: LoadedModel
    nodes: dict[int, list[Node]]  # for each claimed node: itself, or what stands for it
    sources: dict[int, SourceNode]
    declined: list[DeclinedNode]
    outputs: set[int]
    inlined: set[int]  # the contexts of the subgraphs that they call
    lasting: Lasting  # the memory of the model's variables
    target: Target
    workspace: Workspace
    timed: bool
    on_plan: Callable[[], None]  # called when the last partition has a new plan
    partitions: list[weakref.ref[Partition]] = field(default_factory=list)  # the runtime owns them

    def held_partitions(self) -> list[Partition]:
        return [each for ref in self.partitions if (each := ref()) and not each.is_freed]


class Partition:
    def __init__(self, subgraph: Subgraph, params: abi.DelegateParams) -> None:
        self.subgraph = subgraph
        self.is_freed = False
        self.sources = [subgraph.sources[index] for index in abi.read_array(params.nodes)]
        self.nodes = [node for source in self.sources for node in subgraph.nodes[source.index]]
        tensors = {t.index: t for node in self.nodes for t in (*node.inputs, *node.outputs)}
        tensors.pop(-1, None)  # it stands for an absent input, but also for any tensor of our own
        inputs = [tensors[index] for index in abi.read_array(params.inputs) if index in tensors]
        self.inputs = [tensor for tensor in inputs if tensor.data is None]
        self.watched = needed_values(self.nodes).intersection(self.inputs)
        # Our other partitions have the folded constants already, and no runtime node reads one.
        # Nor does one read the handle of a variable, which no node of ours has.
        outputs = [tensors[index] for index in abi.read_array(params.outputs) if index in tensors]
        self.outputs = [t for t in outputs if t.data is None or t.index in subgraph.outputs]
        self._indices = np.array([t.index for t in (*self.watched, *self.outputs)], INT64)
        self.slot = records(SLOT)
        self.slot["tensors"] = self._indices.ctypes.data
        self.slot["watched_count"], self.slot["output_count"] = len(self.watched), len(self.outputs)
        self._programs: dict[int, Program] = {}  # by address, the oldest first
        self._history, self._plans_made = History(), 0
        subgraph.partitions.append(weakref.ref(self))

    def __str__(self) -> str:
        return f"{len(self.sources)} nodes, from {self.sources[0]} to {self.sources[-1]}"

    @property
    def has_run(self) -> bool:
        return any(program.record["has_run"] for program in self._programs.values())

    @property
    def program(self) -> Program | None:
        """The one for the latest shapes."""
        return self._programs.get(self.slot["program"].item())

    def report(self) -> PartitionReport:
        sources, program = self.subgraph.sources, self.program
        steps, arena_bytes = (
            (fused_steps(program, sources), program.arena_bytes) if program else ((), 0)
        )
        return PartitionReport(self.subgraph.number, tuple(self.sources), steps, arena_bytes)

    def answer(self, context: abi.Context, need: int) -> None:
        if need == NEED_PLAN:
            with collector.paused_for(context.tensors_size):
                self._add_program(context)
        elif need == NEED_ROOM and self.program:
            self.program.make_room()
        else:
            self._explain(context)

    def _explain(self, context: abi.Context) -> None:
        for tensor in (*self.inputs, *self.outputs):
            raw = context.tensors[tensor.index]
            data = view_data(raw, tensor.dtype, tuple(abi.read_array(raw.dims)))
            if data is None or (data.size and data.nbytes != raw.bytes):
                raise Unsupported(f"tensor {tensor.name!r} has no memory to match its shape")
        raise RuntimeError("a plan does not hold for the shapes that it was made on")

    def _add_program(self, context: abi.Context) -> None:
        kept = list(self._programs.values())[1 - _KEPT_PROGRAMS :]
        if self._plans_made == 1 and not kept[0].record["has_run"]:
            kept, self._history = [], History()  # those shapes were a mere placeholder
        subgraph = self.subgraph
        program = Program(self._plan(context), subgraph.workspace, subgraph.lasting, subgraph.timed)
        self._programs = {each.address: each for each in (*kept, program)}
        self._plans_made += 1
        for earlier, later in itertools.pairwise(self._programs.values()):
            earlier.record["next"] = later.address
        self.slot["programs"], self.slot["program"] = next(iter(self._programs)), program.address
        if subgraph.partitions[-1]() is self:
            subgraph.on_plan()

    def _plan(self, context: abi.Context) -> Plan:
        (nodes, copies), algebra = copy_nodes(self.nodes), Algebra()
        for tensor in self.inputs:
            raw, value = context.tensors[tensor.index], None
            shape = tuple(abi.read_array(raw.dims))
            if tensor in self.watched and (value := view_data(raw, tensor.dtype, shape)) is None:
                raise Unsupported(f"tensor {tensor.name!r} decides a shape, but has no value")
            self._history.describe(algebra, copies[tensor], shape, value)
        inputs, outputs = ([copies[t] for t in group] for group in (self.inputs, self.outputs))
        target = self.subgraph.target
        run = functools.partial(evaluate, target=target)
        with contextlib.closing(algebra):
            return plan_partition(
                nodes, inputs, outputs, algebra, target, run, self.subgraph.model.allowance
            )
