"""From a partition's nodes to a plan."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ..ops.builtins import operator_of, traits_of
from ..ops.compute.copy.move import Move
from ..ops.compute.copy.update import WriteBack
from ..ops.compute.step import Step
from ..ops.compute.weighted.step import pack_channels
from ..ops.core.algebra import Algebra
from ..ops.core.elements import BYTES, limits
from ..ops.core.errors import Unsupported
from ..ops.core.node import Node
from ..ops.core.tensor import Tensor
from ..ops.numerics.quantization import Activation
from ..ops.registry.scan import SCAN
from ..ops.registry.traits import Trait
from ..ops.target.tiers import Target
from .analysis.folding import Evaluate, FoldingBudget
from .analysis.shapes import needed_values, require_within_limits
from .control_flow import CONTROLS
from .ir.patterns import producers_of, prune, rewrite
from .memory.aliases import Aliases, hold_readers, is_ours
from .memory.arena import place
from .memory.overreads import guard_overreads
from .passes.byte_signs import change_signs
from .passes.elementwise_fusion import fuse_expressions
from .passes.expansion import Expander
from .passes.lut import tabulate
from .passes.precision import reduce_precision
from .passes.rewrites import REWRITES
from .passes.segments import segments
from .passes.silu import fuse_silu
from .passes.views import use_strides
from .plan.assembler import Assembler
from .plan.format import Plan
from .schedule.attention import join_attention
from .schedule.depth_first import DepthFirstGroup, tile_depth_first
from .schedule.epilogue_fusion import fuse
from .schedule.loops import Loop, lower_scan, steps_of
from .schedule.parallelize import rectangles, worth_sharing
from .schedule.state import settle_state


def plan_partition(
    nodes: list[Node],
    inputs: list[Tensor],
    outputs: list[Tensor],
    algebra: Algebra,
    target: Target,
    evaluate: Evaluate,
    budget: FoldingBudget,
) -> Plan:
    """Infer, rewrite, lower and schedule. It changes the nodes' tensors, but for constants.

    `evaluate` runs on the machine that plans, which need not be the target.
    """
    assembler, needed = Assembler(algebra, target.tier), needed_values(nodes)
    for tensor in inputs:
        require_within_limits(tensor, tensor.shape)
        assembler.add_input(tensor)
    expander = Expander(evaluate, budget, CONTROLS)
    for node in nodes:
        if not node.output.is_constant:
            with _Blaming(node):
                expander.add(node, needed=not needed.isdisjoint(node.outputs))
    updates = expander.updates
    steps = _steps(expander.nodes, [*outputs, *updates.values()], target, evaluate, reduces=True)
    results = [replace(t, content=None) if t.is_known else t for t in outputs]
    steps += [Move(known, result) for known, result in zip(outputs, results) if known.is_known]
    makers = producers_of(expander.nodes) if updates else {}
    for variable, value in updates.items():
        steps += _of(makers[value], [WriteBack(value, variable)])
    return plan_steps(assembler, steps, [t for t in inputs if not t.is_known], results, target)


def _steps(
    nodes: list[Node],
    outputs: list[Tensor],
    target: Target,
    evaluate: Evaluate,
    reduces: bool = False,
) -> list[Step]:
    """`reduces` is for all but a loop's body, whose rounding errors would grow with its turns."""
    nodes = prune(nodes, outputs)
    if target.fuse:
        nodes = [n for part in segments(nodes, outputs) for n in _rewritten(*part, evaluate)]
    targets: dict[Node, Target] = {}
    if reduces and target.tier.reduced:
        nodes, targets = reduce_precision(nodes, outputs, target)
    if reduces and target.fuse and target.tier.bytes:
        change_signs(nodes, outputs, target.tier.bytes.activation)
    lower_body, steps = functools.partial(_steps, target=target, evaluate=evaluate), []
    for node in nodes:
        node.output.note(is_rectified=target.fuse and _rectifies(node))
        if node.name == SCAN.name:
            steps += _of(
                node, [s for scan in node.options.scans for s in lower_scan(scan, lower_body)]
            )
        else:
            steps += lower(node, targets.get(node, target))
    return steps


