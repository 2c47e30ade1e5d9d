"""Mark the tensors that a ReLU produces, so that a GEMM which reads one may skip its zeros."""

from __future__ import annotations

from ...ops.builtins import traits_of
from ...ops.core.node import Node
from ...ops.numerics.quantization import Activation
from ...ops.registry.traits import Trait
from ..ir.graph import Graph
from .context import Context


def mark_rectified(graph: Graph, context: Context) -> None:
    for node in filter(_rectifies, graph.nodes):
        node.output.note(is_rectified=True)


def _rectifies(node: Node) -> bool:
    activation = getattr(node.options, "activation", None)
    return Trait.RECTIFIES in traits_of(node) or activation in (Activation.RELU, Activation.RELU6)
