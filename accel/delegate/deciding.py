"""Decide what to claim of a subgraph.

A delegate cannot give up a node after its Prepare. So if this process could not get the kernels
that the accepted nodes need, they are all declined now.
"""

from __future__ import annotations

import contextlib

from ..cache import toolchain
from ..cache.subgraphs import CachedSubgraph
from ..cache.toolchain import NoCompiler, NoKernels
from ..graph.plan.claim import NodeSubset
from ..graph.plan.request import History
from ..jit import loader
from ..jit.imports import late_import
from ..ops.core.errors import Unsupported
from ..ops.target.tiers import Target
from ..runtime.linker import KernelSupply, node_entries, node_kernels
from ..tflite import abi
from ..tflite.contexts import read_request
from . import boards
from .runtime_subgraph import RuntimeSubgraph


def decide(
    source: RuntimeSubgraph, target: Target, is_ahead: bool, is_inlined: bool
) -> tuple[CachedSubgraph, str]:
    """Return the compiled subgraph, with the reason if it declines every node for lack of kernels.

    An inlined subgraph is one whose nodes a caller's partition has taken in.
    """
    kernels = KernelSupply(target.tier)
    cached = None
    try:
        if is_ahead:
            cached = open_ahead(source, target, kernels, is_inlined)
        else:
            cached = CachedSubgraph.open(source, target, kernels)
        if cached.claim.accepted:
            _require_kernels(source.context, cached, is_ahead, is_inlined)
    except NoKernels as cause:
        reason = boards.advice(target, str(cause)) if isinstance(cause, NoCompiler) else str(cause)
        claim = cached.claim if cached else source.empty_claim()
        return CachedSubgraph(source, target, kernels, claim.declining_all(reason)), reason
    return cached, ""


def open_ahead(
    source: RuntimeSubgraph, target: Target, kernels: KernelSupply, is_inlined: bool
) -> CachedSubgraph:
    """Compile a subgraph for `tflite-accel compile`, and store what a later `decide` will look for.

    A process with no compiler wants a plan for the shapes in the model's file, or else a note that
    they are placeholders.
    """
    source.allow_writing()
    if source.origin.is_first(source.context):
        source.origin.store_copy()
    cached = CachedSubgraph.open(source, target, kernels)
    if not is_inlined:
        for subset in cached.claim.subsets:
            try:
                _try_present_shapes(source.context, cached, subset)
            except Unsupported:
                cached.note_placeholders(subset)
    return cached


def _require_kernels(
    context: abi.Context, cached: CachedSubgraph, is_ahead: bool, is_inlined: bool
) -> None:
    """Raise NoKernels unless the accepted nodes can be expected to get their kernels."""
    tier = cached.target.tier
    why_no_compiler = toolchain.why_no_compiler()
    is_cold = not all(map(loader.is_at_hand, node_kernels(tier)))
    if is_cold and not (why_no_compiler or is_ahead or is_inlined):
        _compile_early(context, cached)
    node_entries(tier)  # This loads the native `prepare` and `invoke`, or raises.
    if why_no_compiler:
        if is_inlined:  # The cache has its kernels only as a part of its caller.
            raise NoCompiler(why_no_compiler)
        try:
            for subset in cached.claim.subsets:
                _try_present_shapes(context, cached, subset)
        except Unsupported:
            raise NoCompiler(why_no_compiler) from None


def _try_present_shapes(context: abi.Context, cached: CachedSubgraph, subset: NodeSubset) -> None:
    if not cached.has_placeholders(subset):
        cached.try_plan(subset, read_request(context, cached.io(subset), History()))


def _compile_early(context: abi.Context, cached: CachedSubgraph) -> None:
    """Compile the largest partition's kernels now, if there are several cores to share them.

    The executor's kernels are needed now, but are too few to keep those cores busy.
    """
    if late_import("jit.helper_pool").can_share():
        subset = max(cached.claim.subsets, key=lambda subset: len(subset.nodes))
        # A fault matters only if the program uses these shapes, and is then met again.
        with contextlib.suppress(Exception):
            cached.compile_kernels(subset, read_request(context, cached.io(subset), History()))
