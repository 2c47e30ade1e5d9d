"""`graph/compile.py` works on plain nodes, with no runtime, cache or kernel."""

import pytest

from tflite_accel.graph.compile import ModelSubgraph, compile_subgraph
from tflite_accel.graph.plan.claim import NodeSubset, PartitionIO
from tflite_accel.graph.plan.request import InputSpec
from tflite_accel.ops.core.elements import FLOAT32
from tflite_accel.ops.core.node import Node
from tflite_accel.ops.core.tensor import Tensor
from tflite_accel.ops.target.tiers import TIERS, Target

pytestmark = pytest.mark.native


def one_partition(claimed):
    """In a chain, node `n` reads tensor `n` and writes tensor `n + 1`."""
    return [NodeSubset(claimed, (claimed[0],), (claimed[-1] + 1,))]


def refuse_to_fold(node):
    raise AssertionError(f"{node} has no constant input")


@pytest.mark.parametrize("target", [*map(Target, TIERS)], ids=lambda target: repr(target.tier))
def test_a_chain_of_plain_nodes_compiles_for_any_target(target):
    tensors = [Tensor(FLOAT32, (1, 64), name=f"t{index}", index=index) for index in range(4)]
    names = "ABS", "SQRT", "custom Unknown"
    nodes = [Node(n, name, 1, [tensors[n]], [tensors[n + 1]]) for n, name in enumerate(names)]
    compiled = compile_subgraph(ModelSubgraph(nodes, one_partition), target, refuse_to_fold)

    claim = compiled.claim
    assert claim.accepted == (0, 1) and claim.declined.keys() == {2}
    (subset,) = claim.subsets
    assert claim.io == {subset: PartitionIO((0,), (), (2,))}
    plan = compiled.plan(subset, claim.io[subset], [InputSpec((3, 64), None, (True, False))])
    assert [binding.tensor for binding in plan.inputs + plan.outputs] == [0, 2]
    assert {variant.tier for variant in plan.kernels} == {target.tier}
