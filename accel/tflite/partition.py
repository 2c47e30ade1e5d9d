"""A delegated partition: its programs, and what native code asks of Python to get another."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable

import numpy as np

from .. import boards
from ..graph.history import Given, History
from ..jit.executable import NoCompiler
from ..ops.core.elements import INT64
from ..ops.core.errors import Unsupported
from ..runtime.linker import Program
from ..runtime.structs import NEED_PLAN, NEED_ROOM, SLOT, records
from ..runtime.workspace import Workspace
from . import abi, collector
from .contexts import data_of, name_of
from .deciding import Decision
from .decisions import Piece
from .origin import Origin
from .planner import Planner, read_request

_KEPT_PROGRAMS = 32


class Subgraph:
    """What the partitions of one subgraph share."""

    def __init__(
        self,
        number: int,
        origin: Origin,
        decision: Decision,
        inlined: set[int],
        workspace: Workspace,
        timed: bool,
        on_plan: Callable[[], None],
    ) -> None:
        self.number, self.origin, self.decision = number, origin, decision
        self.inlined = inlined  # the contexts of the subgraphs that its nodes call
        self.workspace, self.timed = workspace, timed
        self.on_plan = on_plan  # called when the last partition has a new plan
        self.partitions: list[weakref.ref[Partition]] = []  # the runtime owns them

    @property
    def planner(self) -> Planner:
        return self.decision.planner

    def held_partitions(self) -> list[Partition]:
        return [each for ref in self.partitions if (each := ref()) and not each.is_freed]


class Partition:
    def __init__(self, subgraph: Subgraph, piece: Piece) -> None:
        self.subgraph, self._piece = subgraph, piece
        self.is_freed = False
        self.sources = [subgraph.planner.claim.sources[index] for index in piece.nodes]
        self._ends = ends = subgraph.planner.ends(piece)
        self._indices = np.array([*ends.watched, *ends.outputs], INT64)
        self.slot = records(SLOT)
        self.slot["tensors"] = self._indices.ctypes.data
        self.slot["watched_count"], self.slot["output_count"] = len(ends.watched), len(ends.outputs)
        self._programs: dict[int, Program] = {}  # by address, the oldest first
        self._history, self._plans_made = History(), 0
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

    def answer(self, context: abi.Context, need: int) -> None:
        if need == NEED_PLAN:
            with collector.paused_for(context.tensors_size):
                self._add_program(context)
        elif need == NEED_ROOM and self.program:
            self.program.make_room()
        else:
            self._explain(context)

    def _explain(self, context: abi.Context) -> None:
        for index in (*self._ends.inputs, *self._ends.outputs):
            data = data_of(raw := context.tensors[index])
            if data is None or (data.size and data.nbytes != raw.bytes):
                raise Unsupported(f"tensor {name_of(raw)!r} has no memory to match its shape")
        raise RuntimeError("a plan does not hold for the shapes that it was made on")

    def _add_program(self, context: abi.Context) -> None:
        kept = list(self._programs.values())[1 - _KEPT_PROGRAMS :]
        if self._plans_made == 1 and not kept[0].record["has_run"]:
            kept, self._history = [], History()  # those shapes were a mere placeholder
        subgraph = self.subgraph
        program = self._program_for(read_request(context, self._ends, self._history))
        self._programs = {each.address: each for each in (*kept, program)}
        self._plans_made += 1
        for earlier, later in itertools.pairwise(self._programs.values()):
            earlier.record["next"] = later.address
        self.slot["programs"], self.slot["program"] = next(iter(self._programs)), program.address
        if subgraph.partitions[-1]() is self:
            subgraph.decision.tried.clear()
            subgraph.planner.rest()
            subgraph.on_plan()

    def _program_for(self, request: list[Given]) -> Program:
        subgraph, decision = self.subgraph, self.subgraph.decision
        if decision.rehearsal:
            next(decision.rehearsal.candidates(self._piece, request))
        try:
            for plan, is_made_for_it in subgraph.planner.candidates(self._piece, request):
                program = Program(plan, subgraph.workspace, decision.lasting, subgraph.timed)
                if is_made_for_it or program.holds_for(request):
                    break
        except NoCompiler as cause:
            shapes = ", ".join(str(list(given.shape)) for given in request)
            advice = boards.advice(subgraph.planner.target, str(cause))
            raise Unsupported(f"{self.sources[0]} cannot run on {shapes}: {advice}") from None
        return program
