import numpy as np
import pytest
from models import Model, random_quantization, random_values
from oracle import check

# Shapes and axes for each way through: windows, long rows, short rows, and two runs of axes.
LAYOUTS = [
    ((2, 7, 7, 93), [1, 2]),
    ((3, 40, 32), [-2, 1]),
    ((5, 9, 83), [2]),
    ((9, 1, 13), [0, 1, 2]),
    ((7, 11, 3), [-1]),
    ((2, 3, 4, 5, 32), [1, 3]),
]


def reduce(model, name, source, axes, keep_dims=False, **output):
    operands = [source, model.constant(axes, "int32")]
    return model.add(name, operands, model.like(source, **output), "Reducer", keepDims=keep_dims)


def reductions(rng, name, dtype, layouts):
    model, inputs, outputs = Model(), [], []
    for shape, axes in layouts:
        source = model.input(shape, dtype, **random_quantization(rng, dtype))
        # Floats lean one way, so that no total is mere rounding error.
        inputs.append(np.asarray(random_values(rng, shape, dtype) + (dtype == "float32"), dtype))
        scale = {"MEAN": rng.choice([0.01, 0.05, 0.2]), "SUM": rng.choice([0.02, 1, 8])}.get(name)
        output = random_quantization(rng, dtype, scale) if scale else {}
        outputs.append(reduce(model, name, source, axes, bool(rng.integers(2)), **output))
    return model.build(*outputs), inputs


@pytest.mark.parametrize("dtype", ["float32", "uint8", "int8", "int32"])
@pytest.mark.parametrize("name", ["MEAN", "SUM", "REDUCE_MAX"])
def test_layouts(tier, name, dtype, rng):
    model, inputs = reductions(rng, name, dtype, LAYOUTS)
    check(model, tier, inputs, threads=2)
