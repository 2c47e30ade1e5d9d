"""Tensors between convolutions take the sign of byte that the tier multiplies."""

import layers
import pytest
from models import Model, random_quantization
from oracle import check, steps_of

from tflite_accel.system import host


def block(rng, dtype, shows):
    """Build a residual block. `shows` names a tensor that is an output too, or is pooled."""
    model = Model()
    source = model.input((1, 6, 7, 5), dtype, **random_quantization(rng, dtype))
    first = layers.conv(model, rng, source, 24)
    filtered = layers.depthwise(model, rng, first, activation=3)
    last = layers.conv(model, rng, filtered, 24)
    total = model.add("ADD", [first, last], model.like(last), "Add")
    outputs = [layers.conv(model, rng, total, 8)]
    if shows == "pooled":
        window = dict.fromkeys(("filterHeight", "filterWidth", "strideH", "strideW"), 2)
        outputs.append(model.add("AVERAGE_POOL_2D", [first], model.like(first), "Pool2D", **window))
    elif shows:
        outputs.append({"filtered": filtered, "total": total}[shows])
    return model.build(*outputs)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("shows", ["", "filtered", "total", "pooled"])
def test_no_result_changes(tier, dtype, shows, rng):
    check(block(rng, dtype, shows), tier)


@pytest.mark.tiers(where=lambda tier: tier.bytes)
def test_only_the_input_is_converted(rng):
    other = "int8" if host.choose_tier().bytes.activation == "uint8" else "uint8"
    steps = steps_of(block(rng, other, ""))
    assert [step.nodes[0].index for step in steps if "stage" in step.kernels] == [0]
