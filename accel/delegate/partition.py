"""A delegated partition, which is one node to the runtime.

The node's `prepare` and `invoke` are native code, which reads the partition's `slot`, a record that
`runtime/structs.py` defines. In a steady state they never call Python. When they need a plan,
memory or threads, or when some shapes recur, they call `answer`. A program is a linked plan.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ..cache import toolchain
from ..cache.subgraphs import CachedSubgraph
from ..cache.toolchain import NoCompiler
from ..graph.plan.claim import NodeInfo, NodeSubset
from ..graph.plan.request import History, InputSpec, Request, fixed
from ..jit.imports import late_import
from ..ops.core.errors import Unsupported, require
from ..runtime import structs
from ..runtime.linker import Program, SavedRun
from ..system.logs import logger
from ..tflite.contexts import data_of, name_of, read_request
from . import boards
from .leases import FirstProgram
from .programs import Programs
from .recurrence import Recurrence
from .subgraph import Subgraph
from .tensor_memory import ClearedInputs, KeptTensors

if TYPE_CHECKING:
    from .handback import RuntimeNodes

_KEPT_REFUSALS = 32  # A partition remembers this many requests that have no plan.
_TOO_MANY_PLANS = "each shape needs a plan of its own, and the limit on plans has been reached"


class Partition:
    """Keeps a partition's programs, and gets another when none holds for the input shapes."""

    def __init__(self, subgraph: Subgraph, subset: NodeSubset, prepare: int, ask: int) -> None:
        """`prepare` and `ask` are the addresses of the C functions that the slot needs."""
        self.subgraph, self.subset = subgraph, subset
        self._keeping: CachedSubgraph | None = None  # Its plans write the tensors of `keep`.
        self.is_freed = False
        self.io = subgraph.claim.io.get(subset) or self.cached.io(subset)
        self._recurrence = Recurrence(len(subset.nodes))
        # This is a dead interpreter's plan, until the partition needs another.
        self._inherited = subgraph.lease.first_programs.get(subset)
        if self._inherited:
            self._programs, self._history = self._inherited.programs, self._inherited.history
            self._restart_program()
        else:
            self._programs = Programs(subset, self.io, self._recurrence.runs, prepare, ask)
            self._history = History()
        self.slot, self.address = self._programs.slot, self._programs.address
        self._plans_made = 0
        self._refusals: dict[tuple[InputSpec, ...], str] = {}  # These requests have no plan.
        self._runtime_nodes: RuntimeNodes | None = None
        self._has_warned = False

        # This program saved the latest run. It is held here, since `keep` may have replaced it.
        self._saver: Program | None = None
        self._inner = KeptTensors(subgraph.context)
        self._inputs: ClearedInputs | None = None
        self.slot["save_limit"] = subgraph.policy.save_limit
        subgraph.partitions.append(weakref.ref(self))

    def __str__(self) -> str:
        return f"{len(self.nodes)} nodes, from {self.nodes[0]} to {self.nodes[-1]}"

    @property
    def nodes(self) -> list[NodeInfo]:
        return [self.subgraph.claim.nodes[index] for index in self.subset.nodes]

    @property
    def cached(self) -> CachedSubgraph:
        return self._keeping or self.subgraph.cached

    @property
    def has_run(self) -> bool:
        return any(program.record["has_run"] for program in self._programs)

    @property
    def program(self) -> Program | None:
        """The program for the latest shapes."""
        return self._programs.at(self.slot["program"].item())

    @property
    def refusal(self) -> str:
        """Why the runtime's kernels run the partition for the latest shapes, if they do."""
        return self._runtime_nodes.reason if self._runtime_nodes else ""

    def take_tensors(self) -> None:
        """Move some tensors out of the runtime's arena. Even if that fails, `free` must follow."""
        subgraph = self.subgraph
        self._take_inner_tensors()
        # Only the first node is sure to be prepared before the program sets its inputs.
        if subgraph.cleared and 0 in self.subset.nodes:
            self._inputs = ClearedInputs(subgraph.context)
            self.slot["cleared"] = self._inputs.take(subgraph.cleared)
            self.slot["cleared_count"] = len(subgraph.cleared)

    def follow_policy(self) -> None:
        """Pass the policy's limit on saved runs on to native code."""
        self.slot["save_limit"] = limit = self.subgraph.policy.save_limit
        if not limit:
            self._programs.resize_saved(0)

    def free(self) -> None:
        """Give the runtime its tensors back, since it may now give the nodes to other kernels."""
        self.is_freed = True
        self._programs.make_idle()
        self._inner.give_back()
        if self._inputs:
            self._inputs.give_back()
        if self._runtime_nodes:
            self._runtime_nodes.free()

    def check_for_edits(self) -> None:
        """Forget an inherited plan before its first run, if the program has changed a constant."""
        if self.subgraph.origin.is_edited:
            self._withdraw_from_lease()
        self.slot["needs_edit_check"] = 0

    def answer(self, need: int) -> None:
        """Do what native code asks for."""
        if need == structs.NEED_PLAN:
            self._plan_or_hand_back()
        elif need == structs.NEED_END_OF_PLANNING:
            self._end_planning()
        elif need == structs.NEED_BETTER_PLAN:
            self._plan_for_recurring_shapes()
        elif need == structs.NEED_WORKSPACE and self.program:
            self.program.make_room()
        elif need == structs.NEED_SAVE_BUFFER and self.program:
            self._programs.resize_saved(sum(self.program.source_bytes))
        elif need == structs.NEED_THREADS:
            self.subgraph.workspace.pool.start()
        elif need == structs.NEED_RUNTIME_INVOKE and self._runtime_nodes:
            self._runtime_nodes.invoke()
            shapes = self._programs.present_shapes
            if shapes is not None and self.refusal == _TOO_MANY_PLANS:
                shapes["runs"] += 1
                self.slot["may_reclaim"] = shapes["runs"] >= self._recurrence.runs
        elif need == structs.NEED_RECLAIM and self._runtime_nodes:
            self._runtime_nodes.release()
            self._take_inner_tensors()
            self.slot["handed_back"] = self.slot["may_reclaim"] = 0
        else:
            self._explain_failure()

    def saved_run(self) -> SavedRun | None:
        """Return what the latest run started from, if it saved that."""
        address = self.slot["saved_by"].item()
        self._saver = (self._programs.at(address) or self._saver) if address else None
        return self._saver.unpack(self._programs.saved) if self._saver else None

    def request(self, saved: SavedRun | None = None) -> list[InputSpec]:
        """Return the request for the inputs as they are now, or as they were in a saved run."""
        inputs = saved.inputs if saved else {}
        return read_request(self.subgraph.context, self.io, self._history, inputs)

    def keep(self, tensors: frozenset[int]) -> None:
        """Plan anew, so that every later run writes these inner tensors."""
        self._withdraw_from_lease()
        cached = self.cached.keeping(tensors)
        program = self._program_for(cached, self.request(self.saved_run()))
        self._keeping, self.io = cached, cached.io(self.subset)
        self._take_inner_tensors()
        self._use(program, is_alone=True)
        cached.release_memory()

    def _restart_program(self) -> None:
        """Bind the inherited program to this interpreter. `prepare` still tests its guards."""
        program, subgraph = self._programs.restart(), self.subgraph
        program.bind_variables(subgraph.persistent)
        if relocation := subgraph.origin.relocation:  # The model is in the application's own bytes.
            program.relocate(relocation)
            self._programs.slot["needs_edit_check"] = 1

    def _add_to_lease(self, request: Request, program: Program) -> None:
        """Tell the lease of a new program, if the process holds its plan."""
        lease, subset, plan = self.subgraph.lease, self.subset, program.plan
        if lease.spares is None or self._keeping or not self.cached.stored(subset).is_held(plan):
            return
        lease.planned.add(subset)
        if self._programs.has_one_fixed and not self._runtime_nodes:
            first = FirstProgram(self._programs, self._history, request, plan.shared_cycles)
            lease.first_programs[subset] = first

    def _withdraw_from_lease(self) -> None:
        """Take the programs out of the lease, before anything changes them.

        An inherited plan that has run counts as this partition's first. Otherwise it is forgotten.
        """
        self.subgraph.lease.first_programs.pop(self.subset, None)
        if self._inherited and self.has_run:
            self._plans_made = 1
            # The first plan decides how the later ones pack their weights.
            self.cached.stored_fixed_plan(self.subset, self._inherited.request)
        elif self._inherited:
            self._programs.clear()
            self._history = History()
        self._inherited = None

    def _take_inner_tensors(self) -> None:
        self._inner.take([index for index in self.io.outputs if index not in self.subset.outputs])

    def _explain_failure(self) -> None:
        for index in (*self.io.inputs, *self.io.outputs):
            raw = self.subgraph.context.tensors[index]
            data = data_of(raw)
            if data is None or (data.size and data.nbytes != raw.bytes):
                raise Unsupported(f"tensor {name_of(raw)!r} has no memory to match its shape")
        raise RuntimeError("a new plan is not valid for the shapes that it was made for")

    def _plan_or_hand_back(self) -> None:
        """Get a program for the present shapes, or else have the runtime's kernels run them."""
        subgraph = self.subgraph
        self._withdraw_from_lease()
        had_placeholders = self._plans_made == 1 and not self.has_run
        if had_placeholders:  # The first shapes never ran, so they are forgotten.
            self._history = History()
        request = self.request()
        try:
            if (refusal := self._refusals.get(tuple(request))) is not None:
                raise Unsupported(refusal)
            self._require_room()
            program = self._program_for(self.cached, request)
            self._use(program, is_alone=had_placeholders)
            self._add_to_lease(request, program)
        except subgraph.policy.hands_back_on as cause:
            if not subgraph.policy.hands_back:
                raise
            self._hand_back(request, str(cause))
        if self._keeping:
            self._keeping.release_memory()
        last = subgraph.partitions[-1]()  # The runtime prepares the partitions in order.
        if last is self:
            self._end_planning()
        elif last:  # It may keep its plan, and would then not call Python.
            last.slot["ends_planning"], last.slot["ready"] = 1, 0

    def _end_planning(self) -> None:
        self.slot["ends_planning"] = 0
        self.subgraph.cached.release_memory()
        if self.subgraph.on_plan:
            self.subgraph.on_plan()

    def _require_room(self) -> None:
        """Refuse a plan that would push out another, unless it is likely to repay its making."""
        programs, recurrence = self._programs, self._recurrence
        if not (programs.is_full and self.subgraph.policy.hands_back):
            return
        latest, shapes = programs.latest, programs.present_shapes
        assert latest and shapes is not None
        if not recurrence.repays_planning(latest.plan):
            require(shapes["runs"].item() >= recurrence.runs, _TOO_MANY_PLANS)
            recurrence.note_plan()

    def _plan_for_recurring_shapes(self) -> None:
        """Give the shapes of the run that has just ended a plan of fixed sizes, if it is time."""
        program, shapes = self.program, self._programs.present_shapes
        if not (program and program.plan.has_variables and shapes is not None):
            return
        if (due := self._recurrence.runs_to_replace(program)) > shapes["runs"].item():
            shapes["due"] = due
            return
        self._recurrence.note_plan()
        try:
            # With no compiler, the plan to be had is the one that `compile` stored with its marks.
            request = fixed(self.request(), keeps_marks=bool(toolchain.why_no_compiler()))
            better = self._program_for(self.cached, request)
            if not better.plan.has_variables:
                self._programs.add(better)
                self.slot["ready"] = 0  # The next run prepares again, and finds it in the table.
        except Exception:  # The present program still holds, so nothing may fail the run.
            logger.debug("%s keeps its plan with variable sizes", self, exc_info=True)
        self.cached.release_memory()

    def _use(self, program: Program, is_alone: bool) -> None:
        """Make a program the one for the present shapes. If it `is_alone`, drop all others."""
        if is_alone:
            self._programs.clear()
        if program.plan.has_variables:
            self.slot["first_due"] = self._recurrence.fewest_runs(program.plan)
        self._programs.add(program)
        self._plans_made += 1
        self.slot["program"] = program.address

    def _program_for(self, cached: CachedSubgraph, request: Request) -> Program:
        subgraph = self.subgraph
        try:
            for plan, is_known_to_hold in cached.plans(self.subset, request):
                program = Program(plan, subgraph.workspace, subgraph.persistent, subgraph.timed)
                if is_known_to_hold or program.holds_for(request):
                    break
        except NoCompiler as cause:
            shapes = ", ".join(str(list(spec.shape)) for spec in request)
            advice = boards.advice(cached.target, str(cause))
            raise Unsupported(f"{self.nodes[0]} cannot run on {shapes}: {advice}") from None
        if relocation := subgraph.origin.relocation:
            program.relocate(relocation)
        if subgraph.request_log is not None:
            subgraph.request_log.append((self.subset, request))
        return program

    def _hand_back(self, request: Request, reason: str) -> None:
        """Have the runtime's kernels run the nodes. Raises if they refuse these shapes too."""
        if not self._runtime_nodes:
            subgraph, policy = self.subgraph, self.subgraph.policy
            self._runtime_nodes = late_import("delegate.handback").RuntimeNodes(
                subgraph.source,
                subgraph.claim,
                self.subset,
                self.io,
                subgraph.cleared,
                subgraph.persistent,
                keeps_tensors=lambda: bool(policy.save_limit),
            )
        assert self._runtime_nodes
        self._inner.give_back()
        self.slot["handed_back"] = 1
        self._runtime_nodes.prepare(reason)
        if not self._has_warned:
            self._has_warned = True
            logger.warning("the runtime's own kernels run %s, for some shapes: %s", self, reason)
        if reason != _TOO_MANY_PLANS:  # That may change, as the shapes recur.
            refusals = [*self._refusals.items(), (tuple(request), reason)]
            self._refusals = dict(refusals[-_KEPT_REFUSALS:])


def held_partitions(subgraph: Subgraph) -> list[Partition]:
    """Return the partitions that the runtime has not freed."""
    alive = filter(None, (ref() for ref in subgraph.partitions))
    return [partition for partition in alive if not partition.is_freed]


def running_partitions(subgraphs: Iterable[Subgraph]) -> list[Partition]:
    """Return the partitions of some subgraphs, but for those that are handed back."""
    alive = filter(None, (ref() for subgraph in subgraphs for ref in subgraph.partitions))
    return [partition for partition in alive if not partition.refusal]
