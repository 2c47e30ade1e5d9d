"""Keep the tensors between convolutions in the type, int8 or uint8, that the tier multiplies.

Moving the values and the zero point by 128 changes no result. The producer does so for free, and
each consumer is spared a converted copy.
"""

from __future__ import annotations

from collections import defaultdict

from ...ops.builtins import traits_of
from ...ops.core.elements import BYTES, Quantization, limits
from ...ops.core.tensor import Tensor
from ...ops.registry.traits import Trait
from ..ir.graph import Graph
from .context import Context


def change_signs(graph: Graph, context: Context) -> None:
    """Change the types and zero points of the tensors, in place."""
    assert context.target.tier.bytes
    wanted = context.target.tier.bytes.activation
    changeable = {t for t in graph.producers if t.dtype in BYTES and t.dtype != wanted}
    # State, folded values and outputs keep their types, since their bytes are used elsewhere.
    changeable -= {t for t in changeable if t.state or t.is_known or graph.is_output(t)}
    if not changeable:
        return
    # A convolution's input and output may each change. The tensors of an ADD change together or not
    # at all. Those of other nodes must not change.
    linked: dict[Tensor, list[Tensor]] = defaultdict(list)
    fixed: list[Tensor] = []
    for node in graph.nodes:
        tensors = [*node.inputs, *node.outputs]
        if Trait.CONVOLUTION_2D in traits_of(node):
            fixed += node.inputs[1:]
        elif Trait.SIGN_AGNOSTIC in traits_of(node) and changeable.issuperset(tensors):
            for tensor in tensors:
                linked[tensor] += tensors
        else:
            fixed += tensors
    while fixed:
        tensor = fixed.pop()
        changeable.discard(tensor)
        fixed += linked.pop(tensor, ())
    for tensor in changeable:
        zero_point = tensor.zero_point + int(limits(wanted)[0] - limits(tensor.dtype)[0])
        tensor.dtype = wanted
        tensor.quantization = Quantization(tensor.quantization.scales, [zero_point])
