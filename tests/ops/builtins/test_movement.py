"""Test the operators that only move elements. Each model has many nodes, which share kernels."""

import layers
import numpy as np
import pytest
from models import SAME, Model, random_quantization, random_values
from oracle import accelerated, check, left_to_runtime, reference, run

TYPES = ["float32", "uint8", "int8", "int16", "int32", "int64", "bool"]
# Elements move as bytes, so these cover the kernels, and one tier covers the other types.
WIDTHS = ["float32", "int8"]


class Nodes(Model):
    """A model of independent nodes on tensors of one type and quantization."""

    def __init__(self, rng, dtype):
        super().__init__()
        self.rng, self.dtype, self.feed = rng, dtype, []
        self.quantization = random_quantization(rng, dtype) if "8" in dtype else {}
        if dtype == "int16":
            self.quantization = {"scale": 0.01}

    def source(self, shape):
        self.feed.append(random_values(self.rng, shape, self.dtype))
        return self.input(shape, self.dtype, **self.quantization)

    def index_input(self, values, dtype="int32"):
        self.feed.append(np.asarray(values, dtype))
        return self.input(np.shape(values), dtype)

    def shape(self, least_rank=1, most_rank=5):
        rank = self.rng.integers(least_rank, most_rank + 1)
        return [int(n) for n in self.rng.choice([1, 2, 3, 4, 7, 18][: 10 - rank], rank)]

    def node(self, name, operands, options=None, outputs=1, **fields):
        """Add a node as an output. Operands that are not tensors become int32 constants."""
        operands = [o if hasattr(o, "scale") else self.constant(o, "int32") for o in operands]
        results = [self.tensor([], self.dtype, **self.quantization) for _ in range(outputs)]
        self.output(*self.add(name, operands, results, options, **fields))

    def check(self, tier=None, **settings):
        return check(self.build(), tier, self.feed, threads=3, **settings)


def reshapes(nodes, rng):
    shape = nodes.shape(2)
    source = nodes.source(shape)
    nodes.node("RESHAPE", [source, [-1, *shape[1:][::-1]]])
    nodes.node("RESHAPE", [source], "Reshape", newShape=[shape[-1], -1])
    nodes.node("EXPAND_DIMS", [source, rng.integers(-len(shape) - 1, len(shape) + 1)])
    ones = [axis - len(shape) for axis, size in enumerate(shape) if size == 1]
    nodes.node("SQUEEZE", [source], "Squeeze", squeezeDims=ones[: rng.integers(3)])


def joins(nodes, rng):
    shape, count = nodes.shape(1, 4), int(rng.integers(1, 5))
    axis = int(rng.integers(-len(shape), len(shape)))
    parts = [nodes.source(shape) for _ in range(count)]
    if nodes.dtype != "bool":  # These conditions leave out the types that the runtime lacks.
        nodes.node("PACK", parts, "Pack", valuesCount=count, axis=axis)
    shape[axis] = int(rng.integers(6))
    nodes.node("CONCATENATION", [*parts, nodes.source(shape), parts[0]], "Concatenation", axis=axis)


