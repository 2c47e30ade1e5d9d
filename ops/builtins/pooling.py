"""AVERAGE_POOL_2D and MAX_POOL_2D."""

from ..core.model import Node
from ..core.operands import require_type_kept
from ..core.registry import Operator, register
from ..core.sizes import Shape, is_one
from ..core.step import Step
from ..core.tiers import Target
from ..numerics.quantization import Activation, activation_range, require_quantized
from ..steps.reducing import ReduceWindows, Reduction, whole_axis
from ..steps.window import Axis, image_axes
from .convolution import WINDOW_OPTIONS


def _axes(node: Node) -> tuple[Axis, Axis]:
    return image_axes(node, (node.options.window_height, node.options.window_width))


class Pool2D(Operator):
    options = (
        *WINDOW_OPTIONS,
        ("window_width", "i4"),
        ("window_height", "i4"),
        ("activation", "i4"),
    )

    def __init__(self, name: str, code: int, combine: str, finish: str) -> None:
        super().__init__(name, code, max_version=3)
        self.combine, self.finish = combine, finish

    def check(self, node: Node) -> None:
        # Stored values are pooled as they are: the output's scale only places the activation.
        require_type_kept(node)
        if node.options.activation != Activation.NONE:
            require_quantized(node.output)
        activation_range(node.options.activation, node.output)

    def shapes(self, node: Node) -> list[Shape]:
        (height, width), shape = _axes(node), node.inputs[0].shape
        return [(shape[0], height.outputs, width.outputs, shape[3])]

    def lower(self, node: Node, target: Target) -> list[Step]:
        source, (height, width) = node.inputs[0], _axes(node)
        if all(is_one(a.outputs) and a.overlap(0, 1)[1].length == a.size for a in (height, width)):
            height, width = Axis(), whole_axis(height.size * width.size)
        images, _, _, channels = source.shape
        bounds = activation_range(node.options.activation, node.output)
        reduction = Reduction(source.dtype, self.combine, self.finish, bounds)
        return [
            ReduceWindows(source, node.output, images, height, width, channels, reduction, target)
        ]


register(Pool2D("AVERAGE_POOL_2D", 1, "sum", "average"), Pool2D("MAX_POOL_2D", 17, "max", "keep"))
