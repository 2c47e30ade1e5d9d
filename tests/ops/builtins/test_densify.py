"""Test DENSIFY, with the sparse formats that the converter writes and with damaged ones."""

import pytest
from ai_edge_litert import schema_py_generated as schema
from models import Model, random_values
from oracle import accelerated, check, left_to_runtime

pytestmark = pytest.mark.native


def sparse_constant(model, rng, shape, dtype, order, compressed, blocks=(), **quantization):
    """Add a sparse constant. `blocks` has pairs of an axis and a block size, and `compressed` has
    the positions in `order` of the dimensions that are stored as CSR."""
    sides = dict(blocks)
    counts = [size // sides.get(axis, 1) for axis, size in enumerate(shape)] + [*sides.values()]
    sparsity, stored_count = schema.SparsityParametersT(), 1
    sparsity.traversalOrder, sparsity.blockMap, sparsity.dimMetadata = order, [*sides], []
    for number, axis in enumerate(order):
        sparsity.dimMetadata.append(level := schema.DimensionMetadataT())
        if number not in compressed:
            level.denseSize, stored_count = counts[axis], stored_count * counts[axis]
            continue
        kept = rng.random((stored_count, counts[axis])) < 0.6
        level.format, stored_count = schema.DimensionType.SPARSE_CSR, int(kept.sum())
        level.arraySegmentsType = level.arrayIndicesType = schema.SparseIndexVector.Int32Vector
        level.arraySegments, level.arrayIndices = schema.Int32VectorT(), schema.Int32VectorT()
        level.arraySegments.values = [0, *kept.sum(axis=1).cumsum().tolist()]
        level.arrayIndices.values = kept.nonzero()[1].tolist()
    handle = model.tensor(
        shape, dtype, data=random_values(rng, stored_count, dtype), **quantization
    )
    model.raw.tensors[handle.index].sparsity = sparsity
    return handle


FORMS = [
    ((6, 8), [0, 1], [1], []),
    ((6, 8), [1, 0], [0, 1], []),
    ((6, 8), [0, 1, 2], [1], [(1, 4)]),
    ((6, 8), [0, 1, 2, 3], [1], [(0, 3), (1, 2)]),
    ((6, 8), [1, 0, 3, 2], [1], [(0, 2), (1, 2)]),
    ((8, 1, 3, 6), [0, 1, 2, 3, 4], [3], [(0, 4)]),
]


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_forms(dtype, rng):
    model, quantization = Model(), {"scale": 0.5, "zero_point": 3} if dtype == "int8" else {}
    for shape, *form in FORMS:
        stored = sparse_constant(model, rng, shape, dtype, *form, **quantization)
        dense = model.add("DENSIFY", [stored], model.like(stored))
        if dtype != "float32":
            dense = model.add("DEQUANTIZE", [dense], model.tensor(shape, "float32"))
        operands = [model.input(shape, "float32"), dense]
        model.output(model.add("ADD", operands, model.like(dense), "Add"))
    check(model.build())


DAMAGE = {
    "index": lambda raw: raw.sparsity.dimMetadata[1].arrayIndices.values.__setitem__(0, 2),
    "negative": lambda raw: raw.sparsity.dimMetadata[1].arrayIndices.values.__setitem__(0, -1),
    "few_indices": lambda raw: raw.sparsity.dimMetadata[1].arrayIndices.values.pop(),
    "few_segments": lambda raw: raw.sparsity.dimMetadata[1].arraySegments.values.pop(),
    "falling": lambda raw: raw.sparsity.dimMetadata[1].arraySegments.values.__setitem__(1, 99),
    "few_levels": lambda raw: raw.sparsity.dimMetadata.pop(),
    "size": lambda raw: setattr(raw.sparsity.dimMetadata[0], "denseSize", 2**30),
    "side": lambda raw: setattr(raw.sparsity.dimMetadata[2], "denseSize", 0),
    "order": lambda raw: setattr(raw.sparsity, "traversalOrder", [0, 0, 2]),
    "block": lambda raw: setattr(raw.sparsity, "blockMap", [7]),
    "shape": lambda raw: setattr(raw, "shape", [2**14, 2**14]),
    "few_values": lambda raw: setattr(raw, "buffer", raw.buffer - 1),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_malformed_sparsity_is_declined(damage, rng):
    model = Model()
    model.constant([1.0], "float32")
    stored = sparse_constant(model, rng, (6, 8), "float32", [0, 1, 2], [1], [(1, 4)])
    DAMAGE[damage](model.raw.tensors[stored.index])
    built = model.build(model.add("DENSIFY", [stored], model.like(stored)))
    try:
        interpreter = accelerated(built)
    except ValueError as error:  # a recent runtime checks some of these as it loads
        assert "spars" in str(error).lower() and "tflite-accel" not in str(error)
    else:
        assert left_to_runtime(interpreter) == ["DENSIFY"]


def test_other_readers_of_a_sparse_constant_are_declined(rng):
    model = Model()
    operands = [
        model.input((2, 8), "float32"),
        sparse_constant(model, rng, (6, 8), "float32", [0, 1], [1]),
    ]
    product = model.add("FULLY_CONNECTED", operands, model.like(operands[0]), "FullyConnected")
    assert left_to_runtime(accelerated(model.build(product))) == ["FULLY_CONNECTED"]
