"""The geometry of a sliding window, for convolutions and pooling."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..core.model import Node, require
from ..core.step import RowWindow, ceil_div

SAME, VALID = 1, 2
_LONGEST_AXIS = 1 << 24


@dataclass(frozen=True)
class Axis:
    size: int = 1
    outputs: int = 1
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0  # padding; negative if the first inputs go unread

    @property
    def extent(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def span(self, outputs: int) -> int:
        """The inputs, padding included, that lie under some neighbouring outputs."""
        return (outputs - 1) * self.stride + self.extent

    def overlap(self, first: int, outputs: int) -> tuple[int, range]:
        """For outputs from `first` on: the padding that their span starts with, and its inputs."""
        start, span = first * self.stride - self.before, self.span(outputs)
        inside = range(max(start, 0), min(start + span, self.size))
        return (inside.start - start, inside) if inside else (span, range(0))

    @property
    def margins(self) -> tuple[int, int]:
        """The padding that the outputs read, before and after the inputs."""
        before, inside = self.overlap(0, self.outputs)
        return before, self.span(self.outputs) - before - len(inside)

    @property
    def is_pointwise(self) -> bool:
        return (
            self.taps == 1
            and self.before == 0
            and self.span(self.outputs) == self.size == self.outputs
        )

    @property
    def interleaving(self) -> int:
        """With dilation, outputs this far apart read the same evenly spaced inputs."""
        return self.dilation // math.gcd(self.stride, self.dilation)

    def lattice(self, outputs: range) -> tuple[int, Axis]:
        """For outputs `interleaving` apart: their first input, and their window over every
        `dilation`-th input from there, which has no dilation."""
        start, first = divmod(outputs.start * self.stride - self.before, self.dilation)
        size = max(ceil_div(self.size - first, self.dilation), 0)
        stride = self.stride * self.interleaving // self.dilation
        return first, Axis(size, len(outputs), self.taps, stride, 1, -start)

    def row_window(self, images: int) -> RowWindow:
        return RowWindow(images, self.size, self.outputs, self.stride, self.extent, self.before)


def slide(
    padding: int,
    size: int,
    taps: int,
    stride: int,
    dilation: int = 1,
    border: tuple[int, ...] = (0, 0),
) -> Axis:
    """The runtime's SAME or VALID window, over an input with a border of zeros."""
    require(padding in (SAME, VALID), "its padding is neither SAME nor VALID")
    require(0 < stride < 1 << 15 and 0 < dilation < 1 << 15, "a stride or dilation is out of range")
    require(taps > 0 and size > 0, "its input or its window is empty")
    bordered, extent = size + sum(border), (taps - 1) * dilation + 1
    require(bordered + extent < _LONGEST_AXIS, f"its window spans over {_LONGEST_AXIS} elements")
    outputs = ceil_div(bordered if padding == SAME else bordered - extent + 1, stride)
    require(outputs > 0, "its window is larger than its input")
    before = max((outputs - 1) * stride + extent - bordered, 0) // 2
    return Axis(size, outputs, taps, stride, dilation, before + border[0])


def image_axes(node: Node, taps: tuple[int, ...]) -> tuple[Axis, Axis]:
    """Height and width of a node whose first input is a batch of images."""
    source, options = node.inputs[0], node.options
    require(source.rank == 4, "its input does not have rank 4")
    dilations = getattr(options, "dilation_height", 1), getattr(options, "dilation_width", 1)
    strides = options.stride_height, options.stride_width
    height, width = (
        slide(options.padding, *values)
        for values in zip(source.shape[1:3], taps, strides, dilations, node.border)
    )
    return height, width
