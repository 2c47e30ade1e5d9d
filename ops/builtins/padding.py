"""PAD, PADV2 and MIRROR_PAD."""

from collections.abc import Iterator

import numpy as np

from ..core.model import BYTES, Node, Shape, require
from ..core.operands import (
    MOVABLE_TYPES,
    integers,
    require_indices,
    require_same_encoding,
    require_type_kept,
)
from ..core.registry import Operator, register, require_same_type
from ..core.step import Step
from ..core.tiers import Target
from ..numerics.quantization import same_quantization
from ..steps.strided import View, copy, fill

_REFLECT, _SYMMETRIC = 1, 2


def _margins(node: Node) -> list[tuple[int, int]]:
    source, paddings = node.inputs[:2]
    require(paddings.shape == (source.rank, 2), "its paddings are not a pair for each dimension")
    amounts = integers(paddings)
    require(min(amounts, default=0) >= 0, "a padding is negative")
    return list(zip(amounts[::2], amounts[1::2]))


class _Padding(Operator):
    types = MOVABLE_TYPES
    arity = (2, 2)
    value_inputs = (1,)

    def check(self, node: Node) -> None:
        require_type_kept(node)
        require_indices(node.inputs[1])

    def shapes(self, node: Node) -> list[Shape]:
        return [tuple(size + sum(pair) for size, pair in zip(node.inputs[0].shape, _margins(node)))]

    def surround(self, node: Node, slab: View, axis: int, inside: range) -> Iterator[Step]:
        """Write the rest of a slab, whose positions `inside` along `axis` are done."""
        raise NotImplementedError

    def lower(self, node: Node, target: Target) -> list[Step]:
        source, whole = node.inputs[0], View.of(node.output)
        inside = [range(pair[0], pair[0] + n) for n, pair in zip(source.shape, _margins(node))]
        steps = copy(View.of(source), whole.take(*inside))
        for axis in reversed(range(source.rank)):  # so that outer margins are long runs
            steps += self.surround(node, whole.take(*inside[:axis]), axis, inside[axis])
        return steps


class Pad(_Padding):
    arity = (2, 3)
    notes = "Zeros around height and width are absorbed by the convolution that reads them"

    def check(self, node: Node) -> None:
        super().check(node)
        output, value = node.output, node.optional(2)
        if value is not None:
            (require_same_encoding if output.dtype in BYTES else require_same_type)(value, output)
        elif output.dtype in BYTES:
            limits = np.iinfo(output.dtype)
            require(
                limits.min <= output.zero_point <= limits.max
                and len(node.inputs[0].scales) == len(output.scales),
                "its output has no usable zero point",
            )

    def shapes(self, node: Node) -> list[Shape]:
        require(all(value.size == 1 for value in node.inputs[2:]), "its value is not one number")
        return super().shapes(node)

    def zero_border(self, node: Node) -> tuple[tuple[int, int], ...] | None:
        source, value, margins = node.inputs[0], node.optional(2), _margins(node)
        zero = value is None or (value.data is not None and value.data.item() == _zero(node))
        spatial = source.rank == 4 and margins[0] == margins[3] == (0, 0)
        same = same_quantization(source, node.output)
        return tuple(margins[1:3]) if zero and spatial and same else None

    def surround(self, node: Node, slab: View, axis: int, inside: range) -> Iterator[Step]:
        for margin in (range(inside.start), range(inside.stop, slab.shape[axis])):
            yield from fill(node.optional(2) or _zero(node), slab.take(margin, axis=axis))


def _zero(node: Node) -> int:
    return node.output.zero_point if node.output.dtype in BYTES else 0


class MirrorPad(_Padding):
    options = (("mode", "i4"),)

    def check(self, node: Node) -> None:
        super().check(node)
        require(node.options.mode in (_REFLECT, _SYMMETRIC), "its mode is unknown")
        if node.output.dtype in BYTES:
            require_same_encoding(node.inputs[0], node.output)

    def shapes(self, node: Node) -> list[Shape]:
        skipped = node.options.mode == _REFLECT
        for size, pair in zip(node.inputs[0].shape, _margins(node)):
            require(max(pair) <= max(size - skipped, 0), "a padding is wider than its input")
        return super().shapes(node)

    def surround(self, node: Node, slab: View, axis: int, inside: range) -> Iterator[Step]:
        skipped = int(node.options.mode == _REFLECT)
        before, after = range(inside.start), range(inside.stop, slab.shape[axis])
        for margin, mirrored in (
            (before, inside[skipped:][: len(before)][::-1]),
            (after, inside[::-1][skipped:][: len(after)]),
        ):
            yield from copy(slab.take(mirrored, axis=axis), slab.take(margin, axis=axis))


register(Pad("PAD", 34, 5), Pad("PADV2", 60, 5), MirrorPad("MIRROR_PAD", 100, 3))
