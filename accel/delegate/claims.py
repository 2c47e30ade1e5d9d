"""What one delegate has claimed and declined, subgraph by subgraph."""

from __future__ import annotations

import collections
import ctypes
import itertools
import weakref
from collections.abc import Callable
from pathlib import Path

from ..graph.plan.claim import Claim
from ..jit import loader
from ..ops.core.errors import Unsupported
from ..ops.target.tiers import Target
from ..system import host
from ..system.logs import logger
from ..tflite import abi
from ..tflite.contexts import is_first_subgraph, subgraph_contexts
from ..tflite.internals.origin import Origin, address_of
from . import boards
from .deciding import decide
from .options import MAX_THREADS, Options
from .partition import Partition, Policy, Subgraph
from .recall import Recall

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
        self.reason_declined = ""  # the latest that was warned of
        self.policy = Policy(hands_back=options.fallback and not options.ahead)
        self.on_claim: Callable[[Subgraph], None] | None = None

    def choose_nodes(self, context: abi.Context, keeps_all: bool) -> Subgraph:
        options, address = self.options, ctypes.addressof(context)
        is_inlined, in_loop = address in self._inlined(), address in self._loop_bodies
        self._loop_bodies.discard(address)
        target, origin = self._target(context), self._origin(context)
        recall = Recall(context, origin, in_loop, options.ahead, keeps_all)
        decision = decide(context, recall, target, options, is_inlined)
        claim = decision.planner.claim
        if decision.reason_declined not in ("", self.reason_declined) and not is_inlined:
            self.reason_declined = decision.reason_declined
            logger.warning(
                "the runtime runs this model without the delegate: %s", self.reason_declined
            )
        self._loop_bodies.update(subgraph_contexts(context, claim.loop_bodies))
        if not is_inlined:
            self._announce(claim, target)
        subgraph = Subgraph(
            next(self._numbers),
            context,
            origin,
            decision,
            {*subgraph_contexts(context, claim.replaced)},
            claim.cleared if claim.cleared and is_first_subgraph(context) else (),
            self.policy,
            timed=options.profiling,
            on_plan=self.write_dot,
        )
        if claim.declined and not claim.accepted:
            self._unclaimed.append(subgraph)
        subgraphs = self._subgraphs
        subgraphs[address] = weakref.ref(subgraph, lambda _: subgraphs.pop(address, None))
        if self.on_claim:
            self.on_claim(subgraph)
        return subgraph

    def _announce(self, claim: Claim, target: Target) -> None:
        declined = [f"{claim.sources[index]}: {why}" for index, why in claim.declined.items()]
        claimed = f"{len(claim.accepted)} of {len(claim.sources)} nodes"
        logger.info("tier %s, threads %d: claimed %s", target.tier.name, target.threads, claimed)
        for item in declined:
            logger.info("declined %s", item)
        if declined and not self.options.fallback:
            raise Unsupported(
                "disable-tflite-runtime-fallback is set, but these nodes were declined:\n"
                + "\n".join(f"  {item}" for item in declined)
            )

    def has_claimed(self, context: abi.Context) -> bool:
        """As when an interpreter lists the delegate twice."""
        reference = self._subgraphs.get(ctypes.addressof(context))
        subgraph = reference() if reference else None
        claimed = bool(subgraph and subgraph.held_partitions())
        if claimed:
            self._loop_bodies.discard(ctypes.addressof(context))
        return claimed

    def _target(self, context: abi.Context) -> Target:
        options = self.options
        threads = options.threads or max(context.recommended_num_threads, 1)
        if options.every_core and threads == 1:
            threads = host.usable_cores()
        threads = min(threads, MAX_THREADS)
        return boards.make_target(options.tier, threads, options.fuse, options.fast_math)

    def _origin(self, context: abi.Context) -> Origin:
        """Addresses are reused, so only a partition that the runtime holds can vouch for one."""
        address = address_of(context)
        known = (each.origin for each in self._live().values() if each.held_partitions())
        found = next((each for each in known if address and each.address == address), None)
        return found or Origin(address, context)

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
        """Those that are not handed back to the runtime."""
        references = [ref for subgraph in self.subgraphs() for ref in subgraph.partitions]
        return [each for ref in references if (each := ref()) and not each.refusal]

    def write_dot(self) -> None:
        if self.options.dot_path:
            dot = loader.late_import("delegate.reporting").report(self).dot()
            try:
                Path(self.options.dot_path).write_text(dot, encoding="utf-8")
            except OSError as error:
                raise Unsupported(f"serialize-to-dot cannot write its file: {error}") from None
