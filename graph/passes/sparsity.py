"""Mark the tensors that a ReLU produces, so that a GEMM which reads one may skip its zeros."""

from __future__ import annotations

from ...ops.builtins import traits_of
from ...ops.core.elements import BYTES, limits
from ...ops.core.node import Node
from ...ops.numerics.quantization import Activation
from ...ops.registry.traits import Trait
from ..ir.graph import Graph
from .context import Context


def mark_rectified(graph: Graph, context: Context) -> None:
    for node in filter(_rectifies, graph.nodes):
        node.output.note(is_rectified=True)


def _rectifies(node: Node) -> bool:
    activation, output = getattr(node.options, "activation", None), node.output
    if activation is not None and output.dtype in BYTES:
        # A converter may drop a quantized node's ReLU, if the output's range starts at zero.
        starts_at_zero = bool(output.zero_point == limits(output.dtype)[0])
        return starts_at_zero and Trait.POOL_2D not in traits_of(node)
    return Trait.RECTIFIES in traits_of(node) or activation in (Activation.RELU, Activation.RELU6)
