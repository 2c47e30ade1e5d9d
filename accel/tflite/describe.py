"""Turn the planner's records into those of `report`."""

from __future__ import annotations

from collections.abc import Mapping

from ..ops.core.model import Node
from ..report import FusedStep, SourceNode
from ..runtime.linker import Program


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


def fused_steps(program: Program, sources: Mapping[int, SourceNode]) -> tuple[FusedStep, ...]:
    return tuple(
        FusedStep(
            tuple(sources[index] for index in summary.nodes),
            summary.kind,
            tuple(dict.fromkeys(str(variant.kernel) for variant in summary.variants)),
            tuple(tuple(map(program.size, shape)) for shape in summary.input_shapes),
            tuple(map(program.size, summary.output_shape)),
            program.size(summary.macs),
        )
        for summary in program.plan.summaries
    )
