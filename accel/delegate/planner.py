"""Where a subgraph's plans for one target come from: the cache, or else planning."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..cache import records, toolchain
from ..graph.plan.claim import Claim, NodeSubset, PartitionIO
from ..graph.plan.format import Plan
from ..graph.plan.request import History, InputSpec, foreseen, has_variables, is_marked, opened
from ..jit import loader
from ..jit.executable import NoCompiler, NoKernels
from ..ops.compute.call import Variant
from ..ops.core.errors import Unsupported
from ..ops.target.tiers import Target
from ..runtime.linker import Shaped, executor_kernels
from ..tflite import abi
from ..tflite.contexts import data_of, name_of, typed
from .recall import Recall

if TYPE_CHECKING:
    from .choosing import Choice

# Of each partition: those with variable sizes, and the others that one interpreter adds.
_MOST_STORED = 8
_PLACEHOLDERS = "placeholders"


def read_request(
    context: abi.Context,
    io: PartitionIO,
    history: History,
    saved: Mapping[int, Shaped] | None = None,
) -> list[InputSpec]:
    """A partition's inputs as they are now, unless they are `saved` from an earlier run."""
    request = []
    for index in io.inputs:
        raw, value = context.tensors[index], None
        shape = saved[index][0] if saved else tuple(abi.read_array(raw.dims))
        if index in io.value_inputs:
            value = typed(raw, *saved[index]) if saved else data_of(raw)
            if value is None:
                raise Unsupported(f"tensor {name_of(raw)!r} decides a shape, but has no value")
        signature = abi.read_array(raw.dims_signature)[: len(shape)]
        marked = tuple(axis for axis, size in enumerate(signature) if size < 0)
        request.append(history.note(index, shape, value, marked))
    return request


