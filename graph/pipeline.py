"""The compiler's pipeline, from a partition's nodes to a plan. `PASSES` lists it in order.

Node passes rewrite a `Graph`. Lowering turns its nodes into steps. Step passes fuse and arrange
those in a `Schedule`, which is then assembled into a plan. The body of a loop or a branch goes
through the same passes by itself. `ir/inspection.py` can verify or print the result of each pass.
"""

from __future__ import annotations

import enum
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

from ..ops.compute.step import Step
from ..ops.core.algebra import Algebra
from ..ops.core.node import Node
from ..ops.core.tensor import Tensor
from ..ops.target.tiers import Target
from .analysis.folding import Evaluate, FoldingBudget
from .analysis.shapes import require_within_limits
from .control_flow import CONTROLS
from .ir.graph import Graph
from .ir.inspection import Inspector
from .ir.schedule import Schedule
from .memory.aliases import elide_moves, order_updates, update_in_place
from .memory.channels import nest_channels
from .memory.overreads import pad_overread_inputs
from .passes.byte_signs import change_signs
from .passes.context import Context
from .passes.elementwise_fusion import fuse_expressions
from .passes.expansion import expand
from .passes.lowering import lower, lower_graph, store_results
from .passes.lut import tabulate
from .passes.precision import reduce_precision
from .passes.rewrites import apply_rewrites
from .passes.segments import segments
from .passes.silu import fuse_silu
from .passes.sparsity import mark_rectified
from .passes.views import use_strides
from .plan.assembler import Assembler
from .plan.choices import UNTUNED, Choices
from .plan.format import Plan
from .plan.stages import assemble
from .schedule.attention import join_attention
from .schedule.depth_first import tile_depth_first
from .schedule.epilogue_fusion import fuse_epilogues
from .schedule.loops import loop_bodies
from .schedule.prefetching import assign_prefetches
from .schedule.preparation import drop_empty_steps, pack_weights
from .schedule.state import settle_state

__all__ = ["PASSES", "PASS_NAMES", "lower", "plan_partition", "plan_steps"]


class When(enum.Flag):
    """The conditions that must all hold for a pass to run."""

    ALWAYS = 0
    FUSING = enum.auto()  # The user has not turned fusion off.
    TOP_LEVEL = enum.auto()  # The graph is not the body of a loop or a branch.
    REDUCED_FLOATS = enum.auto()  # The user allows 16-bit floats, and the tier has them.
    BYTE_DOT = enum.auto()  # The tier multiplies bytes without widening them.
    DEPTH_FIRST = enum.auto()  # Tuning has not turned depth-first groups off.


class NodePass(NamedTuple):
    name: str
    run: Callable[[Graph, Context], None]
    when: When = When.ALWAYS
    # A pass that may move a read later runs on each of the graph's `segments` by itself.
    per_segment: bool = False


class Lowering(NamedTuple):
    name: str
    run: Callable[[Graph, Context, Callable[[Graph], list[Step]]], list[Step]]


class StepPass(NamedTuple):
    name: str
    run: Callable[[Schedule], None]
    when: When = When.ALWAYS


_LOWERING = Lowering("lower", lower_graph)

PASSES = (
    # Infer shapes, fold constants, and expand LSTMs and control flow, bodies and all.
    NodePass("expand", functools.partial(expand, controls=CONTROLS), When.TOP_LEVEL),
    NodePass("prune", lambda graph, _: graph.prune()),
    # Fuse nodes.
    NodePass("rewrites", apply_rewrites, When.FUSING, per_segment=True),
    NodePass("views", use_strides, When.FUSING, per_segment=True),
    NodePass("silu", fuse_silu, When.FUSING, per_segment=True),
    NodePass("lut", tabulate, When.FUSING, per_segment=True),
    NodePass("elementwise-fusion", fuse_expressions, When.FUSING, per_segment=True),
    # Choose types. A loop stays in float32, since its rounding errors would grow as it iterates.
    NodePass("precision", reduce_precision, When.TOP_LEVEL | When.REDUCED_FLOATS),
    NodePass("byte-signs", change_signs, When.TOP_LEVEL | When.FUSING | When.BYTE_DOT),
    NodePass("sparsity", mark_rectified, When.FUSING),
    # Each operator chooses its algorithm and kernels here.
    _LOWERING,
    StepPass("drop-empty", drop_empty_steps),
    # Fuse steps, and replace copies by aliases.
    StepPass("order-updates", order_updates, When.FUSING),
    StepPass("epilogue-fusion", fuse_epilogues, When.FUSING),
    StepPass("elide-moves", elide_moves, When.FUSING),
    StepPass("nest-channels", nest_channels, When.FUSING),
    StepPass("update-in-place", update_in_place, When.FUSING),
    # Get the operands ready for the kernels.
    StepPass("pack-weights", pack_weights),
    StepPass("overreads", pad_overread_inputs),
    # Tile across steps, so that the tensors between them stay in cache.
    StepPass("attention", join_attention, When.FUSING),
    StepPass("depth-first", tile_depth_first, When.FUSING | When.DEPTH_FIRST),
    StepPass("prefetch", assign_prefetches),
    # Store new state. Whether that can be done in place depends on the steps' final order.
    StepPass("state", settle_state),
)
PASS_NAMES = tuple(entry.name for entry in PASSES)


