"""A subgraph of a live interpreter, as the source that the cache names, checks and compiles."""

from __future__ import annotations

import functools
from collections.abc import Set
from typing import TYPE_CHECKING

from ..cache import records, storage
from ..graph.plan.claim import Claim
from ..jit.imports import late_import
from ..ops.core.errors import require
from ..ops.target.tiers import Target
from ..tflite import abi
from ..tflite.contexts import (
    prepare_functions,
    preview_partitions,
    resizable_shapes,
    runtime_of,
    using,
)
from ..tflite.internals.origin import Origin

if TYPE_CHECKING:
    from ..graph.compile import CompiledSubgraph
    from .reading import Reader

# tflite-runtime delegates anew at each resize. So that this does not wear out a memory card, a
# process writes to the cache for only this many sets of a subgraph's shapes.
_MAX_SHAPES = 4
_written: dict[tuple[str, int], set[str]] = {}  # These are the keys of those sets, by subgraph.


class RuntimeSubgraph:
    """Implements `cache.protocols.Source`. It must be made while the delegate's Prepare runs.

    Constants are folded with the kernels of `host`, whichever target the subgraph is compiled for.
    """

    def __init__(
        self,
        context: abi.Context,
        origin: Origin,
        host: Target,
        in_loop: bool,
        keeps_all: bool,
        has_no_delegate: bool,
    ) -> None:
        self.context = context
        self.origin = origin
        self.model_bytes = origin.content
        self.prepare_functions = prepare_functions(context)
        self._host = host
        self._in_loop = in_loop
        self._kept = frozenset(range(context.tensors_size if keeps_all else 0))
        # These are the shapes that the claim is for. `recompile` needs them, since the runtime will
        # resize the tensors. They come from `read_shapes`, or with a dead interpreter's claim.
        self.shapes: dict[int, list[int]] = {}

        self.recent = origin.recent
        # What is left after another delegate does not follow from the model alone, so has no name.
        self._name = origin.name_of(context) if has_no_delegate else None
        # Subgraphs with the same identity share a claim. Sizes are quicker to read than shapes, and
        # if only the shapes differ, the claim holds as it would after a resize.
        sizes = abi.tensor_words(context, abi.Tensor.bytes.offset).tobytes()
        self.identity = self._name and (self._name, runtime_of(context), in_loop, keeps_all, sizes)
        self._key = ""
        self._is_ahead = False

    @property
    def key(self) -> str:
        if self._name and not self._key:
            self._key = records.key(self._name, self._in_loop, bool(self._kept), self.shapes)
        return self._key

    def read_shapes(self) -> None:
        self.shapes = resizable_shapes(self.context)

    def allow_writing(self) -> None:
        """Let the cache store this subgraph wherever its model came from, as `compile` needs."""
        self._is_ahead = True
        self.recent = None  # What is found in memory would never reach the disk.

    def may_write(self) -> bool:
        return (
            self._is_writable()
            and late_import("delegate.reading").MATCHES_CACHE_KEYS
            and self.origin.matches_digest
            and storage.is_writable()
        )

    def _is_writable(self) -> bool:
        if not self._name or self._is_ahead:
            return bool(self._name)
        if not self.origin.is_file:  # The program may want to keep its bytes off the disk.
            return False
        keys = _written.setdefault(self._name, set())
        if len(keys) < _MAX_SHAPES:
            keys.add(self.key)
        return self.key in keys

    def may_hold(self) -> bool:
        return self.origin.matches_digest

    def is_edited(self) -> bool:
        return self.origin.is_edited

    def require_as_loaded(self) -> None:
        self.origin.require_as_loaded()

    def confirms(self, claim: Claim, is_same_runtime: bool = False) -> bool:
        """Whether a stored claim holds here.

        The runtime's version and options may make it partition the nodes otherwise, another
        delegate may have the variables, and the C library may give other tables.
        """
        context = self.context
        for nodes, subsets in claim.previews.items():
            # No option changes the one partition that all of a subgraph's nodes make.
            is_settled = is_same_runtime and len(nodes) == len(claim.nodes)
            if not is_settled and preview_partitions(context, nodes) != subsets:
                return False
        if claim.variables:
            variable_memory = late_import("delegate.variable_memory")
            if not variable_memory.can_take(context, claim.variables):
                return False
        return not claim.libm_calls or late_import("delegate.libm_tables").hold_here(claim)

    def compile(self, target: Target) -> CompiledSubgraph:
        reader = self._reader(target, self._kept)
        return reader.compile(reader.read(functools.partial(preview_partitions, self.context)))

    def recompile(self, claim: Claim, target: Target, kept: Set[int]) -> CompiledSubgraph:
        """Compile it after Prepare. The runtime keeps the nodes that a delegate has replaced."""
        reader = self._reader(target, self._kept | kept)
        with using(self.context, self.prepare_functions):
            graph = reader.read(claim.previews.__getitem__, len(claim.nodes), self.shapes)
        compiled = reader.compile(graph)
        is_same = compiled.claim.accepted == claim.accepted  # `set_tensor` can change a constant.
        require(is_same, "the model has changed since its nodes were claimed")
        return compiled

    def empty_claim(self) -> Claim:
        """Describe the nodes without compiling them, for when that has failed."""
        return self._reader(self._host, self._kept).empty_claim()

    def _reader(self, target: Target, kept: Set[int]) -> Reader:
        reader_class: type[Reader] = late_import("delegate.reading").Reader
        return reader_class(self.context, self.origin, target, self._host, self._in_loop, kept)
