"""The memory plan: which tensors share bytes, and where each lies in the arena."""

from __future__ import annotations

from collections import defaultdict

from ...ops.compute.copy.move import Move
from ...ops.compute.copy.update import Carry
from ...ops.compute.step import Step
from ...ops.core.algebra import Size
from ...ops.core.sizes import relying_on
from ...ops.core.tensor import Persistent, Tensor
from .channels import nest_channels


def is_ours(tensor: Tensor, external: set[Tensor]) -> bool:
    """Whether the memory plan chooses its place."""
    return not (tensor in external or tensor.is_known or isinstance(tensor.state, Persistent))


class Aliases:
    """Tensors that lie inside others."""

    def __init__(self) -> None:
        self._parents: dict[Tensor, tuple[Tensor, Size]] = {}

    def resolve(self, tensor: Tensor) -> tuple[Tensor, Size]:
        """The tensor that owns the bytes, and the offset in it."""
        path = []
        while tensor in self._parents:
            path.append(tensor)
            tensor = self._parents[tensor][0]
        offset: Size = 0
        for child in reversed(path):  # shorten the path, or long chains would take square time
            offset += self._parents[child][1]
            self._parents[child] = tensor, offset
        return tensor, offset

    def put(self, inner: Tensor, outer: Tensor, offset: Size = 0) -> None:
        self._parents[inner] = outer, offset

    def elide_moves(self, steps: list[Step], external: set[Tensor]) -> list[Step]:
        """Drop each copy whose one side can simply lie inside the other."""

        def is_free(tensor: Tensor, move: Move) -> bool:
            fixed = not is_ours(tensor, external) or tensor in self._parents
            return not (fixed or move.is_stateful) and relying_on(tensor.nbytes == move.rows)

        kept = []
        for step in steps:
            if not isinstance(step, Move) or isinstance(step, Carry):
                kept.append(step)
            elif is_free(step.inputs[0], step):
                self.put(step.inputs[0], step.output, step.output_offset)
            elif is_free(step.output, step):
                self.put(step.output, step.inputs[0], step.source_offset)
            else:
                kept.append(step)
        return self._elide_carries(self._nest_channels(kept, external), external)

    def _nest_channels(self, steps: list[Step], external: set[Tensor]) -> list[Step]:
        """A tensor that shares its bytes already stays whole, and so does one that is updated."""
        shared = {*self._parents, *(parent for parent, _ in self._parents.values())}
        carries = [step for step in steps if isinstance(step, Carry)]
        updated = {self.resolve(t)[0] for step in carries for t in (*step.inputs, step.output)}

        def may_nest(inner: Tensor, outer: Tensor) -> bool:
            is_free = is_ours(inner, external) and inner not in shared
            return is_free and updated.isdisjoint((inner, self.resolve(outer)[0]))

        steps, nests = nest_channels(
            steps, may_nest, has_slack=lambda tensor: is_ours(self.resolve(tensor)[0], external)
        )
        for inner, nest in nests.items():
            self.put(inner, nest.outer, nest.start * inner.dtype.itemsize)
        return steps

    def _elide_carries(self, steps: list[Step], external: set[Tensor]) -> list[Step]:
        """Change a tensor in place, if it is ours and no later step touches what it lies in."""
        if not any(isinstance(step, Carry) for step in steps):
            return steps
        last_use = {
            self.resolve(tensor)[0]: place
            for place, step in enumerate(steps)
            for tensor in (*step.reads(), *step.outputs)
        }

        def joins(carry: Carry, place: int) -> bool:
            old, new = self.resolve(carry.inputs[0]), self.resolve(carry.output)
            if not is_ours(old[0], external) or last_use[old[0]] > place:
                return False
            for (inner, _), (outer, offset) in ((old, new), (new, old)):
                if is_ours(inner, external) and relying_on(inner.nbytes == carry.rows):
                    self.put(inner, outer, offset)
                    last_use[outer] = last_use[new[0]]
                    return True
            return False

        return [s for at, s in enumerate(steps) if not (isinstance(s, Carry) and joins(s, at))]


def hold_readers(steps: list[Step]) -> None:
    """Keep whatever reads a tensor before its update from being put off, or made a view of it.

    That goes for the runtime's tensors too, since it may give operand and result one address.
    """
    if not any(isinstance(step, Carry) for step in steps):
        return
    readers: dict[Tensor, list[Step]] = defaultdict(list)  # those so far
    fillers: dict[Tensor, list[Step]] = defaultdict(list)
    last_reader = {tensor: step for step in steps for tensor in step.reads()}
    for step in steps:
        if isinstance(step, Carry) and last_reader[step.inputs[0]] is step:
            # The operand may come to share its bytes with all that it was moved from.
            pending, path, held = [step.inputs[0]], set[Step](), set[Step]()
            while pending:
                held.update(readers[tensor := pending.pop()])
                moves = fillers.pop(tensor, [])
                path.update(moves)
                pending += [move.inputs[0] for move in moves]
            for reader in held - path:
                reader.is_stateful = True
        elif isinstance(step, Move) and not isinstance(step, Carry):
            fillers[step.output].append(step)
        for tensor in step.reads():
            readers[tensor].append(step)
