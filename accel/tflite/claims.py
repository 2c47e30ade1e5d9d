"""What one delegate has claimed and declined, subgraph by subgraph."""

from __future__ import annotations

import collections
import ctypes
import functools
import itertools
import weakref
from collections.abc import Callable
from pathlib import Path

from .. import host
from ..graph.builder import Selection, drop_dead_constants, select
from ..jit.executable import NoKernels, require_executable_memory
from ..logs import log
from ..ops.core.errors import Unsupported
from ..ops.core.model import Node
from ..ops.core.tiers import Target
from ..options import MAX_THREADS, Options
from ..report import DeclinedNode, Report
from ..runtime.linker import evaluate, node_entries
from ..runtime.workspace import Workspace
from . import abi
from .calls import Calls
from .describe import source_nodes
from .partition import Partition, Subgraph
from .reader import (
    LoadedModel,
    model_of,
    preview_partitions,
    read_nodes,
    subgraph_contexts,
    tensor_reader,
)
from .variables import Variables

# The runtime never says when a subgraph without a partition dies, so the latest few are kept.
_KEPT_UNCLAIMED = 16


class Claims:
    def __init__(self, options: Options) -> None:
        self.options = options
        self._numbers = itertools.count()
        # By context. A subgraph lives as long as its partitions do.
        self._subgraphs: dict[int, weakref.ref[Subgraph]] = {}
        self._unclaimed: collections.deque[Subgraph] = collections.deque(maxlen=_KEPT_UNCLAIMED)
        self._loop_bodies: set[int] = set()  # contexts that are yet to come
        self._hindrance = ""  # the latest that was warned of

    def choose_nodes(self, context: abi.Context) -> Subgraph:
        options = self.options
        threads = self._thread_count(context)
        target = Target(
            options.tier,
            threads,
            fuse=options.fuse,
            fast_math=options.fast_math,
            **host.cache_sizes(),
        )
        model = self._loaded_model(context)
        nodes = read_nodes(context, tensor_reader(context, model))
        calls = Calls(context, model, nodes)
        in_loop = self._note_loops(context, nodes)

        @functools.cache
        def subgraph_outputs() -> set[int]:
            """With every node in one partition, its outputs are the subgraph's own."""
            whole = preview_partitions(context, [node.index for node in nodes])
            return {index for _, indices in whole for index in indices}

        def fold(constants: list[Node]) -> None:
            select(constants, {}, set, lambda _: [], run, model.allowance)

        run = functools.partial(evaluate, target=target)
        variables = Variables(context, model, nodes, fold)
        choose = functools.partial(
            select,
            nodes,
            calls.parts | variables.parts,
            subgraph_outputs,
            functools.partial(preview_partitions, context),
            run,
            model.allowance,
            in_loop,
            together=variables.parts.keys(),
        )
        selection = self._if_runnable(nodes, choose, target)
        accepted, lasting = selection.accepted, variables.settle(selection.accepted)
        number, sources = next(self._numbers), source_nodes(nodes)
        declined = [DeclinedNode(number, sources[n.index], why) for n, why in selection.declined]
        is_inlined = ctypes.addressof(context) in self._inlined()
        if not is_inlined:
            claimed = f"{len(accepted)} of {len(nodes)} nodes"
            log.info("tier %s, threads %d: claimed %s", options.tier.name, threads, claimed)
            for item in declined:
                log.info("declined %s", item)
        if declined and not (options.fallback or is_inlined):
            raise Unsupported(
                "disable-tflite-runtime-fallback is set, but these nodes were declined:\n"
                + "\n".join(f"  {item}" for item in declined)
            )
        outputs = subgraph_outputs() if selection.accepted else set()
        drop_dead_constants([part for parts in accepted.values() for part in parts], outputs)
        called = {address for index in accepted for address in calls.contexts.get(index, ())}
        subgraph = Subgraph(
            number,
            model if selection.accepted else LoadedModel(None),
            accepted,
            sources,
            declined,
            outputs,
            called | variables.contexts,
            lasting,
            target,
            Workspace(target),
            timed=options.profiling,
            on_plan=self.write_dot,
        )
        if declined and not selection.accepted:
            self._unclaimed.append(subgraph)
        address, subgraphs = ctypes.addressof(context), self._subgraphs
        subgraphs[address] = weakref.ref(subgraph, lambda _: subgraphs.pop(address, None))
        return subgraph

    def has_claimed(self, context: abi.Context) -> bool:
        """As when an interpreter lists the delegate twice."""
        reference = self._subgraphs.get(ctypes.addressof(context))
        subgraph = reference() if reference else None
        claimed = bool(subgraph and subgraph.held_partitions())
        if claimed:
            self._loop_bodies.discard(ctypes.addressof(context))
        return claimed

    def _thread_count(self, context: abi.Context) -> int:
        threads = self.options.threads or max(context.recommended_num_threads, 1)
        if self.options.every_core and threads == 1:
            threads = host.usable_cores()
        return min(threads, MAX_THREADS)

    def _if_runnable(
        self, nodes: list[Node], choose: Callable[[], Selection], target: Target
    ) -> Selection:
        try:
            selection = choose()
            if selection.accepted:  # see that kernels compile and load, while we can still decline
                require_executable_memory()
                node_entries(target.tier)
        except NoKernels as cause:
            if str(cause) != self._hindrance:
                log.warning("the runtime runs this model without the delegate: %s", cause)
            self._hindrance = str(cause)
            return Selection(declined=[(node, self._hindrance) for node in nodes])
        return selection

    def _loaded_model(self, context: abi.Context) -> LoadedModel:
        """Addresses are reused, so only a partition that the runtime holds can vouch for one."""
        address = model_of(context)
        models = (each.model for each in self._live().values() if each.held_partitions())
        return next((m for m in models if address and m.address == address), LoadedModel(address))

    def _note_loops(self, context: abi.Context, nodes: list[Node]) -> bool:
        """Whether the subgraph runs inside a loop. Its caller came earlier."""
        in_loop = ctypes.addressof(context) in self._loop_bodies
        self._loop_bodies.discard(ctypes.addressof(context))
        names = ("WHILE", "IF", "STABLEHLO_COMPOSITE") if in_loop else ("WHILE",)
        callers = [node for node in nodes if node.name in names]
        called = [number for node in callers for number in node.options.subgraphs]
        self._loop_bodies.update(subgraph_contexts(context, called))
        return in_loop

    def _live(self) -> dict[int, Subgraph]:
        return {at: subgraph for at, ref in self._subgraphs.copy().items() if (subgraph := ref())}

    def _inlined(self) -> set[int]:
        callers = (each for each in self._live().values() if each.held_partitions())
        return {address for caller in callers for address in caller.inlined}

    def subgraphs(self) -> list[Subgraph]:
        """We claim an inlined subgraph too, since it may have other callers. It counts only
        once one of them has run it."""
        inlined = self._inlined()
        shown = [
            subgraph
            for address, subgraph in self._live().items()
            if address not in inlined or any(each.has_run for each in subgraph.held_partitions())
        ]
        return sorted(shown, key=lambda subgraph: subgraph.number)

    def partitions(self) -> list[Partition]:
        references = [ref for subgraph in self.subgraphs() for ref in subgraph.partitions]
        return [partition for ref in references if (partition := ref())]

    def report(self) -> Report:
        subgraphs = self.subgraphs()
        return Report(
            self.options.tier.name,
            max((each.target.threads for each in subgraphs), default=self.options.threads or 1),
            tuple(partition.report() for partition in self.partitions()),
            tuple(item for subgraph in subgraphs for item in subgraph.declined),
        )

    def write_dot(self) -> None:
        if self.options.dot_path:
            try:
                Path(self.options.dot_path).write_text(self.report().dot(), encoding="utf-8")
            except OSError as error:
                raise Unsupported(f"serialize-to-dot cannot write its file: {error}") from None
