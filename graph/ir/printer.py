"""Print a graph or a schedule as text, with a line for each node or step.

    %1 'sum' float32[1,~48,16] = ADD(%0 'tokens' float32[1,~48,16], const float32[16])  # node 3

A tensor is described where it first appears, and is just its number after that. `~48` is a variable
size whose hint is 48. `%4 in %2+64` lies 64 bytes into another tensor.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from ...ops.compute.step import Step
from ...ops.core.algebra import Size, Symbolic, estimate
from ...ops.core.tensor import Tensor
from .graph import Graph
from .schedule import Aliases, Schedule

_LONGEST_NAME = 32  # Converters join the names of all the nodes that they have fused.


def as_text(ir: Graph | Schedule) -> str:
    names = _Names(ir.aliases if isinstance(ir, Schedule) else Aliases())
    lines = [*(_node_lines(ir, names) if isinstance(ir, Graph) else _step_lines(ir, names))]
    lines.append(f"return {names.of(ir.outputs)}".rstrip())
    return "".join(f"  {line}\n" for line in lines)


class _Names:
    def __init__(self, aliases: Aliases) -> None:
        self._aliases = aliases
        self._numbers: dict[Tensor, int] = {}

    def of(self, tensors: Iterable[Tensor | None]) -> str:
        return ", ".join(self._name(tensor) if tensor else "none" for tensor in tensors)

    def _name(self, tensor: Tensor) -> str:
        if tensor in self._numbers:
            return f"%{self._numbers[tensor]}"
        kind = f"{tensor.dtype.name}[{','.join(map(_size, tensor.shape))}]"
        if tensor.is_known:
            return f"const {kind}"
        number = self._numbers[tensor] = len(self._numbers)
        name = tensor.name[:_LONGEST_NAME] + ("..." if len(tensor.name) > _LONGEST_NAME else "")
        # A name comes from the model's file. `repr` escapes any control characters in it.
        text = f"%{number} {name!r} {kind}" if name else f"%{number} {kind}"
        owner, offset = self._aliases.resolve(tensor)
        return text if owner is tensor else f"{text} in {self._name(owner)}+{_size(offset)}"


def _size(size: Size) -> str:
    return f"~{estimate(size)}" if isinstance(size, Symbolic) else str(size)


def _origin(indices: Sequence[int]) -> str:
    noun = "node" if len(set(indices)) == 1 else "nodes"
    return f"  # {noun} {', '.join(map(str, sorted(set(indices))))}" if indices else ""


def _node_lines(graph: Graph, names: _Names) -> Iterator[str]:
    for node in graph.nodes:
        call = f"{node.name}({names.of(node.operands)})"
        yield f"{names.of(node.outputs)} = {call}{_origin((*node.absorbed, node.index))}"


def _step_lines(schedule: Schedule, names: _Names) -> Iterator[str]:
    for step in schedule.steps:
        if len(step.members) == 1:
            yield _step_line(step, names)
        else:
            yield f"{step.kind}:"
            yield from (f"  {_step_line(member, names)}" for member in step.members)


def _step_line(step: Step, names: _Names) -> str:
    call = f"{step.fused_kind}({names.of(step.reads())})"
    grid = f"grid {_size(step.rows)}x{_size(step.columns)}"
    return f"{names.of(step.outputs) or 'none'} = {call} {grid}{_origin(step.nodes)}"
