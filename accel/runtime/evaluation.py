"""Run a node whose inputs are known, in the same kernels that a model would use."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from ..graph.pipeline import lower, plan_steps
from ..graph.plan.assembler import Assembler
from ..graph.plan.format import Plan
from ..jit.loader import fill_cache
from ..ops.core.algebra import Algebra
from ..ops.core.buffers import Array, allocate
from ..ops.core.node import Node
from ..ops.target.tiers import Target
from .linker import Program
from .workspace import Workspace


def evaluate(node: Node, target: Target, host: Target) -> list[Array] | None:
    """Run a node on the `host`, and return its outputs, or None if a kernel fails.

    If `target` is another machine, the node's kernels are compiled for it too, in case it must plan
    for itself.
    """
    if target != host:
        fill_cache([*_plan(node, target).kernels])
    values = [allocate(int(tensor.nbytes)).view(tensor.dtype) for tensor in node.outputs]
    program = Program(_plan(node, host), Workspace(host._replace(threads=1)), persistent={})
    return values if program.run(values) else None


def _plan(node: Node, target: Target) -> Plan:
    target = target._replace(threads=1, fuse=False)
    outputs = [tensor.like(tensor.shape) for tensor in node.outputs]
    steps = lower(replace(node, outputs=outputs), target)
    with contextlib.closing(Algebra()) as algebra:
        return plan_steps(Assembler(algebra, target.tier), steps, [], outputs, target)