def plan_partition(
    nodes: list[Node],
    inputs: list[Tensor],
    outputs: list[Tensor],
    algebra: Algebra,
    target: Target,
    evaluate: Evaluate,
    budget: FoldingBudget,
    choices: Choices = UNTUNED,
) -> Plan:
    """Run the whole pipeline. It changes the nodes' tensors, except for the constants.

    `evaluate` runs kernels on the machine that plans, which need not be the target.
    """
    assembler = Assembler(algebra, target.tier)
    inspector = Inspector.from_environment(PASS_NAMES)
    for tensor in inputs:
        require_within_limits(tensor, tensor.shape)
        assembler.add_input(tensor)
    target = target._replace(depth_first=choices.depth_first)
    context = Context(target, evaluate, budget, dict(choices.algorithms))
    steps = _run_node_passes(Graph(nodes, outputs, inputs), context, inspector)
    stores, results = store_results(outputs, context.updates)
    run_time_inputs = [tensor for tensor in inputs if not tensor.is_known]
    return plan_steps(assembler, steps + stores, run_time_inputs, results, target, inspector)


def plan_steps(
    assembler: Assembler,
    steps: list[Step],
    inputs: list[Tensor],
    outputs: list[Tensor],
    target: Target,
    inspector: Inspector | None = None,
) -> Plan:
    """Run the step passes, and assemble the result.

    The runtime owns the `inputs` and `outputs`. The assembler must already have the inputs.
    """
    external = {*inputs, *outputs}
    schedule = Schedule(
        steps, target, assembler.aliases, inputs, outputs, external=external, without_slack=external
    )
    _run_step_passes(schedule, inspector or Inspector.from_environment(), in_loop=False)
    return assemble(assembler, schedule)


def _run_node_passes(graph: Graph, context: Context, inspector: Inspector) -> list[Step]:
    """Run the node passes, and return the steps that the graph then lowers to."""
    satisfied = _conditions(context.target, context.in_loop)
    chosen = [entry for entry in PASSES if isinstance(entry, NodePass) and entry.when in satisfied]
    # Consecutive per-segment passes share one cut of the graph, which is then joined again.
    for per_segment, passes in itertools.groupby(chosen, lambda entry: entry.per_segment):
        parts = segments(graph) if per_segment else [graph]
        for part, entry in itertools.product(parts, passes):
            entry.run(part, context)
            inspector.after(entry.name, part, context.in_loop)
        if len(parts) > 1:
            graph.reset([node for part in parts for node in part.nodes], graph.outputs)

    def lower_body(body: Graph) -> list[Step]:
        inner = Context(
            context.target, context.evaluate, context.budget, context.algorithms, in_loop=True
        )
        return _run_node_passes(body, inner, inspector)

    return _LOWERING.run(graph, context, lower_body)


def _run_step_passes(schedule: Schedule, inspector: Inspector, in_loop: bool) -> None:
    """Run the step passes on the schedule, and then on the body of each of its loops."""
    inspector.after(_LOWERING.name, schedule, in_loop)
    satisfied = _conditions(schedule.target, in_loop)
    for entry in PASSES:
        if isinstance(entry, StepPass) and entry.when in satisfied:
            entry.run(schedule)
            inspector.after(entry.name, schedule, in_loop)
    for loop, body in loop_bodies(schedule):
        _run_step_passes(body, inspector, in_loop=True)
        loop.steps = body.steps


def _conditions(target: Target, in_loop: bool) -> When:
    """Return the set of conditions that hold."""
    facts = {
        When.FUSING: target.fuse,
        When.TOP_LEVEL: not in_loop,
        When.REDUCED_FLOATS: target.tier.reduced,
        When.BYTE_DOT: target.tier.bytes,
        When.DEPTH_FIRST: target.depth_first,
    }
    return When(sum(condition.value for condition, holds in facts.items() if holds))
