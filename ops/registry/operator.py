"""The one registry of operators. It drives dispatch and the table in the docs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ..compute.elementwise.step import Formula
from ..compute.step import Step
from ..core.buffers import Array
from ..core.elements import BYTES, FLOAT32, DType
from ..core.node import Node, Parameters
from ..core.sizes import Shape
from ..core.tensor import Tensor
from ..target.tiers import Target
from .traits import FilterLayout, Trait

BUILTIN_OPERATORS: dict[str, Operator] = {}
INTERNAL_OPERATORS: dict[str, Operator] = {}


class Expansion(NamedTuple):
    """What a node is made of. The nodes have their shapes, and write the original's outputs."""

    nodes: list[Node]
    updates: Sequence[tuple[Tensor, Tensor]] = ()  # each variable, and its value after the run


class Operator:
    """A builtin operator. `check`, `shapes` and `fold` raise Unsupported with a reason."""

    types: Sequence[DType] = (FLOAT32, *BYTES)  # of the operand at `typed_input`
    # Further types, for which there is no kernel: `fold_sizes` must have known inputs.
    size_types: Sequence[DType] = ()
    typed_input = 0
    arity = (1, 1)  # operands that must be present, and the most there may be
    several_outputs = False
    # The leading fields of the runtime's parameter struct, as NumPy dtype fields.
    options: Sequence[tuple[Any, ...]] = ()
    # Those that a runtime from 2.8 on may lack, each with the operator version that promises it.
    late_options: Sequence[tuple[str, int]] = ()
    # Operands whose values `shapes` and `lower` read. They must follow from constants and shapes.
    value_inputs: tuple[int, ...] = ()
    values_may_arrive = False  # whether they may also be inputs of the partition
    fixed_inputs: tuple[int, ...] = ()  # operands, such as filters, whose shapes are never variable
    state_inputs: tuple[int, ...] = ()  # operands that are variable tensors, which it updates
    has_gaps = False  # whether operands may be absent anywhere, which `check` then sees to
    traits = Trait.NONE
    filter_layout: FilterLayout | None = None  # Only convolutions and matmuls have one.
    notes = ""  # for the docs

    def __init__(self, name: str, code: int, max_version: int) -> None:
        self.name = name
        self.code = code
        self.max_version = max_version

    def having(self, traits: Trait) -> Operator:
        """Give this one operator more traits than its class has, and return it."""
        self.traits |= traits
        return self

    def check(self, node: Node) -> None:
        """Refuse what no input shape could put right: types, options, quantization."""

    def shapes(self, node: Node) -> list[Shape]:
        """The output shapes. Refuses any input shapes that would take `lower` out of bounds."""
        return [node.inputs[0].shape]

    def fold(self, node: Node) -> list[Array] | None:
        """A shortcut to the outputs when the inputs are constant. Without it the kernels run."""
        return None

    def fold_sizes(self, node: Node) -> list[Array] | None:
        """`fold` for int32 or int64 inputs that are known as Sizes, and need not be constant."""
        return None

    def only_folds(self, node: Node) -> bool:
        """Whether `fold` can do this node, but `lower` cannot."""
        return False

    def reads_compressed(self, node: Node, position: int, stored: Tensor) -> bool:
        """Whether that input may stay as it is `stored`: in int4, or before a DEQUANTIZE."""
        return False

    def accepts_border(self, node: Node) -> bool:
        """Whether `node.border` can stand in for a PAD of the first input with zeros."""
        return False

    def zero_border(self, node: Node) -> tuple[tuple[int, int], ...] | None:
        """The border, if all that the node does is to pad height and width with zeros."""
        return None

    def formula(self, node: Node) -> Formula:
        """Return what it computes for each element. It must have `Trait.HAS_FORMULA`."""
        raise NotImplementedError

    def operands(self, node: Node) -> list[Tensor]:
        """Return the inputs in the order that `formula` takes them."""
        return node.inputs

    def expand(self, node: Node) -> Expansion | None:
        """Other nodes to run in its place, once its shapes are known. Or else it is lowered."""
        return None

    def lower(self, node: Node, target: Target) -> list[Step]:
        """The steps that compute the outputs. Not called when every output is empty."""
        raise NotImplementedError


def register(*operators: Operator) -> None:
    BUILTIN_OPERATORS.update((operator.name, operator) for operator in operators)


class Internal(Operator):
    """Not a builtin: what a pass puts in place of some nodes, once their shapes are known."""

    def __init__(
        self,
        name: str,
        lower: Callable[[Node, Target], list[Step]] | None = None,
        traits: Trait = Trait.NONE,
    ) -> None:
        """Without `lower`, the scheduler sees to it."""
        super().__init__(name, code=-1, max_version=1)
        self.traits = traits
        if lower:
            self.lower = lower  # type: ignore[assignment]
        INTERNAL_OPERATORS[name] = self

    def replacing(
        self, nodes: Sequence[Node], inputs: Iterable[Tensor], outputs: list[Tensor], **options: Any
    ) -> Node:
        *absorbed, index = sorted({at for node in nodes for at in (*node.absorbed, node.index)})
        return Node(
            index, self.name, 1, [*inputs], outputs, Parameters(**options), absorbed=(*absorbed,)
        )
