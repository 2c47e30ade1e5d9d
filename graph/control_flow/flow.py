"""Expand WHILE and IF. What shapes and constants decide is decided here, and the rest natively."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...ops.core.elements import BOOL, INT32
from ...ops.core.errors import Unsupported, require
from ...ops.core.node import Node
from ...ops.core.tensor import Tensor
from ...ops.registry.scan import Carried, Rows, Scan, Test
from ..ir.cloning import identity
from ..passes.expansion import Expander
from .counted import counted_loop
from .iteration import Iteration

_MOST_UNROLLED_NODES, _SETTLING_ITERATIONS = 1 << 16, 2


def expand_while(node: Node, expander: Expander) -> None:
    """A resize can spoil a loop that was claimed. Then turns are written out: the first few, if
    its shapes settle, and else all."""
    values, body = node.inputs, node.options.bodies[1]
    for number in range(_MOST_UNROLLED_NODES // (len(body.nodes) + 1) + 1):
        rest = replace(node, operands=[*values])
        if number <= _SETTLING_ITERATIONS and (results := _as_scan(rest, expander)):
            return _set_outputs(node, results, expander)
        decision = _condition_value(node, values, expander)
        require(decision.is_known, "its shapes change from one turn to the next")
        if not decision.value.item():
            return _set_outputs(node, values, expander)
        values = expander.inline(body, values)
    raise Unsupported("its shapes change from one turn to the next, and it has too many turns")


def _as_scan(node: Node, expander: Expander) -> list[Tensor] | None:
    attempt = expander.inner()
    try:
        iteration = Iteration(node)
        results = counted_loop(iteration, attempt) or _uncounted_loop(iteration, attempt)
    except Unsupported:
        if expander.is_trial:
            raise
        return None
    expander.append(*attempt.nodes)
    return results


def _uncounted_loop(iteration: Iteration, expander: Expander) -> list[Tensor]:
    node, inner = iteration.node, expander.inner()
    _require_persistent_shapes(node, expander)
    first_flag = _flag(node, _condition_value(node, node.inputs, expander), expander)
    inner.add_body(iteration.body)
    carried = [iteration.carried(position) for position in iteration.changing]
    next_flag = _flag(node, _condition_value(node, iteration.body.outputs, inner), inner)
    flags = Carried(first_flag, Tensor(INT32, (1,)), next_flag, Tensor(INT32, (1,)))
    scan = Scan(None, inner.nodes, [*carried, flags], test=Test(flags.last))
    expander.append(scan.as_node(node))
    return iteration.results(dict(zip(iteration.changing, scan.outputs)))


def _condition_value(node: Node, values: Sequence[Tensor], expander: Expander) -> Tensor:
    (decision,) = expander.inline(node.options.bodies[0], values, needed=True)
    require(decision.shape in ((), (1,)), "its condition is not one bool")
    return decision


def expand_if(node: Node, expander: Expander) -> None:
    condition, *values = node.inputs
    require(condition.dtype == BOOL and condition.size == 1, "its condition is not one bool")
    if condition.is_known:
        for body in node.options.bodies if expander.is_trial else ():  # a resize may choose either
            expander.inner().inline(body, values)
        taken = node.options.bodies[0 if condition.value.item() else 1]
        _set_outputs(node, expander.inline(taken, values), expander)
        return
    _require_persistent_shapes(node, expander)
    branches = expander.inner(), expander.inner()
    results = [inner.inline(body, values) for inner, body in zip(branches, node.options.bodies)]
    for output, one, other in zip(node.outputs, *results):
        require(one.shape == other.shape, "its branches give different shapes")
        output.shape = one.shape
    flag = _flag(node, condition, expander)
    first, second = (
        Scan(1, inner.nodes, written=[*map(Rows, node.outputs, rows)], test=Test(flag, wanted))
        for inner, rows, wanted in zip(branches, results, (True, False))
    )
    expander.append(first.as_node(node, second))


def _require_persistent_shapes(node: Node, expander: Expander) -> None:
    """If a resize made its shapes depend on the data, no plan could run it."""
    resizable = expander.is_trial and any(t.facts.is_resizable and t.rank for t in node.inputs)
    require(not resizable, "both its condition and its shapes are open until it runs")


def _flag(node: Node, decision: Tensor, expander: Expander) -> Tensor:
    flag = Tensor(INT32, decision.shape)
    expander.add(Node(node.index, "CAST", 1, [decision], [flag]))
    return flag


def _set_outputs(node: Node, results: Sequence[Tensor], expander: Expander) -> None:
    """The outputs are never known in advance, so that every plan sees them as the trial did."""
    for result, output in zip(results, node.outputs, strict=True):
        output.shape = result.shape
        expander.append(identity(node, result, output))


CONTROLS = {"WHILE": expand_while, "IF": expand_if}
