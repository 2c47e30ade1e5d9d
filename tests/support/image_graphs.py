"""Seeded graphs of layers that work on image rows, which hold for several sizes of their input.

Tensors have one of a few channel counts, so that the graphs share their kernels.
"""

import functools

import layers
import numpy as np
from models import SAME, VALID, Model, random_quantization, random_values

CHANNELS = 16


def float_convolution(rng, shape, channels, taps, margins=None, **window):
    """Return a model of one convolution. It follows a PAD, if there are `margins` for one."""
    model = Model()
    source = model.input(shape, "float32")
    if margins:
        padding = model.constant([(0, 0), *margins, (0, 0)], "int32")
        source = model.add("PAD", [source, padding], model.like(source))
    return model.build(layers.conv(model, rng, source, channels, taps, **window))


class ImageGraph:
    """`sizes` has a row of (images, height, width) for each run. Each move adds to `values`."""

    def __init__(self, rng, dtype, sizes, is_planar=False):
        self.rng, self.model, self.sizes = rng, Model(), np.array(sizes)
        self.dtype, self.values = dtype, []
        self.sides = {}  # This has each value's height and width in every run.
        self.shapes = [(n, 3, h, w) if is_planar else (n, h, w, CHANNELS) for n, h, w in sizes]
        self.image = self.model.input(self.shapes[0], dtype, **random_quantization(rng, dtype))
        if not is_planar:
            self.keep(self.image, self.sizes[:, 1:])

    def grow(self, moves):
        """Make random moves, mostly from the latest value, since groups need chains."""
        while len(self.values) <= moves:
            source = self.values[-1] if self.rng.random() < 0.8 else self.pick(self.values)
            self.pick(_MOVES)(self, source)

    def build(self):
        read = {index for operator in self.model.raw.operators for index in operator.inputs}
        return self.model.build(*(value for value in self.values if value.index not in read))

    def runs(self):
        return [[random_values(self.rng, shape, self.dtype)] for shape in self.shapes]

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def keep(self, value, sides):
        self.values.append(value)
        self.sides[value.index] = sides
        return value

    def like(self, x, channels=None):
        return self.model.like(x, (*x.shape[:3], channels or x.shape[3]))

    def integers(self, values):
        return self.model.constant(values, "int32")

    def peers(self, x):
        """Return the other values whose height and width are always the same as x's."""
        sides = self.sides[x.index]
        return [v for v in self.values if v is not x and (self.sides[v.index] == sides).all()]

    def transpose(self, planar):
        pixels = self.model.like(planar, (*self.sizes[0], 3))
        self.model.add("TRANSPOSE", [planar, self.integers([0, 2, 3, 1])], pixels)
        return self.keep(pixels, self.sizes[:, 1:])

    def window(self, x, taps, stride=(1, 1), dilation=(1, 1), padding=SAME, border=None):
        """Return a window's input, its padding and its output's sides. It may add a PAD."""
        sides = self.sides[x.index]
        if border is not None:
            x = self.model.add("PAD", [x, self.integers([[0, 0], *border, [0, 0]])], self.like(x))
            sides = sides + np.sum(border, axis=1)
        inside = sides - np.subtract(taps, 1) * dilation
        if padding == VALID and inside.min() > 0:
            return x, VALID, -(-inside // stride)
        return x, SAME, -(-sides // stride)

    def random_window(self, dilates=True):
        """Only the vertical axis varies much, since it decides the bands and needs no kernels."""
        taps = self.pick([(1, 1), (3, 3), (3, 3), (2, 3), (5, 3)])
        window = {"taps": taps, "stride": (self.pick([1, 1, 1, 1, 2, 2, 3]), 1)}
        window["padding"] = self.pick([SAME, SAME, VALID])
        if dilates:
            window["dilation"] = self.pick([1, 1, 1, 2, 3]), 1
        if self.rng.random() < 0.2:
            window["border"] = [self.rng.integers(0, 5, 2).tolist(), [1, 1]]
        return window

    def weighted(self, layer, x, window, **more):
        source, padding, sides = self.window(x, **window)
        fields = {name: value for name, value in window.items() if name != "border"}
        fields |= {"padding": padding, **more}
        return self.keep(layer(self.model, self.rng, source, **fields), sides)

    def conv(self, x, channels=None, compressed=None, **window):
        more = {"channels": channels or CHANNELS * self.pick([1, 1, 2]), "compressed": compressed}
        return self.weighted(layers.conv, x, window or self.random_window(), **more)

    def plain_3x3(self, x):
        return self.conv(x, CHANNELS, taps=(3, 3), padding=self.pick([SAME, SAME, VALID]))

    def depthwise(self, x, **window):
        return self.weighted(layers.depthwise, x, window or self.random_window())

    def pool(self, x):
        window = self.random_window(dilates=False)
        source, padding, sides = self.window(x, **window)
        fields = dict(zip(("filterHeight", "filterWidth"), window["taps"]))
        fields |= dict(zip(("strideH", "strideW"), window["stride"]), padding=padding)
        name = self.pick(["MAX_POOL_2D", "AVERAGE_POOL_2D"])
        self.keep(self.model.add(name, [source], self.like(x), "Pool2D", **fields), sides)

    def add(self, x, other=None):
        other = other or self.pick([v for v in self.peers(x) if v.shape[3] == x.shape[3]] or [x])
        output = self.model.add("ADD", [x, other], self.like(x), "Add")
        return self.keep(output, self.sides[x.index])

    def residual(self, x):
        self.add(self.conv(self.depthwise(x, taps=(3, 3)), x.shape[3], taps=(1, 1)), x)

    def table(self, x):
        return self.keep(self.model.add("HARD_SWISH", [x], self.like(x)), self.sides[x.index])

    def slice(self, x):
        if x.shape[3] <= CHANNELS:
            x = self.conv(x, 2 * CHANNELS, taps=(1, 1))
        first = self.pick([0, x.shape[3] - CHANNELS])
        bounds = [0, 0, 0, first], [0, 0, 0, first + CHANNELS], [1] * 4
        operands, output = [x, *map(self.integers, bounds)], self.like(x, CHANNELS)
        self.model.add("STRIDED_SLICE", operands, output, "StridedSlice", beginMask=7, endMask=7)
        return self.keep(output, self.sides[x.index])

    def concatenation(self, x, layer=None):
        """Join x to a layer on it, so that the two parts are written at different rows."""
        x = x if x.shape[3] == CHANNELS else self.slice(x)
        layer = layer or self.pick(
            [self.depthwise, functools.partial(self.conv, channels=CHANNELS)]
        )
        other = layer(x, taps=(3, 3))
        # The int8 reference kernel cannot rescale.
        raw = self.model.raw.tensors
        raw[other.index].quantization = raw[x.index].quantization
        other.scale, other.zero_point = x.scale, x.zero_point
        parts, output = self.pick([[x, other], [other, x]]), self.like(x, 2 * CHANNELS)
        self.model.add("CONCATENATION", parts, output, "Concatenation", axis=3)
        return self.keep(output, self.sides[x.index])

    def upsampling(self, x):
        sides = self.sides[x.index]
        if sides.max() <= 24:
            operands, output = [x, self.integers(2 * sides[0])], self.like(x)
            self.model.add("RESIZE_NEAREST_NEIGHBOR", operands, output, "ResizeNearestNeighbor")
            self.keep(output, np.broadcast_to(2 * sides[0], sides.shape))

    def strided_copy(self, x):
        steps = self.pick([(2, 1), (1, 2), (2, 2), (-1, 1), (1, -1)])
        bounds = [self.integers([0] * 4)] * 2
        operands, output = [x, *bounds, self.integers([1, *steps, 1])], self.like(x)
        self.model.add("STRIDED_SLICE", operands, output, "StridedSlice", beginMask=15, endMask=15)
        self.keep(output, -(-self.sides[x.index] // np.abs(steps)))


_MOVES = [
    *[ImageGraph.conv, ImageGraph.depthwise, ImageGraph.plain_3x3] * 3,
    *[ImageGraph.pool, ImageGraph.add, ImageGraph.concatenation] * 2,
    *[ImageGraph.residual, ImageGraph.table, ImageGraph.slice],
    *[ImageGraph.upsampling, ImageGraph.strided_copy],
]
