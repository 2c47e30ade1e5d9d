"""Which nodes we claim, and the shapes and constants that follow from them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from ..ops.core.model import Array, Node, Tensor, Unsupported, require
from ..ops.core.registry import Operator, operators

MAX_RANK = 8
MAX_TENSOR_BYTES = 2**31 - 1
MAX_IMAGES = 2**16  # in a batch; a plan has calls for each
# A constant may grow to this many elements by folding. A larger one is computed at each run, or
# a tiny model could take any amount of time and memory just to be looked at.
_MAX_FOLDED_SIZE = 2**20

# Runs our kernels on a node whose inputs are all known. Gives None if a kernel reports a failure.
Evaluate = Callable[[Node], "list[Array] | None"]


@dataclass
class Selection:
    accepted: list[Node] = field(default_factory=list)
    declined: list[tuple[Node, str]] = field(default_factory=list)


def copy_nodes(nodes: Iterable[Node]) -> tuple[list[Node], dict[Tensor, Tensor]]:
    """Nodes on fresh tensors, which shape inference and passes may change."""
    copies: dict[Tensor, Tensor] = {}

    def copy(tensor: Tensor) -> Tensor:
        if tensor not in copies:
            copies[tensor] = replace(tensor)
        return copies[tensor]

    return [
        replace(n, operands=[t and copy(t) for t in n.operands], outputs=list(map(copy, n.outputs)))
        for n in nodes
    ], copies


def select(nodes: list[Node], evaluate: Evaluate) -> Selection:
    """Accept or decline each node of a subgraph, and give folded constants their values."""
    if culprit := _first_overwriter(nodes):
        # The runtime would reorder such a graph to partition it, or crash on its cycle.
        reason = f"{culprit} writes a tensor that was already read or written"
        return Selection(declined=[(node, reason) for node in nodes])
    trial, copies = copy_nodes(nodes)
    reasons: dict[int, str] = {}
    from_data: set[Tensor] = set()  # computed by our kernels while the model runs
    from_shapes: set[Tensor] = set()  # known in advance, but only until the next resize
    for node in trial:
        try:
            operator = _check(node, from_data)
            _try_shapes(node, operator, evaluate)
        except Unsupported as reason:
            reasons[node.index] = str(reason)
        else:
            from_data.update(tensor for tensor in node.outputs if tensor.data is None)
            if operator.reads_only_shapes or from_shapes.intersection(node.inputs):
                from_shapes.update(node.outputs)

    # The runtime's kernels, and XNNPACK's, can do more with a constant that they fold themselves.
    read_by_runtime: set[Tensor] = set()
    for node in reversed(trial):
        if node.index not in reasons and any(
            t.data is not None and t in read_by_runtime for t in node.outputs
        ):
            reasons[node.index] = "it computes a constant for a node that the runtime runs"
        if node.index in reasons:
            read_by_runtime.update(node.inputs)

    selection = Selection()
    for node in nodes:
        if node.index in reasons:
            selection.declined.append((node, reasons[node.index]))
            continue
        selection.accepted.append(node)
        for tensor in node.outputs:
            folded = copies[tensor]
            if folded.data is not None and folded not in from_shapes:
                tensor.data, tensor.shape = folded.data, folded.shape
    return selection


def _first_overwriter(nodes: list[Node]) -> Node | None:
    seen: set[Tensor] = set()
    for node in nodes:
        seen.update(node.inputs)
        for tensor in node.outputs:
            if tensor in seen and tensor.index >= 0:  # an absent output may repeat
                return node
            seen.add(tensor)
    return None


def _check(node: Node, from_data: set[Tensor]) -> Operator:
    operator = operators().get(node.name)
    if operator is None:
        raise Unsupported("the operator is not implemented")
    require(node.version <= operator.max_version, f"version {node.version} is not implemented")
    least, most = operator.arity
    count = len(node.inputs)
    require(
        least <= count <= most and all(node.operands[:count]),
        "its inputs are not the expected ones",
    )
    require(
        len(node.outputs) == 1 or (node.outputs and operator.several_outputs),
        "its outputs are not the expected ones",
    )
    for tensor in node.inputs + node.outputs:
        require(not tensor.defect, f"tensor {tensor.name!r} {tensor.defect}")
        _require_within_limits(tensor)
    require(all(t.data is None for t in node.outputs), "it overwrites a constant")
    dtype = node.inputs[operator.typed_input].dtype
    require(dtype in operator.types, f"type {dtype.name} is not implemented")
    for tensor in value_inputs(node):
        arrives = operator.replans and tensor not in from_data
        require(
            tensor.data is not None or arrives,
            f"its output shape depends on the data in {tensor.name!r}",
        )
    operator.check(node)
    return operator


def _try_shapes(node: Node, operator: Operator, evaluate: Evaluate) -> None:
    """Infer with the stored input shapes. What fails on a placeholder may work after a resize."""
    unknown = any(tensor.data is None for tensor in value_inputs(node))
    resizable = unknown or any(tensor.resizable for tensor in node.inputs)
    for tensor in node.outputs:
        tensor.resizable = resizable
    if not unknown:
        try:
            infer(node, evaluate)
        except Unsupported:
            if not resizable:
                raise


def value_inputs(node: Node) -> list[Tensor]:
    inputs = node.inputs
    return [inputs[at] for at in operators()[node.name].value_inputs if at < len(inputs)]


def needed_values(nodes: list[Node]) -> set[Tensor]:
    """The tensors whose values decide some shape."""
    needed: set[Tensor] = set()
    for node in reversed(nodes):
        needed.update(value_inputs(node))
        if needed.intersection(node.outputs) and not operators()[node.name].reads_only_shapes:
            needed.update(node.inputs)
    return needed


def infer(node: Node, evaluate: Evaluate) -> None:
    """Set the shapes of the node's outputs, and their values if its inputs are known."""
    operator = operators()[node.name]
    for tensor in node.inputs:
        _require_within_limits(tensor)
    shapes = operator.shapes(node)
    require(len(shapes) == len(node.outputs), "its outputs are not the expected ones")
    for tensor, shape in zip(node.outputs, shapes):
        _require_within_limits(replace(tensor, shape=shape))
        tensor.shape = tuple(map(int, shape))
    if operator.reads_only_shapes or _can_fold(node):
        for tensor, value in zip(node.outputs, operator.fold(node) or evaluate(node) or ()):
            tensor.data = value.reshape(tensor.shape)


def _can_fold(node: Node) -> bool:
    if any(tensor.data is None for tensor in node.inputs):
        return False
    given = sum(tensor.size for tensor in set(node.inputs))
    return sum(tensor.size for tensor in node.outputs) <= max(given, _MAX_FOLDED_SIZE)


def _require_within_limits(tensor: Tensor) -> None:
    if tensor.rank > MAX_RANK:
        raise Unsupported(f"tensor {tensor.name!r} has more than {MAX_RANK} dimensions")
    if min(tensor.shape, default=0) < 0 or tensor.nbytes > MAX_TENSOR_BYTES:
        raise Unsupported(f"tensor {tensor.name!r} has a negative size, or one of 2 GiB or more")
    if tensor.rank >= 4 and tensor.shape[0] > MAX_IMAGES:
        raise Unsupported(f"tensor {tensor.name!r} has a batch of more than {MAX_IMAGES}")
