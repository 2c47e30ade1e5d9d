"""Fuse float nodes that work on each element, or along the last axis, into single expressions.

That covers any spelling of a normalization, an activation or a gate, with no pattern for each. A
group of nodes grows until a node outside it reads one of its results. Each group then becomes one
kernel, which computes a row at a time.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from ...ops.builtins import operator_of
from ...ops.builtins.reduction import reduces_rows
from ...ops.compute.elementwise.step import Formula
from ...ops.compute.expression.call import MAX_SOURCES, MAX_TARGETS, REDUCTIONS, Term, Variation
from ...ops.compute.expression.step import Expression
from ...ops.core.algebra import Size
from ...ops.core.broadcasting import lined_up
from ...ops.core.elements import FLOAT32, limits
from ...ops.core.node import Node
from ...ops.core.sizes import fixed_or, is_one, provably
from ...ops.core.tensor import Tensor
from ...ops.registry.operator import Internal
from ...ops.registry.traits import Trait
from ..ir.graph import Graph
from .context import Context
from .views import copying, is_reshape

EXPRESSION = Internal(
    "EXPRESSION",
    lambda node, target: [node.options.expression.step(node.inputs, node.outputs, target.tier)],
)
# The next three limits are estimates. `_MAX_NODES` bounds a kernel's size and its compile time.
_MAX_NODES = 40
# Shorter rows would waste lanes. Longer ones would outgrow the cache, and leave threads idle.
_WIDTHS = range(8, 1 << 14)
# Each loop over a row recomputes its terms, so no reduction joins a group with a term this costly.
_MAX_REPEATED_CYCLES = 6
_RESHAPE = Formula("copy", {}, cycles=0)
_LARGEST_FLOAT = limits(FLOAT32)[1]


class _Member(NamedTuple):
    """A node, as a part of an expression over `size` elements in rows of `width`."""

    node: Node
    formula: Formula
    operands: list[tuple[Tensor, Variation]]
    variation: Variation  # The node's result varies in this way.
    size: Size
    width: Size | None  # The width is None if the node does not depend on where rows end.


@dataclass(eq=False)
class _Group:
    """Nodes that will become one expression. Only an open group can take more."""

    size: Size
    width: Size | None
    members: list[_Member] = field(default_factory=list)
    is_open: bool = True

    def suits(self, member: _Member, width: Size | None) -> bool:
        """Whether the member can join the group, in an expression with rows of `width`."""
        if not (self.is_open and provably(self.size == member.size)):
            return False
        if member.formula.function in REDUCTIONS.values():
            costs = (m.formula.cycles for m in self.members if m.variation is Variation.EACH)
            if max(costs, default=0) >= _MAX_REPEATED_CYCLES:
                return False
        return self.width is None or width is None or provably(self.width == width)


# This maps each result so far to the group that computes it, and to how it varies there.
_Grouped = dict[Tensor, tuple[_Group, Variation]]


def fuse_expressions(graph: Graph, context: Context) -> None:
    """Collect the nodes into groups, and replace each group of several by an EXPRESSION node."""
    if not any(node.output.dtype == FLOAT32 for node in graph.nodes):
        return
    grouped: _Grouped = {}
    for node in graph.nodes:
        if member := _member(node, grouped):
            _add_member(member, grouped)
            continue
        # The groups that the node reads must run before it, and so can grow no further.
        for tensor in node.inputs:
            if tensor in grouped:
                group, _ = grouped[tensor]
                group.is_open = False

    places = {node: place for place, node in enumerate(graph.nodes)}
    replacements: dict[Node, list[Node]] = {}
    for group in dict.fromkeys(group for group, _ in grouped.values() if len(group.members) > 1):
        _fuse(sorted(group.members, key=lambda m: places[m.node]), group, graph, replacements)
    graph.replace(replacements)


def _add_member(member: _Member, grouped: _Grouped) -> None:
    """Make one group of the member and of those groups that it reads and can join."""
    # Each read is a group, and whether the member takes that group's result as it is computed.
    reads = []
    for tensor, wanted in member.operands:
        if tensor in grouped:
            group, computed = grouped[tensor]
            reads.append((group, computed is wanted))
    joined: list[_Group] = []
    width = member.width
    for group, varies_alike in reads:
        if varies_alike and group.suits(member, width):
            width = group.width if width is None else width
            if group not in joined:
                joined.append(group)
    if sum(len(group.members) for group in joined) >= _MAX_NODES:
        joined, width = [], member.width
    # Any other read goes through memory, so that group must run first and can grow no further.
    for group, varies_alike in reads:
        if not (varies_alike and group in joined):
            group.is_open = False
    joined = [group for group in joined if group.is_open]
    if joined or member.formula is not _RESHAPE:  # A reshape alone starts no group.
        members = [*(m for group in joined for m in group.members), member]
        merged = _Group(member.size, width, members)
        grouped.update((m.node.output, (merged, m.variation)) for m in members)


def _member(node: Node, grouped: _Grouped) -> _Member | None:
    """Describe the node as a part of an expression, or return None if it cannot be one."""
    source, output = node.inputs[0], node.output
    if output.dtype != FLOAT32 or source.dtype != FLOAT32 or not output.size:
        return None
    operator = operator_of(node)
    if node.name in REDUCTIONS:
        if not (source.size and reduces_rows(node) and _is_width(source.shape[-1])):
            return None
        formula, operands = Formula(REDUCTIONS[node.name], {}), [(source, Variation.EACH)]
        return _Member(node, formula, operands, Variation.ROW, source.size, source.shape[-1])
    if is_reshape(node):
        formula, tensors = _RESHAPE, [source]
    elif Trait.HAS_FORMULA in operator.traits and Trait.REJECTS_SOME_FLOATS not in operator.traits:
        formula, tensors = operator.formula(node), operator.operands(node)
    else:
        return None
    if any(tensor.dtype != FLOAT32 for tensor in tensors):
        return None

    # Arithmetic on a group's row sums or means, as on a variance, has one value for each row too.
    full = [tensor for tensor in tensors if provably(tensor.size == output.size)]
    scalars = [tensor for tensor in tensors if is_one(tensor.size)]
    if all(tensor in full or tensor in scalars for tensor in tensors):
        for group, variation in (grouped[tensor] for tensor in full if tensor in grouped):
            if variation is Variation.ROW and group.is_open:
                operands = [(t, variation if t in full else Variation.ALL) for t in tensors]
                return _Member(node, formula, operands, variation, group.size, group.width)
    operands = []
    for tensor in tensors:
        broadcast = _variation(tensor, output, grouped)
        if broadcast is None:
            return None
        operands.append((tensor, broadcast))
    has_rows = any(variation in (Variation.ROW, Variation.COLUMN) for _, variation in operands)
    width = output.shape[-1] if has_rows else None
    return _Member(node, formula, operands, Variation.EACH, output.size, width)


def _is_width(size: Size) -> bool:
    """Whether an expression may have rows of this length. A variable length always passes."""
    return fixed_or(size, _WIDTHS.start) in _WIDTHS


def _variation(operand: Tensor, output: Tensor, grouped: _Grouped) -> Variation | None:
    """Return how an operand is broadcast over the output, if an expression can read it so."""
    if provably(operand.size == output.size):
        return Variation.EACH
    *outer_are_one, last_is_one = map(is_one, lined_up(operand.shape, output.shape))
    is_reduced = operand in grouped and grouped[operand][1] is Variation.ROW
    if _is_width(output.shape[-1]):
        by_row = last_is_one and provably(operand.size * output.shape[-1] == output.size)
        # With a single row, a lone value counts as a scalar unless it comes from a reduction.
        if by_row and (is_reduced or not is_one(operand.size)):
            return Variation.ROW
        if all(outer_are_one) and not last_is_one:
            return Variation.COLUMN
    return Variation.ALL if is_one(operand.size) else None


def _fuse(
    members: list[_Member], group: _Group, graph: Graph, replacements: dict[Node, list[Node]]
) -> None:
    """Replace the members by one expression, in the last one's place, and reshapes of its results.

    A group that has too many inputs or outputs for one kernel is cut in half.
    """
    # A single node with clamps after it gains nothing, since its epilogue takes those anyway.
    if sum(member.formula.function not in ("copy", "clamp") for member in members) < 2:
        return
    nodes = [member.node for member in members]

    def is_used_outside(tensor: Tensor) -> bool:
        return graph.is_output(tensor) or any(node not in nodes for node in graph.consumers(tensor))

    escaping = [member for member in members if is_used_outside(member.node.output)]
    roots: dict[Tensor, Tensor] = {}  # A reshape's root is the tensor before all the reshapes.
    for member in members:
        if member.formula is _RESHAPE:
            source = member.node.inputs[0]
            roots[member.node.output] = roots.get(source, source)
    computed = {member.node.output for member in members if member.formula is not _RESHAPE}
    results = dict.fromkeys(roots.get(m.node.output, m.node.output) for m in escaping)
    outputs = [tensor for tensor in results if tensor in computed]
    inputs, expression = _expression(members, outputs, group)
    if len(inputs) > MAX_SOURCES or len(outputs) > MAX_TARGETS:
        for half in members[: len(members) // 2], members[len(members) // 2 :]:
            _fuse(half, group, graph, replacements)
        return
    replacements.update((node, []) for node in nodes)
    replacements[nodes[-1]] = [EXPRESSION.replacing(nodes, inputs, outputs, expression=expression)]
    for node in (member.node for member in escaping if member.formula is _RESHAPE):
        replacements[nodes[-1]].append(copying([node], roots[node.output], node.output))


def _magnitude(function: str, operands: list[float]) -> float:
    """Return a bound on a result's magnitude before its clamp, given bounds on the operands'."""
    if function in ("tanh", "logistic"):
        return 1
    if function in ("add", "subtract"):
        return sum(operands)
    return math.prod(operands) if function == "multiply" else math.inf


def _expression(
    members: list[_Member], outputs: list[Tensor], group: _Group
) -> tuple[list[Tensor], Expression]:
    """Return the tensors that the members read, and the expression that they compute.

    Scalar constants go into a table and not into the code, so that models can share the kernel.
    """
    terms: list[Term] = []
    term_numbers: dict[tuple[Tensor, Variation], int] = {}
    sources: list[Tensor] = []
    numbers: list[float] = []
    magnitudes: dict[int, float] = {}  # Each is a bound on the term of that index, if one is known.

    def number(value: float) -> int:
        numbers.append(value)
        return len(numbers) - 1

    def term_of(tensor: Tensor, variation: Variation) -> int:
        if (tensor, variation) not in term_numbers:
            term_numbers[tensor, variation] = len(terms)
            if tensor.is_constant and tensor.size == 1:
                magnitudes[len(terms)] = abs(tensor.value.item())
                terms.append(Term("number", Variation.ALL, (number(tensor.value.item()),)))
            else:
                terms.append(Term("source", variation, (len(sources),)))
                sources.append(tensor)
        return term_numbers[tensor, variation]

    for member in members:
        node, formula, variation = member.node, member.formula, member.variation
        earlier = tuple(term_of(*operand) for operand in member.operands)
        if formula is _RESHAPE:
            term_numbers[node.output, variation] = earlier[0]
            continue
        arguments, bounds = formula.arguments, formula.bounds
        magnitude = _magnitude(formula.function, [magnitudes.get(at, math.inf) for at in earlier])
        if bounds == limits(FLOAT32) and magnitude <= _LARGEST_FLOAT:
            arguments, bounds = {}, None  # The result is finite, so its clamp would change nothing.
        magnitudes[len(terms)] = max(map(abs, bounds)) if bounds else magnitude
        parameters = tuple((name, number(value)) for name, value in arguments.items())
        term_numbers[node.output, variation] = len(terms)
        terms.append(Term(formula.function, variation, earlier, parameters))
    variations = {member.node.output: member.variation for member in members}
    results = tuple(term_numbers[tensor, variations[tensor]] for tensor in outputs)
    cycles = sum(member.formula.cycles for member in members if member.variation is Variation.EACH)
    return sources, Expression(tuple(terms), results, numbers, cycles, group.size, group.width)
