"""Run a convolution between a SPACE_TO_BATCH_ND and a BATCH_TO_SPACE_ND as a dilated one.

A one-dimensional convolution also lies between reshapes. A bias and an activation may follow it.
"""

from __future__ import annotations

from dataclasses import replace

from ...ops.builtins import operator_of, traits_of
from ...ops.builtins.batching import Batching, Grid
from ...ops.compute.quantize.step import is_hybrid
from ...ops.compute.window import VALID
from ...ops.core.node import Node
from ...ops.core.sizes import Shape, is_one, provably, varies
from ...ops.registry.traits import Trait
from ..ir.patterns import Pattern, Rewrite, has_border
from .views import copying, is_reshape

_WIDEST_DILATION = (1 << 15) - 1  # `slide` in `ops/compute/window.py` refuses a wider one.
_WHOLE_AXIS = Grid(block=1, before=0, after=0)


def _is_plain_convolution(node: Node) -> bool:
    """Whether the node is a convolution with no padding, stride or dilation, and is not hybrid.

    A hybrid one would quantize each phase of the image with parameters of its own.
    """
    if Trait.CONVOLUTION_2D not in traits_of(node) or is_hybrid(*node.inputs[:2]):
        return False
    options = node.options
    strides = options.stride_height, options.stride_width
    dilations = options.dilation_height, options.dilation_width
    unpadded = options.padding == VALID and not has_border(node)
    return unpadded and strides == dilations == (1, 1) and bool(node.output.size)


def _treats_pixels_alike(node: Node) -> bool:
    """Whether the node does the same to every pixel, so that the pixels' order does not matter."""
    source, output = node.inputs[0], node.output
    if not (output.rank in (3, 4) and source.rank and provably(source.size == output.size)):
        return False
    by_channel = all(t.is_constant and all(map(is_one, t.shape[:-1])) for t in node.inputs[1:])
    keeps_channels = provably(source.shape[-1] == output.shape[-1])
    # SELECT, which has three inputs, is left out: its condition may line up with the first axis.
    is_elementwise = Trait.ELEMENTWISE in traits_of(node) and by_channel and len(node.inputs) < 3
    return keeps_channels and (is_reshape(node) or is_elementwise)


def _same(first: Shape, second: Shape) -> bool:
    return len(first) == len(second) and all(provably(a == b) for a, b in zip(first, second))


def _as_image(shape: Shape, unit_axis: int | None) -> Shape:
    """Return a shape of rank 4. A one-dimensional signal gets a size of 1 at `unit_axis`."""
    return shape if unit_axis is None else (*shape[:unit_axis], 1, *shape[unit_axis:])


def _grids(node: Node, unit_axis: int | None) -> list[Grid]:
    """Return the block size, and the padding or the crops, of the height and of the width."""
    operator = operator_of(node)
    assert isinstance(operator, Batching)
    grids = operator.grids(node)
    if unit_axis is not None:
        grids.insert(unit_axis - 1, _WHOLE_AXIS)
    return grids


def _dilate(*nodes: Node) -> list[Node]:
    """Replace the matched nodes, which run from the BATCH_TO_SPACE_ND to the SPACE_TO_BATCH_ND."""
    to_space, to_batch = nodes[0], nodes[-1]
    source = to_batch.inputs[0]
    (at,) = [at for at, node in enumerate(nodes) if _is_plain_convolution(node)]
    convolution = nodes[at]
    # The reshapes around the convolution may do no more than add and drop a height or width of 1.
    batched = (to_batch.output, convolution.inputs[0]), (to_space.inputs[0], convolution.output)
    for unit_axis in (None, 1, 2):
        if all(_same(_as_image(outer.shape, unit_axis), inner.shape) for outer, inner in batched):
            break
    else:
        return []
    pairs = list(zip(_grids(to_batch, unit_axis), _grids(to_space, unit_axis)))
    # The block size becomes the dilation, and the padding that is not cropped becomes the border.
    border = [(pad.before - crop.before, pad.after - crop.after) for pad, crop in pairs]
    if any(pad.block != crop.block or pad.block > _WIDEST_DILATION for pad, crop in pairs):
        return []
    margins = [margin for pair in border for margin in pair]
    if varies(*margins) or min(margins) < 0:  # A border is fixed, and cannot crop.
        return []
    # A reshape that changes the zero point would give the padding another meaning.
    if source.quantization.key != convolution.inputs[0].quantization.key:
        return []
    if not (source.size and to_space.output.size):
        return []

    image = convolution.inputs[0].like(_as_image(source.shape, unit_axis))
    down, across = (pad.block for pad, _ in pairs)
    chain = [
        copying(nodes[at + 1 :], source, image),
        replace(
            convolution,
            operands=[image, *convolution.operands[1:]],
            outputs=[convolution.output.like(_as_image(to_space.output.shape, unit_axis))],
            options=convolution.options.updated(dilation_height=down, dilation_width=across),
            border=tuple((int(before), int(after)) for before, after in border),
        ),
    ]
    # The bias, the activation and the reshapes now work on the whole image.
    for node in reversed(nodes[:at]):
        value = chain[-1].output
        result = to_space.output if node is to_space else node.output.like(value.shape)
        if node is to_space or is_reshape(node):
            chain.append(copying([node], value, result))
        else:
            chain.append(replace(node, operands=[value, *node.operands[1:]], outputs=[result]))
    return chain


DILATION = Rewrite(
    Pattern(
        "BATCH_TO_SPACE_ND",
        Pattern(
            _is_plain_convolution,
            Pattern("SPACE_TO_BATCH_ND", behind=is_reshape),
            behind=_treats_pixels_alike,
        ),
    ),
    _dilate,
    repeats_work=True,
)
