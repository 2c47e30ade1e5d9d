"""A delegated partition: its programs, and what native code asks of Python to get another."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..graph.plan.claim import NodeSubset
from ..graph.plan.request import History, InputSpec
from ..jit import loader
from ..jit.executable import NoCompiler, NoKernels
from ..ops.core.buffers import Array, allocate
from ..ops.core.elements import INT64
from ..ops.core.errors import Unsupported
from ..runtime import structs
from ..runtime.linker import Program, SavedRun
from ..runtime.workspace import Workspace
from ..system.logs import logger
from ..tflite import abi
from ..tflite.contexts import data_of, name_of
from ..tflite.internals.origin import Origin
from . import boards, collector
from .deciding import Decision
from .planner import Planner, read_request
from .tensor_memory import ClearedInputs, KeptTensors

if TYPE_CHECKING:
    from .handback import RuntimeNodes

_KEPT_PROGRAMS = 32


class Policy:
    """What all of a delegate's partitions follow. `install` changes it as the program runs."""

    def __init__(self, hands_back: bool) -> None:
        self.hands_back = hands_back  # whether a partition with no plan goes back to the runtime
        self.save_limit = 0  # the most bytes of inputs and state that a run saves a copy of


class Subgraph:
    """What the partitions of one subgraph share."""

    def __init__(
        self,
        number: int,
        context: abi.Context,
        origin: Origin,
        decision: Decision,
        inlined: set[int],
        cleared: Sequence[int],
        policy: Policy,
        timed: bool,
        on_plan: Callable[[], None],
    ) -> None:
        self.number, self.context, self.origin, self.decision = number, context, origin, decision
        self.inlined = inlined  # the contexts of the subgraphs that its nodes call
        self.cleared = cleared  # the inputs that start as zeros
        self.workspace, self.policy, self.timed = Workspace(self.planner.target), policy, timed
        self.on_plan = on_plan  # called when the last partition has a new plan
        self.partitions: list[weakref.ref[Partition]] = []  # the runtime owns them

    @property
    def planner(self) -> Planner:
        return self.decision.planner

    def held_partitions(self) -> list[Partition]:
        return [each for ref in self.partitions if (each := ref()) and not each.is_freed]


