"""The state of one delegate: the subgraphs that it has been applied to, in any interpreter."""

from __future__ import annotations

import collections
import ctypes
import itertools
import os
import weakref
from collections.abc import Callable
from pathlib import Path

from ..cache.subgraphs import CachedSubgraph
from ..graph.plan.claim import Claim
from ..jit.imports import late_import
from ..ops.core.errors import Unsupported
from ..ops.target.tiers import Target
from ..system import host
from ..system.logs import logger
from ..tflite import abi
from ..tflite.internals.origin import Origin
from . import boards, decompositions, leases
from .deciding import decide
from .leases import Lease
from .options import MAX_THREADS, Options
from .partition import Partition, held_partitions, running_partitions
from .runtime_subgraph import RuntimeSubgraph
from .subgraph import Policy, Subgraph

# The runtime never says when a subgraph without a partition dies, so reports get the latest few.
_KEPT_UNCLAIMED = 16


class DelegateState:
    """Subgraphs are known here by the addresses of their contexts."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.policy = Policy(hands_back=options.fallback and not options.ahead)
        # This gets the address of each subgraph's context, whether or not it is then claimed.
        self.on_offer: Callable[[int], None] | None = None
        self.on_claim: Callable[[Subgraph], None] | None = None
        # A host that knows sets this to the model's file, or to "" for the program's own buffer.
        self.model_path: str | None = None
        self.reason_declined = ""  # This says why a whole subgraph was last declined.
        self._numbers = itertools.count()
        # A subgraph lives for as long as its partitions do.
        self._subgraphs: dict[int, weakref.ref[Subgraph]] = {}
        self._unclaimed: collections.deque[Subgraph] = collections.deque(maxlen=_KEPT_UNCLAIMED)
        self._loop_bodies: set[int] = set()  # The runtime has yet to offer us these subgraphs.

    def choose_nodes(
        self, context: abi.Context, keeps_all: bool, has_no_delegate: bool
    ) -> Subgraph:
        """Decide on a subgraph's nodes. With `keeps_all`, its plans write every inner tensor."""
        options = self.options
        address = ctypes.addressof(context)
        is_inlined = bool(self._subgraphs) and address in self._inlined()
        in_loop = address in self._loop_bodies
        self._loop_bodies.discard(address)
        origin = self._origin(context)
        target = self._target(context, origin)
        source = RuntimeSubgraph(context, origin, target, in_loop, keeps_all, has_no_delegate)
        lease, cached, reason = self._lease(source, target, is_inlined)
        claim = lease.claim
        subgraph = Subgraph(
            next(self._numbers), source, lease, cached, is_inlined, self.policy, options.profiling
        )
        if options.dot_path:
            subgraph.on_plan = self.write_dot
        if claim.loop_bodies:
            self._loop_bodies |= origin.callees(context, claim.loop_bodies)
        if not is_inlined:
            if reason:
                self.note_declined(reason)
            self._announce(claim, lease.target)
        if claim.declined and not claim.accepted:
            self._unclaimed.append(subgraph)
        subgraphs = self._subgraphs  # The callback must not refer to `self`.
        subgraphs[address] = weakref.ref(subgraph, lambda _: subgraphs.pop(address, None))
        if self.on_claim:
            self.on_claim(subgraph)
        return subgraph

    def note_declined(self, reason: str) -> None:
        """Warn that a whole subgraph is declined, unless the last one was for the same reason."""
        if reason != self.reason_declined:
            self.reason_declined = reason
            logger.warning("the runtime runs this model without the delegate: %s", reason)

    def skips(self, context: abi.Context, is_empty: bool) -> bool:
        """Hear of a subgraph, and return whether it needs no claim.

        It may have no nodes, or never be run. It may also have our
        partitions already, as when an interpreter lists a delegate twice.
        """
        address = ctypes.addressof(context)
        if self.on_offer:
            self.on_offer(address)
        is_skipped = is_empty
        if not is_empty and (live := self._live()):
            is_ours = address in live and bool(held_partitions(live[address]))
            is_skipped = is_ours or decompositions.is_never_run(context, live.values())
        if is_skipped:
            self._loop_bodies.discard(address)
        return is_skipped

    def subgraphs(self) -> list[Subgraph]:
        """Return the subgraphs that reports show.

        An inlined subgraph is claimed too, if it may have other callers. It is shown only once
        one of them has run it.
        """
        inlined = self._inlined()
        shown = [
            subgraph
            for address, subgraph in self._live().items()
            if address not in inlined or any(p.has_run for p in held_partitions(subgraph))
        ]
        return sorted(shown, key=lambda subgraph: subgraph.number)

    def partitions(self) -> list[Partition]:
        return running_partitions(self.subgraphs())

    def write_dot(self) -> None:
        """Write the file that the option `serialize-to-dot` names, if it names one."""
        if self.options.dot_path:
            dot = late_import("delegate.reporting").report(self.options, self.subgraphs()).dot()
            try:
                Path(self.options.dot_path).write_text(dot, encoding="utf-8")
            except OSError as error:
                raise Unsupported(f"serialize-to-dot cannot write its file: {error}") from None

    def _lease(
        self, source: RuntimeSubgraph, target: Target, is_inlined: bool
    ) -> tuple[Lease, CachedSubgraph | None, str]:
        """Return a dead interpreter's lease, or else a new one with what `decide` has returned."""
        options = self.options
        is_watched = options.ahead or options.profiling or options.dot_path
        model = None if is_watched else source.recent
        lease = leases.take(model.spare_leases, source.identity, target) if model else None
        cached, reason = None, ""
        if lease and source.confirms(lease.claim, is_same_runtime=True):
            source.shapes = lease.shapes
            lease.resume_threads()
        else:
            source.read_shapes()
            cached, reason = decide(source, target, options.ahead, is_inlined)
            lease = Lease(source.identity, source.shapes, cached.claim, cached.target)
            is_held = model and model.claims.get(source.key) is cached.claim
            if not (is_held and cached.target == target):
                model = None  # The decision may be peculiar to this interpreter.
        lease.spares = model.spare_leases if model else None
        return lease, cached, reason

    def _announce(self, claim: Claim, target: Target) -> None:
        """Log the claim, and raise if it declines a node though the options forbid that."""
        declined = [f"{claim.nodes[index]}: {why}" for index, why in claim.declined.items()]
        logger.info(
            "tier %s, threads %d: claimed %d of %d nodes",
            *(target.tier.name, target.threads, len(claim.accepted), len(claim.nodes)),
        )
        for item in declined:
            logger.info("declined %s", item)
        if declined and not self.options.fallback:
            raise Unsupported(
                "disable-tflite-runtime-fallback is set, but these nodes were declined:\n"
                + "\n".join(f"  {item}" for item in declined)
            )

    def _target(self, context: abi.Context, origin: Origin) -> Target:
        """Describe the machine, unless that was done for a model that this process still holds."""
        options = self.options
        threads = options.threads or max(context.recommended_num_threads, 1)
        if options.every_core and threads == 1:
            threads = host.usable_cores()
        threads = min(threads, MAX_THREADS)
        targets = origin.recent.targets if origin.recent and origin.recent.claims else {}
        key = options, threads, os.environ.get(boards.ALGORITHM_VARIABLE)
        if not (target := targets.get(key)):
            tier = options.tier_for(context)
            target = targets[key] = boards.make_target(
                tier, threads, options.fuse, options.fast_math
            )
        return target

    def _origin(self, context: abi.Context) -> Origin:
        """Return the Origin that the interpreter's other subgraphs have, or else a new one.

        Addresses are reused, so an Origin counts only while the runtime holds a partition of it.
        """
        for subgraph in self._live().values():
            if subgraph.origin.is_shared_with(context) and held_partitions(subgraph):
                return subgraph.origin
        return Origin(context, self.model_path)

    def _live(self) -> dict[int, Subgraph]:
        references = self._subgraphs.copy().items()
        return {address: subgraph for address, ref in references if (subgraph := ref())}

    def _inlined(self) -> set[int]:
        """Return the subgraphs whose nodes a caller's partition has taken in."""
        callers = (s for s in self._live().values() if s.replaced_contexts and held_partitions(s))
        return {address for caller in callers for address in caller.replaced_contexts}
