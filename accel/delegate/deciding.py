"""Decide what to claim of a subgraph. Nodes are declined now if their kernels could not be had."""

from __future__ import annotations

import contextlib
import functools
from typing import TYPE_CHECKING

from ..cache import toolchain
from ..graph.plan.format import Plan
from ..graph.plan.request import History
from ..jit import loader
from ..jit.executable import NoCompiler, NoKernels
from ..ops.core.errors import Unsupported
from ..ops.target.tiers import Target
from ..runtime.linker import PersistentMemory, node_entries, node_kernels
from ..tflite import abi
from ..tflite.contexts import is_first_subgraph, preview_partitions
from . import boards
from .options import Options
from .planner import Planner, read_request
from .recall import Recall

if TYPE_CHECKING:
    from .choosing import Choice


class Decision:
    def __init__(self, planner: Planner, reason_declined: str = "") -> None:
        self.planner = planner
        self.reason_declined = reason_declined  # why every node is declined, whatever it is
        self.rehearsal: Planner | None = None  # for another machine, and asked for each plan too
        self.persistent: PersistentMemory = {}  # the memory of the model's variables
        self.tried: list[Plan] = []  # they keep the cache's weights mapped
        self.recall: Recall | None = None  # if the claim holds for any interpreter of the model
        self.stored_ends = -1  # how many it had in the cache

    def remember(self) -> None:
        """Once its partitions are made."""
        if self.recall and len(self.planner.claim.io) > self.stored_ends:
            self.recall.remember(self.planner.claim)
        if self.planner.claim.accepted:
            toolchain.remember()


def decide(
    context: abi.Context, recall: Recall, target: Target, options: Options, is_inlined: bool
) -> Decision:
    claim = None if options.board else recall.claim()
    if options.ahead and is_first_subgraph(context):
        recall.origin.store_copy()
    try:
        if claim:
            decision = Decision(Planner(recall, claim, target, None))
            decision.recall, decision.stored_ends = recall, len(claim.io)
        else:
            choice = recall.choice(target, target)
            claim = choice.claim()
            decision = _choose(context, recall, choice, options.board)
        _try(context, decision, options.ahead, is_inlined)
    except NoKernels as cause:
        assert claim
        why = boards.advice(target, str(cause)) if isinstance(cause, NoCompiler) else str(cause)
        decision = Decision(Planner(recall, claim.declining(why), target, None), why)
    if holding := decision.planner.claim.holding:
        decision.persistent = loader.late_import("delegate.variable_memory").settle(
            context, holding
        )
    return decision


def _choose(context: abi.Context, recall: Recall, choice: Choice, board: Target | None) -> Decision:
    preview, target = functools.partial(preview_partitions, context), choice.target
    decision = Decision(Planner(recall, choice.select(preview), target, choice))
    decision.recall = recall if choice.is_about_the_model else None
    if board:
        decision.planner.forgo_cache()
        theirs = recall.choice(board._replace(threads=target.threads), target)
        claim = theirs.select(preview)
        decision.rehearsal = Planner(recall, claim, theirs.target, theirs, runs=False)
    return decision


def _try(context: abi.Context, decision: Decision, is_ahead: bool, is_inlined: bool) -> None:
    """Raises NoKernels while the nodes can still be declined.

    With no compiler, that takes a plan of each partition for its stored shapes. So `compile` makes
    those too, or notes that the shapes are mere placeholders.
    """
    planner = decision.rehearsal or decision.planner
    if not (accepted := planner.claim.accepted):
        return
    tier, reason_declined = decision.planner.target.tier, toolchain.why_no_compiler()
    is_cold = not all(map(loader.is_at_hand, node_kernels(tier)))
    if is_cold and not (reason_declined or is_ahead or is_inlined):
        _compile_early(context, planner)
    node_entries(tier)
    if reason_declined and is_inlined:  # it has kernels only as a part of its caller
        raise NoCompiler(reason_declined)
    is_tried = reason_declined or (is_ahead and not is_inlined)
    for subset in preview_partitions(context, accepted) if is_tried else ():
        try:
            if not planner.has_placeholders(subset):
                request = read_request(context, planner.io(subset), History())
                decision.tried.append(next(planner.candidates(subset, request))[0])
        except Unsupported:
            if reason_declined:
                raise NoCompiler(reason_declined) from None
            planner.note_placeholders(subset)


def _compile_early(context: abi.Context, planner: Planner) -> None:
    """The executor's kernels are needed now, and are too few to share among the cores. So those of
    the largest partition join them."""
    if not loader.late_import("jit.helper_pool").can_share():
        return
    subsets = preview_partitions(context, planner.claim.accepted)
    subset = max(subsets, key=lambda each: len(each.nodes))
    with contextlib.suppress(Exception):  # a fault counts only if the program uses these shapes
        planner.compile_for(subset, read_request(context, planner.io(subset), History()))
