"""Turn the planner's records into those of `report`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ..graph.scheduler import Stage
from ..ops.core.linkage import Variant
from ..ops.core.model import Node
from ..report import FusedStep, SourceNode


def source_nodes(nodes: list[Node]) -> dict[int, SourceNode]:
    producers = {tensor: node.index for node in nodes for tensor in node.outputs}
    return {
        node.index: SourceNode(
            node.index,
            node.name,
            node.output.name if node.outputs else "",
            tuple(dict.fromkeys(producers[t] for t in node.inputs if t in producers)),
        )
        for node in nodes
    }


def fused_step(
    stage: Stage, variants: Iterable[Variant], sources: Mapping[int, SourceNode]
) -> FusedStep:
    written = {step.output for step in stage.steps}
    read = dict.fromkeys(tensor for step in stage.steps for tensor in step.reads())
    indices = sorted({index for step in stage.steps for index in step.nodes})
    return FusedStep(
        tuple(sources[index] for index in indices),
        " > ".join(" + ".join(part.kind for part in (s, *s.epilogue)) for s in stage.steps),
        tuple(dict.fromkeys(str(variant.kernel) for variant in variants)),
        tuple(t.shape for t in read if t.data is None and t not in written),
        stage.steps[-1].output.shape,
        int(sum(step.macs for step in stage.steps)),
    )
