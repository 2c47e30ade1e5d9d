"""Where a subgraph's plans for one target come from: the cache, or else planning."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ..graph.history import Given, History
from ..graph.plan import Plan
from ..jit import loader, records
from ..jit.executable import NoCompiler
from ..ops.core.errors import Unsupported
from ..ops.core.tiers import Target
from ..runtime.linker import executor_kernels
from . import abi
from .contexts import data_of, name_of
from .decisions import Claim, Ends, Piece
from .recall import Recall

if TYPE_CHECKING:
    from .choosing import Choice

# Of each partition: those with variable sizes, and the others that one interpreter adds.
_MOST_STORED = 8
_PLACEHOLDERS = "placeholders"


def read_request(context: abi.Context, ends: Ends, history: History) -> list[Given]:
    """A partition's inputs as they are now."""
    request = []
    for index in ends.inputs:
        raw, value = context.tensors[index], None
        if index in ends.watched and (value := data_of(raw)) is None:
            raise Unsupported(f"tensor {name_of(raw)!r} decides a shape, but has no value")
        request.append(history.note(index, tuple(abi.read_array(raw.dims)), value))
    return request


def _has_variables(request: Sequence[Given]) -> bool:
    return any(any(given.changed) for given in request)


class Planner:
    """Without a `choice` it makes one when it must. Its plans need not be ones that run here."""

    def __init__(
        self, recall: Recall, claim: Claim, target: Target, choice: Choice | None, runs: bool = True
    ) -> None:
        self.target, self.claim, self._recall, self._runs = target, claim, recall, runs
        self._choice, self._may_rest = choice, choice is None
        self._key = recall.key and records.key(
            recall.key, claim.accepted, target, target.tier.features
        )
        self._made: collections.Counter[Piece] = collections.Counter()

    def forgo_cache(self) -> None:
        self._key = ""

    def ends(self, piece: Piece) -> Ends:
        if piece not in self.claim.ends:
            self.claim.ends[piece] = self._chosen().ends(piece)
        return self.claim.ends[piece]

    def candidates(self, piece: Piece, request: Sequence[Given]) -> Iterator[tuple[Plan, bool]]:
        """Plans whose kernels are ready, each with whether it was made for just this request."""
        is_variable = _has_variables(request)
        if self._runs and is_variable:
            yield from self._variable_plans(piece)
        elif self._runs and (plan := self._read(piece, request)):
            yield plan, True
            return
        try:
            yield self._fresh(piece, request), True
        except NoCompiler:
            # Kernels that take any size may be at hand, where those for just this one are not.
            if not is_variable:
                yield from self._variable_plans(piece)
            for wider in self._widened(piece, request):
                with contextlib.suppress(NoCompiler):
                    yield self._fresh(piece, wider), True
            raise

    def compile_for(self, piece: Piece, request: Sequence[Given]) -> None:
        """The plan is not kept, since the program may never use these shapes."""
        self._ready(self._chosen().plan(piece, self.ends(piece), request))

    def has_placeholders(self, piece: Piece) -> bool:
        return bool(self._key and records.read(self._key_of(piece, _PLACEHOLDERS)))

    def note_placeholders(self, piece: Piece) -> None:
        if self._key and self._recall.may_write():
            records.write(self._key_of(piece, _PLACEHOLDERS), True)

    def rest(self) -> None:
        """After a warm start, planning packs a second copy of the weights. Free it if the plans
        use the cache's."""
        if self._may_rest:
            self._choice = None

    def _chosen(self) -> Choice:
        self._choice = self._choice or self._recall.choice_again(self.claim, self.target)
        return self._choice

    def _fresh(self, piece: Piece, request: Sequence[Given]) -> Plan:
        plan = self._chosen().plan(piece, self.ends(piece), request)
        self._ready(plan)
        return self._kept(piece, request, plan)

    def _widened(self, piece: Piece, request: Sequence[Given]) -> Iterator[list[Given]]:
        """With the variables of each stored plan, the widest first."""
        for other in filter(None, reversed(self._stored_requests(piece))):
            pairs = [*zip(request, other)]
            if all(len(given.changed) == len(like.changed) for given, like in pairs):
                yield [given._replace(changed=like.changed) for given, like in pairs]

    def _stored_requests(self, piece: Piece) -> list[Any]:
        """What the plan with variables in each place was made for, or None."""
        places = range(_MOST_STORED if self._key else 0)
        return [records.request_of(self._key_of(piece, place)) for place in places]

    def _ready(self, plan: Plan) -> None:
        kernels = [*plan.kernels, *executor_kernels(self.target.tier, plan.is_parallel)]
        (loader.entry_points if self._runs else loader.fill_cache)(kernels)

    def _variable_plans(self, piece: Piece) -> Iterator[tuple[Plan, bool]]:
        plans = (self._read(piece, place) for place in range(_MOST_STORED))
        return ((plan, False) for plan in plans if plan)

    def _read(self, piece: Piece, place: object) -> Plan | None:
        if not self._key:
            return None
        if plan := records.read_plan(self._key_of(piece, place), self._recall.origin.content):
            self._ready(plan)
        return plan

    def _kept(self, piece: Piece, request: Sequence[Given], plan: Plan) -> Plan:
        """Store it, if it may be."""
        content = self._recall.origin.content
        self._made[piece] += 1
        if self._key and self._made[piece] <= _MOST_STORED and self._recall.may_write():
            place = self._free_place(piece, request) if _has_variables(request) else request
            key = self._key_of(piece, place)
            is_stored = place is not None and records.write_plan(key, plan, content, request)
            if is_stored and self._may_rest and (mapped := self._read(piece, place)):
                return mapped
        self._may_rest = False
        return plan

    def _free_place(self, piece: Piece, request: Sequence[Given]) -> int | None:
        made_for = enumerate(self._stored_requests(piece))
        return next((at for at, other in made_for if other in (None, request)), None)

    def _key_of(self, piece: Piece, place: object) -> str:
        return records.key(self._key, piece.nodes, self.ends(piece), place)
