"""From a partition's nodes to a plan."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from ..ops.core.algebra import Algebra
from ..ops.core.errors import Unsupported
from ..ops.core.model import Node, Tensor
from ..ops.core.registry import operator_of
from ..ops.core.step import Step
from ..ops.core.tiers import Target
from ..ops.steps.move import Move
from ..ops.steps.weighted import pack_channels
from .assembler import Assembler
from .attention import join_attention
from .bands import Chain, find_chains
from .expressions import fuse_expressions
from .folding import Allowance, Evaluate, fold
from .fusion import fuse
from .inference import infer_shapes, needed_values, require_within_limits
from .memory import guard_overreads, hold_readers, place
from .patterns import prune, rewrite
from .plan import Plan
from .rewrites import REWRITES
from .segments import segments
from .splitting import rectangles, worth_sharing
from .strides import use_strides
from .tabulation import tabulate


def plan_partition(
    nodes: list[Node],
    inputs: list[Tensor],
    outputs: list[Tensor],
    algebra: Algebra,
    target: Target,
    evaluate: Evaluate,
    allowance: Allowance,
) -> Plan:
    """Infer, rewrite, lower and schedule. It changes the nodes' tensors, but for constants.

    `evaluate` runs on the machine that plans, which need not be the target.
    """
    assembler, needed = Assembler(algebra, target.tier), needed_values(nodes)
    for tensor in inputs:
        require_within_limits(tensor, tensor.shape)
        assembler.add_input(tensor)
    for node in nodes:
        if node.output.data is None:
            with _Blaming(node):
                infer_shapes(node)
                fold(node, evaluate, allowance, needed=not needed.isdisjoint(node.outputs))
    nodes = prune(nodes, outputs)
    if target.fuse:
        nodes = [n for part in segments(nodes, outputs) for n in _rewritten(*part, evaluate)]
    steps = [step for node in nodes for step in lower(node, target)]
    results = [replace(t, data=None, sizes=None) if t.is_known else t for t in outputs]
    steps += [Move(known, result) for known, result in zip(outputs, results) if known.is_known]
    return plan_steps(assembler, steps, [t for t in inputs if not t.is_known], results, target)


def _rewritten(nodes: list[Node], outputs: list[Tensor], evaluate: Evaluate) -> list[Node]:
    nodes = use_strides(rewrite(nodes, REWRITES), outputs)
    return fuse_expressions(tabulate(nodes, outputs, evaluate), outputs)


class _Blaming(NamedTuple):
    """Names the node in an error. It is no generator, for the sake of very long graphs."""

    node: Node

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, Unsupported):
            raise Unsupported(f"{self.node} cannot run: {error}") from None
        if isinstance(error, MemoryError):
            raise MemoryError(f"{self.node} is out of memory: {error}") from None


def lower(node: Node, target: Target) -> list[Step]:
    if not any(tensor.size for tensor in node.outputs):
        return []
    with _Blaming(node):
        steps = operator_of(node).lower(node, target)
    for step in steps:
        step.nodes = [*node.absorbed, node.index]
    return steps


def plan_steps(
    assembler: Assembler,
    steps: list[Step],
    inputs: list[Tensor],
    outputs: list[Tensor],
    target: Target,
) -> Plan:
    """`inputs` and `outputs` are the runtime's. The assembler has the inputs already."""
    aliases, external = assembler.aliases, {*inputs, *outputs}
    steps = [step for step in steps if step.rows and step.columns]
    if target.fuse:
        hold_readers(steps)
        steps = aliases.elide_moves(fuse(steps, outputs), external)
    pack_channels(steps, target.tier)
    steps = guard_overreads(steps, aliases, external)
    units: list[Step | Chain] = [*steps]
    if target.fuse:
        steps = join_attention(steps, aliases, external, target)
        units = find_chains(steps, aliases, external, target)
    groups = [unit.steps if isinstance(unit, Chain) else [unit] for unit in units]

    def in_arena(group: list[Step]) -> list[Tensor]:
        banded = {step.output for step in group[:-1]}
        touched = [t for step in group for t in (*step.reads(), *step.outputs) if t not in banded]
        owners = dict.fromkeys([aliases.resolve(tensor)[0] for tensor in touched])
        return [t for t in owners if not (t.is_known or t.lasting or t in external)]

    for tensor in outputs:
        assembler.add_output(tensor)
    assembler.set_arena(*place([in_arena(group) for group in groups]))
    for unit, group in zip(units, groups):
        tasks = unit.rectangles() if isinstance(unit, Chain) else rectangles(unit, target.threads)
        assembler.add_stage(unit, group, tasks, worth_sharing(group) if len(tasks) > 1 else 0)
    return assembler.finish()