def splits(nodes, rng):
    shape = nodes.shape(1, 4)
    axis = int(rng.integers(-len(shape), len(shape)))
    source, size = nodes.source(shape), shape[axis]
    if nodes.dtype != "int64":
        nodes.node("UNPACK", [source], "Unpack", size, num=size, axis=axis)
    if nodes.dtype != "bool":
        count = int(rng.choice([n for n in (1, 2, 3) if size % n == 0]))
        nodes.node("SPLIT", [axis, source], "Split", count, numSplits=count)
        sizes = rng.permutation([-1, *rng.integers(size // 2 + 1, size=2)])
        nodes.node("SPLIT_V", [source, sizes, axis], "SplitV", 3, numSplits=3)


def slices(nodes, rng):
    shape = np.array(nodes.shape())
    begin = rng.integers(shape) * rng.integers(2, size=len(shape))
    size = np.where(rng.random(len(shape)) < 0.5, -1, rng.integers(shape - begin) + 1)
    nodes.node("SLICE", [nodes.source(shape), begin, size])


def strided_slices(nodes, rng):
    shape = nodes.shape(1, 4)
    kinds = list(rng.choice(["range", "range", "range", "shrinkAxis"], len(shape)))
    entries = [(kind, size) for kind, size in zip(kinds, shape)]
    start = rng.integers(len(shape))
    if rng.random() < 0.4:
        entries[start : start + rng.integers(1, 3)] = [("ellipsis", 1)]
    elif rng.random() < 0.3:
        del entries[start + 1 :]
    if rng.random() < 0.4:
        entries.insert(rng.integers(len(entries) + 1), ("newAxis", 1))
    masks = {f"{name}Mask": int(rng.integers(1 << len(entries))) for name in ("begin", "end")}
    bounds = []
    for at, (kind, size) in enumerate(entries):
        if kind == "range":
            stride = rng.choice([1, 1, 1, 2, 3, -1, -2])
            ends = sorted(rng.integers(size + 2, size=2))[:: np.sign(stride)]
            bounds.append([*(end - size * rng.integers(2) for end in ends), stride])
        else:
            bounds.append([rng.integers(-size, size), 0, 1])
            masks[f"{kind}Mask"] = masks.get(f"{kind}Mask", 0) | 1 << at
    operands = [nodes.source(shape), *np.transpose(bounds)]
    nodes.node("STRIDED_SLICE", operands, "StridedSlice", **masks)


def transposes(nodes, rng):
    shape = nodes.shape(2, 6)
    order = rng.permutation(len(shape)) - len(shape) * rng.integers(2, size=len(shape))
    nodes.node("TRANSPOSE", [nodes.source(shape), order])


def reversals(nodes, rng):
    shape = nodes.shape()
    first = rng.integers(len(shape))
    axes = rng.permutation(range(first, rng.integers(first, len(shape)) + 1))
    nodes.node("REVERSE_V2", [nodes.source(shape), axes - len(shape) * rng.integers(2)])
    nodes.node("REVERSE_V2", [nodes.source((2, rng.integers(3, 40))), [1]])


def tiles(nodes, rng):
    shape = nodes.shape(1, 4)
    copies = nodes.constant(rng.integers(1, 4, len(shape)), rng.choice(["int32", "int64"]))
    nodes.node("TILE", [nodes.source(shape), copies])


def blocks(nodes, rng):
    if nodes.dtype not in ("bool", "int16"):
        block, (images, height, width, depth) = int(rng.integers(1, 4)), rng.integers(1, 5, 4)
        deep = nodes.source((images, height, width, depth * block**2))
        nodes.node("DEPTH_TO_SPACE", [deep], "DepthToSpace", blockSize=block)
        wide = nodes.source((images, height * block, width * block, depth))
        nodes.node("SPACE_TO_DEPTH", [wide], "SpaceToDepth", blockSize=block)


def phases(nodes, rng):
    if nodes.dtype != "bool":
        shape = nodes.shape(3, 4)
        sides = rng.integers(1, 5, len(shape) - 2)
        margins = rng.integers(6, size=(len(sides), 2))
        margins[:, 1] += -(shape[1:-1] + margins.sum(axis=1)) % sides
        nodes.node("SPACE_TO_BATCH_ND", [nodes.source(shape), sides, margins])
        counts = (shape[1:-1] + margins.sum(axis=1)) // sides
        batched = nodes.source([shape[0] * sides.prod(), *counts, shape[-1]])
        nodes.node("BATCH_TO_SPACE_ND", [batched, sides, margins])


def scatters(nodes, rng):
    if nodes.dtype != "int16":
        shape, outer = nodes.shape(1, 4), nodes.shape(1, 2)
        depth = rng.integers(min(len(shape), 2)) + 1
        indices = nodes.index_input(rng.integers(shape[:depth], size=[*outer, depth]))
        nodes.node("SCATTER_ND", [indices, nodes.source(outer + shape[depth:]), shape])


def pads(nodes, rng):
    shape = nodes.shape(1, 4)
    source, margins = nodes.source(shape), rng.choice([0, 0, 1, 3], (len(shape), 2))
    nodes.node("PAD", [source, margins])
    nodes.node("PADV2", [source, nodes.constant(margins, "int64"), nodes.source([])])
    symmetric = int(rng.integers(2))
    margins = np.minimum(margins, np.array(shape)[:, None] - 1 + symmetric)
    nodes.node("MIRROR_PAD", [source, margins], "MirrorPad", mode=symmetric)


def gathers(nodes, rng):
    shape = nodes.shape(1, 4)
    source, axis = nodes.source(shape), int(rng.integers(len(shape)))
    batch, depth = int(rng.integers(axis + 1)), rng.integers(len(shape)) + 1
    indices = rng.integers(shape[axis], size=shape[:batch] + nodes.shape(0, 2))
    nodes.node("GATHER", [source, nodes.index_input(indices)], "Gather", axis=axis, batchDims=batch)
    indices = rng.integers(shape[:depth], size=[*nodes.shape(0, 2), depth])
    nodes.node("GATHER_ND", [source, nodes.constant(indices, "int64")])
    evenly_spaced = np.add.outer(np.arange(shape[axis] // 2, -1, -2), range(-(-shape[axis] // 2)))
    nodes.node("GATHER", [source, evenly_spaced], "Gather", axis=axis)


FAMILIES = [reshapes, joins, splits, slices, strided_slices, transposes, blocks, pads, gathers]
FAMILIES += [reversals, tiles, phases, scatters]


@pytest.mark.parametrize("dtype", WIDTHS)
@pytest.mark.parametrize("family", FAMILIES)
def test_random_nodes(tier, family, dtype, rng):
    nodes = Nodes(rng, dtype)
    for _ in range({strided_slices: 40, gathers: 3}.get(family, 6)):
        family(nodes, rng)
    nodes.check(tier)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("constant", [False, True])
def test_every_type(dtype, constant, rng):
    nodes = Nodes(rng, dtype)
    if constant:
        nodes.source = lambda shape: nodes.constant(
            random_values(rng, shape, dtype), **nodes.quantization
        )
    for family in FAMILIES:
        if family is not strided_slices:  # the runtime cannot return an empty constant
            family(nodes, rng)
    operands = [nodes.source((4, 5)), [3, 1], [0, 5], [-1, 2]]
    nodes.node("STRIDED_SLICE", operands, "StridedSlice")
    nodes.check()


@pytest.mark.parametrize("dtype", WIDTHS)
def test_tensors_that_threads_share(tier, dtype, rng):
    nodes = Nodes(rng, dtype)
    source = nodes.source((3, 139, 171))
    for order in ([0, 2, 1], [2, 1, 0], [1, 0, 2]):
        nodes.node("TRANSPOSE", [source, order])
    nodes.node("CONCATENATION", [source, source], "Concatenation", axis=2)
    nodes.node("PAD", [source, [[0, 0], [2, 1], [0, 150]]])
    nodes.node("GATHER", [source, nodes.index_input(rng.integers(139, size=400))], "Gather", axis=1)
    indices = nodes.index_input(rng.integers(4, size=(9, 1)))
    nodes.node("SCATTER_ND", [indices, nodes.source((9, 139, 171)), [5, 139, 171]])
    for count in (2, 3, 8):
        parts = [nodes.source((171, 139)) for _ in range(count)]
        nodes.node("PACK", parts, "Pack", valuesCount=count, axis=-1)
    nodes.check(tier)


@pytest.mark.parametrize("dtype", WIDTHS)
def test_each_kind_of_transpose_tile(tier, dtype, rng):
    nodes = Nodes(rng, dtype)
    for channels in (2, 3, 4, 5, 7, 12, 17):
        pixels, planes = nodes.source((35, 19, channels)), nodes.source((2, channels, 67))
        nodes.node("TRANSPOSE", [pixels, [1, 0, 2]])
        nodes.node("TRANSPOSE", [pixels, [2, 0, 1]])
        nodes.node("TRANSPOSE", [planes, [0, 2, 1]])
    for shape in (256, 20), (2, 3, 3), (5, 2, 3), (3, 9, 2):
        nodes.node("TRANSPOSE", [nodes.source(shape), [1, 0, 2][: len(shape)]])
    nodes.check(tier)


@pytest.mark.parametrize("dtype", ["int8", "int16", "float32", "int64"])
def test_transposes_of_rows_that_share_cache_sets(tier, dtype, rng):
    nodes = Nodes(rng, dtype)
    for rows in (17, 70):
        source = nodes.source((2, rows, 2048))
        nodes.node("TRANSPOSE", [source, [0, 2, 1]])
        # The slices leave rows that are no whole number of tiles.
        for length in (67, 121):
            box = [0, 0, 2048 - length], [2, rows, length]
            bounds = [nodes.constant(each, "int32") for each in box]
            part = nodes.add("SLICE", [source, *bounds], nodes.like(source, box[1]))
            nodes.node("TRANSPOSE", [part, [0, 2, 1]])
    nodes.check(tier)


@pytest.mark.parametrize("dtype", WIDTHS)
def test_transposes_whose_short_sides_join_other_axes(tier, dtype, rng):
    nodes = Nodes(rng, dtype)
    for shape in (5, 3, 7, 3), (2, 37, 2, 5), (3, 4, 128, 4):
        source = nodes.source(shape)
        for order in (3, 2, 1, 0), (3, 2, 0, 1), (1, 3, 2, 0), (3, 1, 0, 2):
            nodes.node("TRANSPOSE", [source, list(order)])
    nodes.node("TRANSPOSE", [nodes.source((5, 9, 7, 2, 3)), [3, 2, 1, 0, 4]])
    nodes.check(tier)


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_a_short_side_takes_in_part_of_a_long_axis(tier, dtype, rng):
    nodes = Nodes(rng, dtype)
    for shape in (8, 4096, 8), (5, 6002, 3), (3, 6001, 5):
        nodes.node("TRANSPOSE", [nodes.source(shape), [2, 1, 0]])
    nodes.check(tier)


@pytest.mark.parametrize("length", [12, 20, 49, 70, 150])
def test_transposes_of_runs_that_suit_no_shuffle(tier, length, rng):
    nodes = Nodes(rng, "int8")
    for shape in (7, 3, 9), (260, 2, 11):
        nodes.node("TRANSPOSE", [nodes.source((*shape, length)), [2, 1, 0, 3]])
    nodes.check(tier)


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_long_runs_at_every_alignment(tier, dtype, rng):
    nodes = Nodes(rng, dtype)
    for length in (129, 145, 161, 177, 192, 197):
        source = nodes.source((11, 3, length))
        nodes.node("TRANSPOSE", [source, [1, 0, 2]])
        nodes.node("PAD", [source, [[0, 0], [1, 0], [131, 2]]])
    nodes.check(tier)


def test_empty_tensors(rng):
    nodes = Nodes(rng, "float32")
    empty = nodes.source((2, 0, 3))
    nodes.node("RESHAPE", [empty, [-1, 6]])
    nodes.node("RESHAPE", [empty, [0, -1]])
    nodes.node("TRANSPOSE", [empty, [2, 0, 1]])
    nodes.node("TILE", [empty, [2, 2, 2]])
    nodes.node("TILE", [nodes.source((2, 3)), [0, 2]])
    nodes.node("REVERSE_V2", [empty, [1]])
    nodes.node("PAD", [empty, [[0, 1], [1, 1], [0, 0]]])
    nodes.node("CONCATENATION", [empty, nodes.source((2, 4, 3))], "Concatenation", axis=1)
    nodes.node("GATHER", [nodes.source((4, 3)), nodes.index_input(np.zeros(0))], "Gather")
    nodes.check()


def test_ends_as_offsets(rng):
    nodes = Nodes(rng, "float32")
    operands = [nodes.source((9, 9)), [2, 7], [5, -4], [2, -1]]
    nodes.node("STRIDED_SLICE", operands, "StridedSlice", offset=True)
    assert nodes.check()[0].shape == (3, 4)


def test_concatenation_rescales_uint8(tier, rng):
    model = Model()
    scales = [0.06, 0.04, *rng.integers(1, 10, 20) / 100]  # simple ratios make ties
    parts = [model.input((9, 40), "uint8", scale, rng.integers(256)) for scale in scales]
    outputs = [
        model.add("CONCATENATION", parts, model.like(parts[axis]), "Concatenation", axis=axis)
        for axis in (0, 1)
    ]
    check(model.build(*outputs), tier)


@pytest.mark.native
def test_int16_is_moved_whatever_its_scale(rng):
    model = Model()
    first, second = (model.input((1, 3, 4, 5), "int16", scale) for scale in (0.1, 0.3))
    margins = model.constant([[0, 0], [1, 2], [2, 1], [0, 0]], "int32")
    shape, value = model.constant([3, 7], "int32"), model.input((), "int16", 0.1)
    outputs = [
        model.add("CONCATENATION", [first, second], model.like(first, scale=0.2), "Concatenation"),
        model.add("PAD", [first, margins], model.like(second, zero_point=300)),
        model.add("FILL", [shape, value], model.like(value)),
        model.add("BROADCAST_TO", [value, shape], model.like(value), version=3),
    ]
    check(model.build(*outputs))


@pytest.mark.native
def test_int16_with_a_zero_point_is_not_joined():
    model = Model()
    source = model.input((2, 3), "int16", 0.1, 5)
    joined = model.add("CONCATENATION", [source, source], model.like(source), "Concatenation")
    assert left_to_runtime(accelerated(model.build(joined))) == ["CONCATENATION"]


@pytest.mark.native
def test_complex_numbers_are_reshaped_and_sliced(rng):
    nodes = Nodes(rng, "complex64")
    for family in (reshapes, slices, strided_slices, transposes):
        family(nodes, rng)
    nodes.feed = [values + 1j * (values + 1) for values in nodes.feed]
    nodes.check()


def test_shapes_computed_in_the_graph_follow_a_resize(rng):
    model = Model()
    source = model.input((2, 3, 4), "float32")
    shape = model.add("SHAPE", [source], model.tensor([3], "int32"), "Shape", outType=2)
    bounds = [model.constant([number], "int32") for number in (1, 2, 1)]
    middle = model.tensor([], "int32")
    model.add("STRIDED_SLICE", [shape, *bounds], middle, "StridedSlice", shrinkAxisMask=1)
    parts = [middle, model.constant(-1, "int32")]
    packed = model.add("PACK", parts, model.tensor([2], "int32"), "Pack", valuesCount=2)
    built = model.build(model.add("RESHAPE", [source, packed], model.like(source)), shape)
    reshaped, _ = check(built, inputs=[random_values(rng, (5, 7, 2), "float32")])
    assert reshaped.shape == (7, 10)


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize("value", [None, 0, 7])
def test_padding_before_a_convolution(dtype, value, rng):
    model, quantization = Model(), random_quantization(rng, dtype)
    source = model.input((1, 9, 8, 5), dtype, **quantization)
    operands = [source, model.constant([[0, 0], [1, 2], [3, 0], [0, 0]], "int32")]
    if value is not None:
        operands.append(model.constant(source.zero_point ^ value, dtype, **quantization))
    padded = model.add("PADV2", operands, model.like(source, (1, 12, 11, 5)))
    check(model.build(layers.conv(model, rng, padded, 8, padding=SAME)))


@pytest.mark.parametrize("index", [-1, 4, 2**31 - 1, -(2**31), 2**32, 2**62])
@pytest.mark.parametrize("name", ["GATHER", "GATHER_ND"])
def test_an_index_out_of_range_raises(name, index, rng):
    nodes = Nodes(rng, "float32")
    indices = nodes.index_input([[1], [index]], "int32" if index < 2**31 else "int64")
    nodes.node(name, [nodes.source((4, 3)), indices], "Gather" if name == "GATHER" else None)
    interpreter = accelerated(nodes.build())
    with pytest.raises(RuntimeError, match="node 0 failed: an index is out of range"):
        run(interpreter, nodes.feed)
    nodes.feed[0][1] = 3
    assert run(interpreter, nodes.feed)[0].ravel()[3] == nodes.feed[1][3, 0]


@pytest.mark.native
@pytest.mark.parametrize("index", [[-1, 0], [0, 3], [4, 0], [2**31 - 1, -(2**31)]])
def test_scattering_out_of_range_raises(index, rng):
    nodes = Nodes(rng, "float32")
    nodes.node("SCATTER_ND", [nodes.index_input([[1, 1], index]), nodes.source([2]), [4, 3]])
    with pytest.raises(RuntimeError, match="node 0 failed: an index is out of range"):
        run(accelerated(nodes.build()), nodes.feed)


@pytest.mark.native
def test_a_range_of_floats_adds_up_its_roundings(rng):
    nodes = Nodes(rng, "float32")
    for terms in (0, 1, 0.1), (5, -3.3, -0.7), (0.1, 300, 0.001), (0, 1.1e5, 0.1):
        nodes.node("RANGE", [nodes.constant(term, "float32") for term in terms], "Range")
    for ours, theirs in zip(nodes.check(), run(reference(nodes.build()), [])):
        np.testing.assert_array_equal(ours, theirs)


MALFORMED = [
    ("RESHAPE", [[5, -1]], {}),
    ("RESHAPE", [[-1, -1]], {}),
    ("EXPAND_DIMS", [5], {}),
    ("SQUEEZE", [], {"options": "Squeeze", "squeezeDims": [1]}),
    ("TRANSPOSE", [[0, 1, 1, 2]], {}),
    ("TRANSPOSE", [[1, 0]], {}),
    ("SLICE", [[0, -1, 0, 0], [1, 2, 1, 1]], {}),
    ("SLICE", [[0, 5, 0, 0], [1, -1, 1, 1]], {}),
    ("STRIDED_SLICE", [[0], [1], [0]], {"options": "StridedSlice"}),
    ("STRIDED_SLICE", [[2], [3], [1]], {"options": "StridedSlice", "shrinkAxisMask": 1}),
    ("STRIDED_SLICE", [[0] * 5, [1] * 5, [1] * 5], {"options": "StridedSlice"}),
    ("STRIDED_SLICE", [[1], [9], [1]], {"options": "StridedSlice", "offset": True}),
    ("REVERSE_V2", [[0, 2]], {}),
    ("REVERSE_V2", [[1, 1]], {}),
    ("REVERSE_V2", [[4]], {}),
    ("SPACE_TO_BATCH_ND", [[2, 2], [[0, 0], [0, 0]]], {}),
    ("SPACE_TO_BATCH_ND", [[0, 2], [[0, 0], [0, 0]]], {}),
    ("SPACE_TO_BATCH_ND", [[2, 2], [[-1, 0], [0, 0]]], {}),
    ("BATCH_TO_SPACE_ND", [[2, 2], [[0, 0], [0, 0]]], {}),
    ("BATCH_TO_SPACE_ND", [[2, 1], [[0, 7], [0, 0]]], {}),
    ("BATCH_TO_SPACE_ND", [[2], [[0, 0]]], {}),
    ("SCATTER_ND", [[1, 2], [4]], {}),
    ("TILE", [[1, 2]], {}),
    ("TILE", [[1, -1, 1, 1]], {}),
    ("TILE", [[2**30] * 4], {}),
    ("PAD", [[[0, 0], [-1, 0], [0, 0], [0, 0]]], {}),
    ("PAD", [[[2**30, 2**30]] * 4], {}),
    ("PAD", [[[1, 1]]], {}),
    ("MIRROR_PAD", [[[2, 0]] * 4], {"options": "MirrorPad"}),
    ("CONCATENATION", [[1]], {"options": "Concatenation"}),
    ("CONCATENATION", [], {"options": "Concatenation", "axis": 4}),
    ("PACK", [[1]], {"options": "Pack", "valuesCount": 2}),
    ("UNPACK", [], {"options": "Unpack", "num": 1}),
    ("SPLIT_V", [[3], 0], {"options": "SplitV", "numSplits": 1}),
    ("GATHER", [[2]], {"options": "Gather"}),
    ("GATHER", [[0]], {"options": "Gather", "axis": 1, "batchDims": 1}),
    ("GATHER_ND", [[0] * 5], {}),
    ("DEPTH_TO_SPACE", [], {"options": "DepthToSpace", "blockSize": 2}),
    ("SPACE_TO_DEPTH", [], {"options": "SpaceToDepth", "blockSize": 0}),
    ("SUM", [[4]], {"options": "Reducer"}),
    ("ARG_MAX", [4], {"options": "ArgMax", "outputType": 2}),
    ("RESIZE_BILINEAR", [[0, 4]], {"options": "ResizeBilinear"}),
    ("MAX_POOL_2D", [], {"options": "Pool2D", "strideW": 1, "strideH": 1}),
]


@pytest.mark.parametrize("name, operands, fields", MALFORMED)
def test_malformed_nodes_are_declined(name, operands, fields, rng, caplog):
    nodes = Nodes(rng, "float32" if name[:3] in ("RES", "MAX") else "int32")
    nodes.node(name, [nodes.source((2, 3, 4, 6)), *operands], **fields)
    with caplog.at_level("INFO", "tflite_accel"):
        assert left_to_runtime(accelerated(nodes.build())) == [name]
    assert name in caplog.text and "not implemented" not in caplog.text
