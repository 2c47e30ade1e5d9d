"""DENSIFY, which expands a sparse constant to a dense one at load."""

from ..core.buffers import Array
from ..core.elements import FLOAT16, FLOAT32, INT8
from ..core.errors import require
from ..core.node import Node
from ..core.tensor import SparseConstant
from ..registry.operands import require_type_kept
from ..registry.operator import Operator, register
from ..registry.traits import Trait


class Densify(Operator):
    traits = Trait.READS_SPARSE
    types = (FLOAT32, FLOAT16, INT8)
    notes = "Computed at load. Block sparsity is supported"

    def only_folds(self, node: Node) -> bool:
        return True

    def check(self, node: Node) -> None:
        require_type_kept(node)
        require(
            isinstance(node.inputs[0].content, SparseConstant), "its input is not a sparse constant"
        )

    def fold(self, node: Node) -> list[Array] | None:
        content = node.inputs[0].content
        return [content.sparse.dense()] if isinstance(content, SparseConstant) else None


register(Densify("DENSIFY", code=124, max_version=1))
