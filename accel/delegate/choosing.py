"""Read a subgraph, choose among its nodes, and plan them. A warm start never imports this."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence, Set

from ..graph.analysis.features import features, index_inputs
from ..graph.analysis.sensitivity import mark_sensitive
from ..graph.analysis.shapes import needed_values
from ..graph.ir.cloning import copy_nodes
from ..graph.ir.patterns import producers_of
from ..graph.partition.inputs import bind_input
from ..graph.partition.selection import drop_dead_constants, select, with_stand_ins
from ..graph.pipeline import plan_partition
from ..graph.plan.claim import Claim, NodeInfo, NodeSubset, PartitionIO
from ..graph.plan.format import Plan
from ..graph.plan.request import InputSpec
from ..jit.executable import NoKernels
from ..ops.core.algebra import Algebra
from ..ops.core.errors import Unsupported
from ..ops.core.node import Node
from ..ops.core.tensor import Tensor
from ..ops.numerics import libm
from ..ops.target.tiers import Target
from ..runtime.evaluation import evaluate
from ..tflite import abi
from ..tflite.internals.origin import Origin
from ..tflite.reader.calls import Calls
from ..tflite.reader.nodes import LoadedModel, read_nodes, tensor_reader
from .libm_tables import libm_identity
from .variables import Variables

Preview = Callable[[tuple[int, ...]], list[NodeSubset]]


class Choice:
    """For one target, whose constants are folded on the `host`.

    Given the number of nodes and the tensors' shapes from `earlier`, it reads a subgraph as it was
    before it was delegated. The `kept` tensors are written as if they were outputs.
    """

    def __init__(
        self,
        context: abi.Context,
        origin: Origin,
        target: Target,
        host: Target,
        in_loop: bool,
        kept: Set[int],
        earlier: tuple[int, Mapping[int, tuple[int, ...]]] | None = None,
    ) -> None:
        self.target, self._in_loop, self._kept = target, in_loop, kept
        self._model = model = origin.loaded.setdefault(target, LoadedModel(origin.pages))
        self._evaluate = run = functools.partial(evaluate, target=target, host=host)

        def fold(constants: list[Node]) -> None:
            try:
                select(constants, {}, set, lambda _: [], run, model.budget)
            except NoKernels as cause:
                raise Unsupported(str(cause)) from None

        count, shapes = earlier or (None, None)
        self._nodes = read_nodes(context, tensor_reader(context, model, shapes), count=count)
        self._calls = Calls(context, model, self._nodes)
        self._tables: libm.Calls = {}
        with libm.recording(self._tables):
            self._variables = Variables(context, model, self._nodes, fold)
        self.is_about_the_model = self._variables.is_about_the_model
        self._accepted: dict[int, list[Node]] = {}  # each node, or what stands for it
        self._outputs: set[int] = set()

    def select(self, preview: Preview) -> Claim:
        """Just once."""
        previews: dict[tuple[int, ...], list[NodeSubset]] = {}

        def partitions(claimed: list[int]) -> list[tuple[Sequence[int], Sequence[int]]]:
            if (asked := tuple(claimed)) not in previews:
                previews[asked] = preview(asked)
            return [(subset.nodes, subset.outputs) for subset in previews[asked]]

        @functools.cache
        def own_outputs() -> set[int]:
            """With every node in one partition, its outputs are the subgraph's own."""
            whole = partitions([node.index for node in self._nodes])
            return {index for _, indices in whole for index in indices}

        def outputs() -> set[int]:
            return own_outputs() | self._kept

        variables, budget = self._variables.parts, self._model.budget
        stand_ins, together = self._calls.parts | variables, variables.keys()
        mark_sensitive(with_stand_ins(self._nodes, stand_ins))
        with libm.recording(self._tables):
            selection = select(
                self._nodes,
                stand_ins,
                outputs,
                partitions,
                self._evaluate,
                budget,
                self._in_loop,
                together,
            )
        accepted = self._accepted = selection.accepted
        ours = [node for nodes in accepted.values() for node in nodes]
        self._outputs = outputs() if accepted else set()
        drop_dead_constants(ours, self._outputs)
        if accepted and not self._in_loop:
            found = features(self._nodes, own_outputs())
            self._outputs |= {tensor.index for tensor in found if not tensor.is_constant}
        claim = self.claim()._replace(
            accepted=tuple(accepted),
            declined={node.index: reason for node, reason in selection.declined},
            inlined={number for at in accepted for number in self._calls.numbers.get(at, ())},
            previews=previews,
            holding=self._variables.holding(accepted),
            libm=libm_identity() if self._tables else (),
            outputs=own_outputs() if accepted else set(),
            cleared=self._cleared(ours),
        )
        del self._nodes, self._calls, self._variables  # only what planning needs stays in memory
        return claim

    def _cleared(self, ours: list[Node]) -> tuple[int, ...]:
        """The indices that only we read, and whose values decide no shape."""
        declined = (node for node in self._nodes if node.index not in self._accepted)
        excluded = needed_values(ours).union(*(node.inputs for node in declined))
        return tuple(t.index for t in index_inputs(self._nodes) if t not in excluded)

    def claim(self) -> Claim:
        """Before anything is accepted or declined."""
        loops = ("WHILE", "IF", "STABLEHLO_COMPOSITE") if self._in_loop else ("WHILE",)
        callers = [node for node in self._nodes if node.name in loops]
        holding = self._variables.holding(())
        bodies = [number for node in callers for number in node.options.subgraphs]
        producers = {t.index: node.index for node in self._nodes for t in node.outputs}
        return Claim(
            _source_nodes(self._nodes),
            (),
            {},
            set(),
            bodies,
            {},
            {},
            holding,
            producers,
            self._tables,
        )

    def io(self, subset: NodeSubset) -> PartitionIO:
        nodes, tensors = self._subset(subset)
        inputs = [
            tensors[at] for at in subset.inputs if at in tensors and not tensors[at].is_constant
        ]
        needed = needed_values(nodes)
        # Our other partitions have the folded constants already, and no runtime node reads one.
        # Nor does one read the handle of a variable, which no node of ours has.
        written = {tensor.index for node in nodes for tensor in node.outputs}
        inner = sorted(self._outputs.intersection(written).difference(subset.outputs))
        outputs = [tensors[index] for index in (*subset.outputs, *inner) if index in tensors]
        return PartitionIO(
            tuple(tensor.index for tensor in inputs),
            tuple(tensor.index for tensor in inputs if tensor in needed),
            tuple(t.index for t in outputs if not t.is_constant or t.index in self._outputs),
        )

    def plan(self, subset: NodeSubset, io: PartitionIO, request: Sequence[InputSpec]) -> Plan:
        originals, tensors = self._subset(subset)
        nodes, copies = copy_nodes(originals)
        inputs, outputs = ([copies[tensors[at]] for at in side] for side in io[::2])
        with contextlib.closing(Algebra()) as algebra:
            for tensor, given in zip(inputs, request, strict=True):
                bind_input(algebra, tensor, given)
            return plan_partition(
                nodes, inputs, outputs, algebra, self.target, self._evaluate, self._model.budget
            )

    def _subset(self, subset: NodeSubset) -> tuple[list[Node], dict[int, Tensor]]:
        nodes = [node for index in subset.nodes for node in self._accepted[index]]
        tensors = {t.index: t for node in nodes for t in (*node.inputs, *node.outputs)}
        tensors.pop(-1, None)  # it stands for an absent input, but also for any tensor of our own
        return nodes, tensors


def _source_nodes(nodes: list[Node]) -> dict[int, NodeInfo]:
    producers = producers_of(nodes)
    return {
        node.index: NodeInfo(
            node.index,
            node.name,
            node.output.name if node.outputs else "",
            tuple(dict.fromkeys(producers[t].index for t in node.inputs if t in producers)),
        )
        for node in nodes
    }
