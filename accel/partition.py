"""A delegated partition: its plans, and its outputs' shapes in the runtime."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from . import abi
from .graph.builder import copy_nodes, needed_values
from .graph.scheduler import schedule_partition
from .ops.model import Node, Shape, Tensor, Unsupported
from .ops.tiers import Target
from .pool import Pool, records
from .program import Program, evaluate
from .reader import view_data
from .structs import SLOT

# Plans for earlier shapes are kept within these limits, for models whose shapes alternate.
_KEPT_PLANS, _KEPT_BYTES = 32, 32 << 20


@dataclass
class Subgraph:
    """What the partitions of one subgraph share."""

    nodes: dict[int, Node]
    outputs: set[int]
    target: Target
    pool: Pool


@dataclass
class Plan:
    program: Program
    output_shapes: list[Shape]


class Partition:
    def __init__(self, subgraph: Subgraph, params: abi.DelegateParams) -> None:
        self.subgraph = subgraph
        self.nodes = [subgraph.nodes[index] for index in abi.read_array(params.nodes)]
        tensors = {t.index: t for node in self.nodes for t in (*node.inputs, *node.outputs)}
        inputs = [tensors[index] for index in abi.read_array(params.inputs) if index in tensors]
        self.inputs = [tensor for tensor in inputs if tensor.data is None]
        self.watched = [t for t in needed_values(self.nodes).intersection(self.inputs)]
        # Our other partitions have the folded constants already, and no runtime node reads one.
        outputs = [tensors[index] for index in abi.read_array(params.outputs)]
        self.outputs = [t for t in outputs if t.data is None or t.index in subgraph.outputs]
        self.slot = records(SLOT)
        self._plans: dict[object, Plan] = {}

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
        if plan is None:
            self._forget_old_plans()
            plan = self._make_plan(shapes, values)
        self._plans[key] = plan
        for tensor, shape in zip(self.outputs, plan.output_shapes):
            abi.resize_tensor(context, tensor.index, shape)
        self.slot["program"] = plan.program.record.ctypes.data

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
        program = Program(schedule, target, self.subgraph.pool, watched)
        return Plan(program, [tensor.shape for tensor in outputs])
