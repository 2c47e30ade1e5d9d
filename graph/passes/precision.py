"""Choose the GEMMs that multiply in 16 bits, and the tensors that are stored in float16.

Here a GEMM is any convolution or matmul with constant weights. Only GEMMs convert between types, as
they copy their inputs and store their results. Any other node has one type throughout, so the
tensors that such nodes link form a region of one type. A region is stored in float16 if every node
that touches it tolerates that. So whatever leads from the last GEMM to an output stays in float32.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ...ops.core.elements import FLOAT16, FLOAT32
from ...ops.core.node import Node
from ...ops.core.tensor import Tensor, constant
from ...ops.target.dots import BFMMLA, FMLA_FLOAT16, Dot
from ...ops.target.tiers import multiplying_by
from ..ir.graph import Graph
from .context import Context
from .precision_rules import (
    Filter,
    filter_of,
    keeps_range,
    may_leave_range,
    rounds_to_integers,
    takes_float16,
)


@dataclass(eq=False)
class _Region:
    tensors: list[Tensor] = field(default_factory=list)
    is_float16: bool = True
    is_wide: bool = False  # Its values may well lie beyond the range of float16.


class _Regions(dict[Tensor, _Region]):
    """A union-find from tensors to their regions. Each tensor starts in a region of its own."""

    def __missing__(self, tensor: Tensor) -> _Region:
        return self.setdefault(tensor, _Region([tensor]))

    def join(self, tensors: list[Tensor]) -> None:
        *others, largest = sorted({self[t] for t in tensors}, key=lambda r: len(r.tensors))
        for region in others:
            largest.tensors += region.tensors
            self.update(dict.fromkeys(region.tensors, largest))


def reduce_precision(graph: Graph, context: Context) -> None:
    """Change the types of tensors in place, and note a target for each node that uses 16 bits."""
    nodes, target = graph.nodes, context.target
    exact = _leading_to_integers(nodes)
    filters = {
        node: weights for node in nodes if node not in exact and (weights := filter_of(node))
    }
    dots: dict[Node, Dot] = {}
    if BFMMLA in target.tier.reduced:
        dots = {node: BFMMLA for node, weights in filters.items() if weights.suits_bfloat16}
    if FMLA_FLOAT16 in target.tier.reduced:
        tolerant = {node for node in nodes if node not in exact and takes_float16(node)}
        float16_gemms = _store_in_float16(graph, filters, tolerant)
        tolerant = {node for node in tolerant if node.output.dtype == FLOAT16}
        graph.replace({node: [_with_float16_constants(node)] for node in nodes if node in tolerant})
        for node in graph.nodes:
            if node in float16_gemms or node.output.dtype == FLOAT16:
                dots[node] = FMLA_FLOAT16
    targets = {
        dot: target._replace(
            tier=multiplying_by(target.tier, dot),
            fast_math=False if dot is BFMMLA else target.fast_math,  # False rules out Winograd.
        )
        for dot in target.tier.reduced
    }
    context.node_targets = {node: targets[dot] for node, dot in dots.items()}


def _leading_to_integers(nodes: Sequence[Node]) -> set[Node]:
    """Return the nodes that must stay in float32, because their results are later quantized."""
    exact: set[Node] = set()
    read: set[Tensor] = set()
    for node in reversed(nodes):
        if rounds_to_integers(node) or not read.isdisjoint(node.outputs):
            exact.add(node)
            read.update(node.inputs)
    return exact


def _activations(node: Node) -> list[Tensor]:
    """Return the node's float32 inputs and outputs that are computed at run time."""
    return [t for t in (*node.inputs, *node.outputs) if t.dtype == FLOAT32 and not t.is_known]


def _store_in_float16(graph: Graph, filters: dict[Node, Filter], tolerant: set[Node]) -> set[Node]:
    """Change the type of each region that allows it. Return the GEMMs that multiply in float16.

    `filters` describes the GEMMs, and `tolerant` has the other nodes that can work in float16.
    """
    nodes = graph.nodes
    regions = _Regions()
    for node in nodes:
        if keeps_range(node) and (linked := _activations(node)):
            regions.join(linked)
    for node in filter(may_leave_range, nodes):
        for tensor in _activations(node):
            regions[tensor].is_wide = True
    # A GEMM's result is wide if its input or its weights are, unless its activation bounds it.
    for node, weights in filters.items():
        source, result = regions[weights.source], regions[node.output]
        result.is_wide |= (source.is_wide or not weights.is_moderate) and not weights.is_clamped
    float16_gemms = set()
    for node, weights in filters.items():
        if weights.suits_float16 and not any(regions[t].is_wide for t in _activations(node)):
            float16_gemms.add(node)

    for node in nodes:
        allows_float16 = node in float16_gemms or node in tolerant
        for tensor in _activations(node):
            is_external = tensor not in graph.producers or graph.is_output(tensor) or tensor.state
            if is_external or not allows_float16:
                regions[tensor].is_float16 = False
    for node in nodes:
        for tensor in _activations(node):
            if regions[tensor].is_float16:
                tensor.dtype = FLOAT16
    # A GEMM with float32 on both sides uses float16 only if it is large enough to repay converting.
    return {
        node
        for node in float16_gemms
        if FLOAT16 in (filters[node].source.dtype, node.output.dtype)
        or filters[node].repays_conversion
    }


def _with_float16_constants(node: Node) -> Node:
    def converted(tensor: Tensor | None) -> Tensor | None:
        if tensor is None or tensor.dtype != FLOAT32:
            return tensor
        return tensor.once("float16", lambda: constant(tensor.value, FLOAT16)).copy()

    return replace(node, operands=[converted(tensor) for tensor in node.operands])
