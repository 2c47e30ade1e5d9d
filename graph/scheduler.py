"""From a partition's nodes to stages of parallel tasks."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..ops.core.model import Node, Tensor, Unsupported
from ..ops.core.step import Call, Step
from ..ops.core.tiers import Target
from ..ops.steps.move import Move
from . import passes
from .bands import Chain, find_chains
from .builder import Evaluate, infer
from .fusion import fuse
from .memory import Aliases, guard_overreads, place
from .splitting import rectangles
from .uniform import hoist_uniform_channels

MAX_CALLS = 1 << 18  # for one stage; a layer on a 4K image takes some tens of thousands


@dataclass
class Stage:
    """Tasks that may run at once. The next stage starts when all of them are done."""

    steps: list[Step]
    tasks: list[list[Call]]


@dataclass
class Schedule:
    stages: list[Stage]
    external: list[Tensor]  # their addresses are given at each run
    aliases: Aliases
    offsets: dict[Tensor, int]  # in the arena
    arena_bytes: int
    scratch_bytes: int  # for each thread


@contextlib.contextmanager
def blaming(node: Node) -> Iterator[None]:
    try:
        yield
    except Unsupported as reason:
        raise Unsupported(f"{node} cannot run: {reason}") from None
    except MemoryError as error:
        raise MemoryError(f"{node} is out of memory: {error}") from None


def schedule_partition(
    nodes: list[Node],
    inputs: list[Tensor],
    outputs: list[Tensor],
    target: Target,
    evaluate: Evaluate,
) -> Schedule:
    """Infer, rewrite, lower and schedule. It changes the nodes and their tensors."""
    for node in nodes:
        if any(tensor.data is None for tensor in node.outputs):
            with blaming(node):
                infer(node, evaluate)
    nodes = passes.prune(nodes, outputs)
    if target.fuse:
        passes.absorb_borders(nodes)
        nodes = passes.tabulate(hoist_uniform_channels(nodes), outputs, evaluate)
    steps = [step for node in nodes for step in lower(node, target)]
    external = [tensor for tensor in inputs if tensor.data is None]
    for tensor in outputs:
        if tensor.data is not None:
            steps.append(Move(tensor, replace(tensor, data=None)))
            tensor = steps[-1].output
        external.append(tensor)
    return schedule_steps(fuse(steps, outputs) if target.fuse else steps, external, target)


def lower(node: Node, target: Target) -> list[Step]:
    if not any(tensor.size for tensor in node.outputs):
        return []
    with blaming(node):
        steps = passes.operator_of(node).lower(node, target)
    for step in steps:
        step.nodes = [*node.absorbed, node.index]
    return [step for step in steps if step.rows and step.columns]


def _stage(steps: list[Step], tasks: list[Iterator[Call]]) -> Stage:
    stage, left = Stage(steps, []), MAX_CALLS
    for task in tasks:
        stage.tasks.append(list(itertools.islice(task, left + 1)))
        left -= len(stage.tasks[-1])
        if left < 0:
            raise Unsupported(f"node {steps[0].nodes[-1]} takes over {MAX_CALLS} kernel calls")
    return stage


def schedule_steps(steps: list[Step], external: list[Tensor], target: Target) -> Schedule:
    aliases, outside = Aliases(), set(external)
    if target.fuse:
        steps = aliases.elide_moves(steps, outside)
    steps = guard_overreads(steps, aliases, outside)
    stages, uses, scratch = [], [], 0
    for unit in find_chains(steps, aliases, outside, target) if target.fuse else steps:
        if isinstance(unit, Chain):
            stage = _stage(unit.steps, unit.tasks())
        else:
            stage = _stage([unit], [unit.calls(*part) for part in rectangles(unit, target.threads)])
        touched = {tensor for step in stage.steps for tensor in (*step.reads(), step.output)}
        touched -= {step.output for step in stage.steps[:-1]}
        owners = {aliases.resolve(tensor)[0] for tensor in touched}
        uses.append({tensor for tensor in owners - outside if tensor.data is None})
        stages.append(stage)
        scratch = max(scratch, unit.scratch)
    return Schedule(stages, external, aliases, *place(uses), scratch)
