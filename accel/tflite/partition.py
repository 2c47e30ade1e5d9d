"""A delegated partition: its plans, and its outputs' shapes in the runtime."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

from ..graph.builder import copy_nodes, needed_values
from ..graph.scheduler import schedule_partition
from ..ops.core.model import Node, Shape, Tensor, Unsupported
from ..ops.core.tiers import Target
from ..report import DeclinedNode, FusedStep, PartitionReport, SourceNode
from ..runtime.linker import Program, evaluate
from ..runtime.pool import Pool, records
from ..runtime.structs import SLOT
from . import abi
from .describe import fused_step
from .reader import view_data

# Plans for earlier shapes are kept within these limits, for models whose shapes alternate.
_KEPT_PLANS, _KEPT_BYTES = 32, 32 << 20


@dataclass
class Subgraph:
    """What the partitions of one subgraph share."""

    number: int
    nodes: dict[int, Node]  # the claimed ones
    sources: dict[int, SourceNode]
    declined: list[DeclinedNode]
    outputs: set[int]
    target: Target
    pool: Pool
    timed: bool
    on_plan: Callable[[], None]  # called when the last partition has a new plan
    partitions: list[weakref.ref[Partition]] = field(default_factory=list)  # the runtime owns them


@dataclass
class Plan:
    program: Program
    output_shapes: list[Shape]
    steps: tuple[FusedStep, ...]
    arena_bytes: int


class Partition:
    def __init__(self, subgraph: Subgraph, params: abi.DelegateParams) -> None:
        self.subgraph = subgraph
        self.nodes = [subgraph.nodes[index] for index in abi.read_array(params.nodes)]
        tensors = {t.index: t for node in self.nodes for t in (*node.inputs, *node.outputs)}
        inputs = [tensors[index] for index in abi.read_array(params.inputs) if index in tensors]
        self.inputs = [tensor for tensor in inputs if tensor.data is None]
        self.watched = list(needed_values(self.nodes).intersection(self.inputs))
        # Our other partitions have the folded constants already, and no runtime node reads one.
        outputs = [tensors[index] for index in abi.read_array(params.outputs)]
        self.outputs = [t for t in outputs if t.data is None or t.index in subgraph.outputs]
        self.slot = records(SLOT)
        self._plans: dict[object, Plan] = {}
        self.plan: Plan | None = None
        subgraph.partitions.append(weakref.ref(self))

    def __str__(self) -> str:
        return f"{len(self.nodes)} nodes, from {self.nodes[0]} to {self.nodes[-1]}"

    def report(self) -> PartitionReport:
        nodes, plan = tuple(self.subgraph.sources[node.index] for node in self.nodes), self.plan
        steps, arena_bytes = (plan.steps, plan.arena_bytes) if plan else ((), 0)
        return PartitionReport(self.subgraph.number, nodes, steps, arena_bytes)

    def prepare(self, context: abi.Context) -> None:
        """Called several times for each allocation, and at times in the middle of an invoke."""
        self.slot["program"] = 0
        fixed = (abi.READ_ONLY, abi.PERSISTENT_READ_ONLY)
        if all(context.tensors[tensor.index].allocation_type in fixed for tensor in self.watched):
            self._adopt_plan(context)
            return
        # The shapes depend on data, so planning waits for `invoke`.
        for tensor in self.outputs:
            raw = context.tensors[tensor.index]
            if raw.allocation_type != abi.DYNAMIC:
                raw.allocation_type, raw.data = abi.DYNAMIC, None

    def replan(self, context: abi.Context) -> None:
        """The executor found no plan, or tensors that are not the ones that it was made for."""
        self.slot["program"] = 0
        self._adopt_plan(context)
        for tensor in (*self.inputs, *self.outputs):
            raw = context.tensors[tensor.index]
            data = view_data(raw, tensor.dtype, tuple(abi.read_array(raw.dims)))
            if data is None or (data.size and data.nbytes != raw.bytes):
                self.slot["program"] = 0
                raise Unsupported(f"tensor {tensor.name!r} has no memory to match its shape")

    def _adopt_plan(self, context: abi.Context) -> None:
        shapes = {t: tuple(abi.read_array(context.tensors[t.index].dims)) for t in self.inputs}
        values = {}
        for tensor in self.watched:
            value = view_data(context.tensors[tensor.index], tensor.dtype, shapes[tensor])
            if value is None:
                raise Unsupported(f"tensor {tensor.name!r} decides a shape, but has no value")
            values[tensor] = value.copy()
        key = (*shapes.values(), *(value.tobytes() for value in values.values()))
        plan = self._plans.pop(key, None)
        is_new = plan is None
        if plan is None:
            self.plan = None
            self._forget_old_plans()
            plan = self._make_plan(shapes, values)
        self.plan = self._plans[key] = plan
        for tensor, shape in zip(self.outputs, plan.output_shapes):
            abi.resize_tensor(context, tensor.index, shape)
        self.slot["program"] = plan.program.record.ctypes.data
        if is_new and self.subgraph.partitions[-1]() is self:
            self.subgraph.on_plan()

    def _forget_old_plans(self) -> None:
        plans = self._plans
        while (
            len(plans) >= _KEPT_PLANS or sum(p.program.nbytes for p in plans.values()) > _KEPT_BYTES
        ):
            del plans[next(iter(plans))]

    def _make_plan(self, shapes: dict[Tensor, Shape], values: dict) -> Plan:
        nodes, copies = copy_nodes(self.nodes)
        for tensor, shape in shapes.items():
            copies[tensor].shape, copies[tensor].data = shape, values.get(tensor)
        inputs, outputs, watched = (
            [copies[tensor] for tensor in group]
            for group in (self.inputs, self.outputs, self.watched)
        )
        target = self.subgraph.target
        run = functools.partial(evaluate, target=target)
        schedule = schedule_partition(nodes, inputs, outputs, target, run)
        program = Program(schedule, target, self.subgraph.pool, watched, self.subgraph.timed)
        steps = tuple(
            fused_step(stage, variants, self.subgraph.sources)
            for stage, variants in zip(schedule.stages, program.variants)
        )
        return Plan(program, [tensor.shape for tensor in outputs], steps, schedule.arena_bytes)