def _rewritten(nodes: list[Node], outputs: list[Tensor], evaluate: Evaluate) -> list[Node]:
    nodes = fuse_silu(use_strides(rewrite(nodes, REWRITES), outputs), outputs)
    return fuse_expressions(tabulate(nodes, outputs, evaluate), outputs)


def _rectifies(node: Node) -> bool:
    """A converter may leave a quantized node's ReLU to the range of its output."""
    activation, output = getattr(node.options, "activation", None), node.output
    if activation is not None and output.dtype in BYTES:
        return bool(
            output.zero_point == limits(output.dtype)[0]
        ) and Trait.POOL_2D not in traits_of(node)
    return Trait.RECTIFIES in traits_of(node) or activation in (Activation.RELU, Activation.RELU6)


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
        return _of(node, operator_of(node).lower(node, target))


def _of(node: Node, steps: list[Step]) -> list[Step]:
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
    units = _arranged(steps, aliases, external, external, target)
    for tensor in outputs:
        assembler.add_output(tensor)
    assembler.set_arena(*place([*_arena_uses(units, aliases, external)]))
    for unit in units:
        _assemble(assembler, unit, target)
        assembler.summarize(steps_of(unit))
    return assembler.finish()


def _arranged(
    steps: list[Step], aliases: Aliases, external: set[Tensor], bare: set[Tensor], target: Target
) -> list[Step | DepthFirstGroup]:
    """The `external` tensors have their places. The `bare` ones have no slack after them."""
    steps = [step for step in steps if step.rows and step.columns]
    if target.fuse:
        hold_readers(steps)
        steps = aliases.elide_moves(fuse(steps, external), external)
    pack_channels(steps, target.tier)
    steps = guard_overreads(steps, aliases, bare)
    units: list[Step | DepthFirstGroup] = [*steps]
    if target.fuse:
        steps = join_attention(steps, aliases, external, target)
        units = tile_depth_first(steps, aliases, external, target)
    units = settle_state(units, aliases, external, bare)
    for loop in (unit for unit in units if isinstance(unit, Loop)):
        owners = {t: aliases.resolve(t)[0] for t in (*loop.inputs, *loop.outputs)}
        outside = {*owners, *owners.values(), *(window.inner for window in loop.windows)}
        exposed = [w.inner for w in loop.windows if (t := owners[w.outer]) in bare or t.is_known]
        loop.units = _arranged(loop.steps, aliases, outside, bare.union(exposed), target)
    return units


def _arena_uses(
    units: list[Step | DepthFirstGroup], aliases: Aliases, external: set[Tensor]
) -> Iterator[list[Tensor]]:
    """The tensors in the arena that each stage touches."""
    for unit in units:
        group = steps_of(unit)
        banded = {step.output for step in group[:-1]}
        touched = [t for step in group for t in (*step.reads(), *step.outputs) if t not in banded]
        owners = dict.fromkeys([aliases.resolve(tensor)[0] for tensor in touched])
        yield (used := [tensor for tensor in owners if is_ours(tensor, external)])
        if isinstance(unit, Loop):
            yield from _arena_uses(unit.units, aliases, external | {w.inner for w in unit.windows})
            yield used  # they must last until the next turn


def _assemble(assembler: Assembler, unit: Step | DepthFirstGroup, target: Target) -> None:
    if isinstance(unit, Loop):
        with assembler.looping(unit):
            for inner in unit.units:
                _assemble(assembler, inner, target)
        return
    group = steps_of(unit)
    tasks = (
        unit.rectangles() if isinstance(unit, DepthFirstGroup) else rectangles(unit, target.threads)
    )
    assembler.add_stage(unit, group, tasks, worth_sharing(group) if len(tasks) > 1 else 0)