class Partition:
    def __init__(self, subgraph: Subgraph, subset: NodeSubset) -> None:
        self.subgraph, self.subset, self.planner = subgraph, subset, subgraph.planner
        self.is_freed = False
        self.sources = [self.planner.claim.sources[index] for index in subset.nodes]
        self.io = io = self.planner.io(subset)
        outputs = [index for index in io.outputs if index in subset.outputs]
        self._indices = np.array([*io.value_inputs, *outputs], INT64)
        self.slot = structs.records(structs.SLOT)
        self.slot["tensors"] = self._indices.ctypes.data
        self.slot["watched_count"], self.slot["output_count"] = len(io.value_inputs), len(outputs)
        self._programs: dict[int, Program] = {}  # by address, the oldest first
        self._history, self._plans_made = History(), 0
        self._refusals: dict[tuple[InputSpec, ...], str] = {}  # why there is no plan for a request
        self._runtime_nodes: RuntimeNodes | None = None
        self._saved: Array = allocate(0)
        self._saver: Program | None = None  # whose run is saved; `keep` may have replaced it since
        self._inner = KeptTensors(subgraph.context)
        self._take_inner()
        # Only the first node is sure to be prepared before the program sets its inputs.
        self._inputs = ClearedInputs(
            subgraph.context, subgraph.cleared if 0 in subset.nodes else ()
        )
        cleared = self._inputs.records
        self.slot["cleared"], self.slot["cleared_count"] = cleared.ctypes.data, len(cleared)
        self.follow_policy()
        subgraph.partitions.append(weakref.ref(self))

    def __str__(self) -> str:
        return f"{len(self.sources)} nodes, from {self.sources[0]} to {self.sources[-1]}"

    @property
    def has_run(self) -> bool:
        return any(program.record["has_run"] for program in self._programs.values())

    @property
    def program(self) -> Program | None:
        """The one for the latest shapes."""
        return self._programs.get(self.slot["program"].item())

    @property
    def refusal(self) -> str:
        """Why the runtime's kernels run it for the latest shapes, if they do."""
        return self._runtime_nodes.reason if self._runtime_nodes else ""

    def follow_policy(self) -> None:
        self.slot["save_limit"] = limit = self.subgraph.policy.save_limit
        if not limit:
            self._saved, self.slot["saved_bytes"], self.slot["saved_by"] = allocate(0), 0, 0

    def free(self) -> None:
        """The runtime is done with it, and may give its nodes to other kernels."""
        self.is_freed = True
        self._inner.give_back()
        self._inputs.give_back()
        if self._runtime_nodes:
            self._runtime_nodes.free()

    def answer(self, need: int) -> None:
        if need == structs.NEED_PLAN:
            with collector.paused_for(self.subgraph.context.tensors_size):
                self._plan_or_hand_back()
        elif need == structs.NEED_ROOM and self.program:
            self.program.make_room()
        elif need == structs.NEED_ROOM_TO_SAVE and self.program:
            self._saved = allocate(sum(self.program.source_bytes))
            self.slot["saved"], self.slot["saved_bytes"] = self._saved.ctypes.data, self._saved.size
        elif need == structs.NEED_THREADS:
            self.subgraph.workspace.pool.start()
        elif need == structs.NEED_RUNTIME_INVOKE and self._runtime_nodes:
            self._runtime_nodes.invoke()
        elif need == structs.NEED_TAKING_OVER and self._runtime_nodes:
            self._runtime_nodes.release()
            self._take_inner()
            self.slot["handed_back"] = 0
        else:
            self._explain()

    def saved_run(self) -> SavedRun | None:
        """What the latest run started from, if it saved that."""
        address = self.slot["saved_by"].item()
        self._saver = self._programs.get(address, self._saver) if address else None
        return self._saver.unpack(self._saved) if self._saver else None

    def request(self, saved: SavedRun | None = None) -> list[InputSpec]:
        """For the inputs as they are now, or as they were in a saved run."""
        inputs = saved.inputs if saved else {}
        return read_request(self.subgraph.context, self.io, self._history, inputs)

    def keep(self, tensors: frozenset[int]) -> None:
        """Plan anew, so that every later run writes these inner tensors."""
        planner = self.planner.keeping(tensors)
        program = self._program_for(planner, self.request(self.saved_run()))
        self.planner, self.io = planner, planner.io(self.subset)
        self._take_inner()
        self._use([program])
        self.slot["ready"] = 0
        planner.rest()

    def _take_inner(self) -> None:
        self._inner.take(index for index in self.io.outputs if index not in self.subset.outputs)

    def _explain(self) -> None:
        for index in (*self.io.inputs, *self.io.outputs):
            data = data_of(raw := self.subgraph.context.tensors[index])
            if data is None or (data.size and data.nbytes != raw.bytes):
                raise Unsupported(f"tensor {name_of(raw)!r} has no memory to match its shape")
        raise RuntimeError("a plan does not hold for the shapes that it was made on")

    def _plan_or_hand_back(self) -> None:
        subgraph, earlier = self.subgraph, list(self._programs.values())[1 - _KEPT_PROGRAMS :]
        if self._plans_made == 1 and not earlier[0].record["has_run"]:
            earlier, self._history = [], History()  # those shapes were a mere placeholder
        request = tuple(self.request())
        try:
            if request in self._refusals:
                raise Unsupported(self._refusals[request])
            self._use([*earlier, self._program_for(self.planner, request)])
        except (Unsupported, NoKernels) as cause:
            if not subgraph.policy.hands_back:
                raise
            self._hand_back(request, str(cause))
        if self.planner is not subgraph.planner:
            self.planner.rest()
        if subgraph.partitions[-1]() is self:
            subgraph.decision.tried.clear()
            subgraph.planner.rest()
            subgraph.on_plan()

    def _use(self, programs: list[Program]) -> None:
        """The last is for the present shapes."""
        self._programs = {each.address: each for each in programs}
        self._plans_made += 1
        for earlier, later in itertools.pairwise(programs):
            earlier.record["next"] = later.address
        self.slot["programs"], self.slot["program"] = programs[0].address, programs[-1].address

    def _program_for(self, planner: Planner, request: Sequence[InputSpec]) -> Program:
        subgraph, decision, request = self.subgraph, self.subgraph.decision, list(request)
        if decision.rehearsal:
            next(decision.rehearsal.candidates(self.subset, request))
        try:
            for plan, is_made_for_it in planner.candidates(self.subset, request):
                program = Program(plan, subgraph.workspace, decision.persistent, subgraph.timed)
                if is_made_for_it or program.holds_for(request):
                    break
        except NoCompiler as cause:
            shapes = ", ".join(str(list(spec.shape)) for spec in request)
            advice = boards.advice(planner.target, str(cause))
            raise Unsupported(f"{self.sources[0]} cannot run on {shapes}: {advice}") from None
        return program

    def _hand_back(self, request: tuple[InputSpec, ...], reason: str) -> None:
        """It raises if the runtime's kernels refuse these shapes too."""
        if not self._runtime_nodes:
            self._runtime_nodes = loader.late_import("delegate.handback").RuntimeNodes(self)
        assert self._runtime_nodes
        self._inner.give_back()
        self.slot["handed_back"] = 1
        self._runtime_nodes.prepare(reason)
        if not self._refusals:
            logger.warning("the runtime's own kernels run %s, for some shapes: %s", self, reason)
        self._refusals = dict([*self._refusals.items(), (request, reason)][-_KEPT_PROGRAMS:])
