"""Find the float tensors in which a small error would grow large further on.

Winograd's convolution turns an exact 0 into a value such as -1e-6. That is harmless, unless a
comparison, a root, a logarithm or a divisor reads what follows from it.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator, Sequence

from ...ops.builtins import traits_of
from ...ops.core.elements import FLOAT32
from ...ops.core.node import Body, Node
from ...ops.core.tensor import Dense, Tensor
from ...ops.registry.traits import Trait


class _Sensitivity(enum.IntEnum):
    NONE = 0
    STEEP = 1  # A function with an infinite slope at zero follows.
    DISCONTINUOUS = 2  # A function that jumps follows.


def mark_sensitive(nodes: Sequence[Node]) -> None:
    """Set `is_sensitive` on the tensors of a whole subgraph, and of the bodies that it calls."""
    _propagate(nodes, {})


def _propagate(nodes: Sequence[Node], levels: dict[Tensor, _Sensitivity]) -> None:
    for node in reversed(nodes):
        later = _highest(node.outputs, levels)
        for tensor, sensitivity in _of_inputs(node, later):
            if sensitivity > levels.get(tensor, _Sensitivity.NONE) and tensor.dtype == FLOAT32:
                levels[tensor] = sensitivity
                tensor.note(is_sensitive=True)


def _highest(tensors: Iterable[Tensor], levels: dict[Tensor, _Sensitivity]) -> _Sensitivity:
    return max((levels[t] for t in tensors if t in levels), default=_Sensitivity.NONE)


def _of_inputs(node: Node, later: _Sensitivity) -> Iterator[tuple[Tensor, _Sensitivity]]:
    """Yield each input with its sensitivity, given the sensitivity of the node's results."""
    traits = traits_of(node)
    if bodies := getattr(node.options, "bodies", ()):
        later = _through_bodies(bodies, later)
    elif Trait.DISCONTINUOUS in traits or _casts_to_integers(node):
        later = _Sensitivity.DISCONTINUOUS
    elif Trait.NEVER_NEGATIVE in traits or _is_square(node):
        # A small error in its input never takes its result across zero. So the root in a
        # normalization, or the logarithm in a softplus, does not make earlier layers sensitive.
        later = _Sensitivity.NONE if later is _Sensitivity.STEEP else later
    elif Trait.STEEP_AT_ZERO in traits or (node.name == "POW" and not _is_whole_power(node)):
        later = max(later, _Sensitivity.STEEP)
    elif node.name == "DIV":
        yield from ((divisor, _Sensitivity.STEEP) for divisor in node.inputs[1:])
    yield from ((tensor, later) for tensor in node.inputs)


def _through_bodies(bodies: Sequence[Body], later: _Sensitivity) -> _Sensitivity:
    """Return the sensitivity of a WHILE's or an IF's operands, given that of its results.

    One iteration's results are the next one's operands, so this repeats until nothing changes.
    """
    earlier = later
    for body in bodies:
        levels = dict.fromkeys(body.outputs, later)
        if later is not _Sensitivity.NONE:
            for tensor in body.outputs:
                tensor.note(is_sensitive=True)
        _propagate(body.nodes, levels)
        earlier = max(earlier, _highest(body.inputs, levels))
    return later if earlier == later else _through_bodies(bodies, earlier)


def _casts_to_integers(node: Node) -> bool:
    return node.name == "CAST" and any(tensor.dtype.kind in "iub" for tensor in node.outputs)


def _is_square(node: Node) -> bool:
    if node.name == "POW":
        return _exponent(node) == 2
    return node.name == "MUL" and len(set(node.inputs)) == 1


def _is_whole_power(node: Node) -> bool:
    exponent = _exponent(node)
    return exponent >= 1 and exponent.is_integer()


def _exponent(node: Node) -> float:
    """Return the exponent of a POW if it is one constant float, and otherwise 0."""
    content = node.inputs[1].content if len(node.inputs) == 2 else None
    if isinstance(content, Dense) and (content.values.size, content.values.dtype) == (1, FLOAT32):
        return float(content.values.item())
    return 0.0