class Planner:
    """Without a `choice` it makes one when it must. Its plans need not be ones that run here.
    They also write the inner tensors that are `kept`."""

    def __init__(
        self,
        recall: Recall,
        claim: Claim,
        target: Target,
        choice: Choice | None,
        runs: bool = True,
        kept: frozenset[int] = frozenset(),
    ) -> None:
        self.target, self.claim, self.recall, self._runs = target, claim, recall, runs
        self.kept, self._tables = kept, list(claim.tables.values())
        self._choice, self._may_rest = choice, choice is None
        self._key = recall.key and records.key(
            recall.key, claim.accepted, sorted(kept), target, target.tier.features
        )
        self._made: collections.Counter[NodeSubset] = collections.Counter()
        self._foreseen: list[
            tuple[NodeSubset, list[InputSpec]]
        ] = []  # whose kernels have been compiled
        # The first request that a piece is planned for chooses how its weights are packed.
        self._first_requests: dict[NodeSubset, Any] = {}
        self._packed: set[NodeSubset] = set()  # those that the present choice has planned

    def keeping(self, kept: frozenset[int]) -> Planner:
        return Planner(self.recall, self.claim._replace(io={}), self.target, None, kept=kept)

    def forgo_cache(self) -> None:
        self._key = ""

    def io(self, subset: NodeSubset) -> PartitionIO:
        if subset not in self.claim.io:
            self.claim.io[subset] = self._chosen().io(subset)
        return self.claim.io[subset]

    def candidates(
        self, subset: NodeSubset, request: Sequence[InputSpec]
    ) -> Iterator[tuple[Plan, bool]]:
        """Plans whose kernels are ready, each with whether it was made for just this request."""
        self.recall.origin.require_as_loaded()
        is_variable = has_variables(request)
        if self._runs and is_variable:
            yield from self._variable_plans(subset)
        elif self._runs and (plan := self._read(subset, request)):
            if is_marked(request) and subset not in self._first_requests:
                self._first_requests[subset] = records.request_of(self._key_of(subset, request))
            yield plan, True
            return
        try:
            yield self._fresh(subset, request), True
        except NoCompiler:
            # Kernels that take any size may be at hand, where those for just this one are not.
            if not is_variable:
                yield from self._variable_plans(subset)
            for wider in self._widened(subset, request):
                with contextlib.suppress(NoCompiler):
                    yield self._fresh(subset, wider), True
            raise

    def compile_for(self, subset: NodeSubset, request: Sequence[InputSpec]) -> None:
        """The plan is not kept, since the program may never use these shapes. A marked size of 1,
        other than the batch's, is surely a placeholder, and should not choose how the weights
        are packed."""
        if all(spec.shape[axis] > 1 for spec in request for axis in spec.marked if axis):
            self._ready(self._planned(subset, request), subset, request)

    def has_placeholders(self, subset: NodeSubset) -> bool:
        return bool(self._key and records.read(self._key_of(subset, _PLACEHOLDERS)))

    def note_placeholders(self, subset: NodeSubset) -> None:
        if self._key and self.recall.may_write():
            records.write(self._key_of(subset, _PLACEHOLDERS), True)

    def rest(self) -> None:
        """After a warm start, planning packs a second copy of the weights. Free it if the plans
        use the cache's."""
        if self._may_rest:
            self._choice, self._packed = None, set()

    def _chosen(self) -> Choice:
        self.recall.origin.require_as_loaded()
        self._choice = self._choice or self.recall.choice_again(self.claim, self.target, self.kept)
        return self._choice

    def _fresh(self, subset: NodeSubset, request: Sequence[InputSpec]) -> Plan:
        """Rather than wait for the compiler, it takes the kernels that were foreseen."""
        plan = self._planned(subset, request)
        if has_variables(request) and not self._is_compiled(plan) and opened(request) != request:
            with contextlib.suppress(Unsupported):
                if self._is_compiled(wider := self._planned(subset, opened(request))):
                    plan, request = wider, opened(request)
        self._ready(plan, subset, request)
        return self._stored(subset, request, plan)

    def _planned(self, subset: NodeSubset, request: Sequence[InputSpec]) -> Plan:
        """The foreseen kernels suit the weights as they were first packed. So after a warm start,
        that first request is planned again before one with variables."""
        choice, first = self._chosen(), self._first_requests.setdefault(subset, request)
        is_foreseen = has_variables(request) and is_marked(request)
        if is_foreseen and subset not in self._packed and first not in (None, request):
            with contextlib.suppress(Unsupported):
                choice.plan(subset, self.io(subset), first)
        self._packed.add(subset)
        return choice.plan(subset, self.io(subset), request)

    def _is_compiled(self, plan: Plan) -> bool:
        return all(map(loader.is_cached, self._kernels(plan)))

    def _ready(self, plan: Plan, subset: NodeSubset, request: Sequence[InputSpec]) -> None:
        """Get its kernels. At a model's first start, get those for other sizes of the dimensions
        that it marks as variable too, or a later request would have to wait for them."""
        kernels = self._kernels(plan)
        if not has_variables(request) and is_marked(request):
            is_first = (self._key and self.recall.may_write()) or not self._is_compiled(plan)
            if is_first and not toolchain.why_no_compiler():
                with contextlib.suppress(NoKernels):  # only the plan's own are needed now
                    self._fetch([*kernels, *self._foreseen_kernels(subset, request)])
        self._fetch(kernels)

    def _foreseen_kernels(
        self, subset: NodeSubset, request: Sequence[InputSpec]
    ) -> Iterator[Variant]:
        yield from executor_kernels(self.target.tier, self.target.threads > 1)
        for guesses in foreseen(request):
            if (subset, guesses[0]) not in self._foreseen:
                self._foreseen.append((subset, guesses[0]))
                for guess in guesses:
                    with contextlib.suppress(Exception):  # the program may never use these shapes
                        yield from self._kernels(self._planned(subset, guess))
                        break

    def _widened(
        self, subset: NodeSubset, request: Sequence[InputSpec]
    ) -> Iterator[list[InputSpec]]:
        """With the variables of each stored plan, the widest first."""
        for other in filter(None, reversed(self._stored_requests(subset))):
            pairs = [*zip(request, other)]
            if all(len(spec.changed) == len(like.changed) for spec, like in pairs):
                yield [g._replace(changed=like.changed, is_open=like.is_open) for g, like in pairs]

    def _stored_requests(self, subset: NodeSubset) -> list[Any]:
        """What the plan with variables in each place was made for, or None."""
        places = range(_MOST_STORED if self._key else 0)
        return [records.request_of(self._key_of(subset, place)) for place in places]

    def _kernels(self, plan: Plan) -> list[Variant]:
        return [*plan.kernels, *executor_kernels(self.target.tier, plan.is_parallel)]

    def _fetch(self, kernels: list[Variant]) -> None:
        (loader.entry_points if self._runs else loader.fill_cache)(kernels)

    def _variable_plans(self, subset: NodeSubset) -> Iterator[tuple[Plan, bool]]:
        plans = (self._read(subset, place) for place in range(_MOST_STORED))
        return ((plan, False) for plan in plans if plan)

    def _read(self, subset: NodeSubset, place: object) -> Plan | None:
        if not self._key:
            return None
        key, content = self._key_of(subset, place), self.recall.origin.content
        if plan := records.read_plan(key, content, self._tables):
            self._fetch(self._kernels(plan))
        return plan

    def _stored(self, subset: NodeSubset, request: Sequence[InputSpec], plan: Plan) -> Plan:
        """Store it, if it may be. A plan with variables notes the request that it was made for. A
        plan of fixed sizes notes the request that chose how its weights are packed."""
        content = self.recall.origin.content
        self._made[subset] += 1
        if self._key and self._made[subset] <= _MOST_STORED and self.recall.may_write():
            place = self._free_place(subset, request) if has_variables(request) else request
            key = self._key_of(subset, place)
            request = request if has_variables(request) else self._first_requests[subset]
            is_stored = place is not None and records.write_plan(
                key, plan, content, self._tables, request
            )
            if is_stored and self._may_rest and (mapped := self._read(subset, place)):
                return mapped
        self._may_rest = False
        return plan

    def _free_place(self, subset: NodeSubset, request: Sequence[InputSpec]) -> int | None:
        made_for = enumerate(self._stored_requests(subset))
        return next((at for at, other in made_for if other in (None, request)), None)

    def _key_of(self, subset: NodeSubset, place: object) -> str:
        return records.key(self._key, subset.nodes, self.io(subset), place)
