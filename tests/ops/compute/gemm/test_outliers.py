import layers
import numpy as np
import pytest
from models import Model, random_quantization
from oracle import check, steps_of


def convolution(rng, depth, taps, stride, extremes):
    """Build a convolution in which all but `extremes` weights fit an int8 around the zero point."""
    model, channels, zero_point = Model(), 37, int(rng.choice([60, 190]))
    source = model.input((1, 11, 13, depth), "uint8", **random_quantization(rng, "uint8"))
    output = layers.conv(model, rng, source, channels, taps, stride)
    weights = rng.integers(-60, 60, channels * depth * taps[0] * taps[1]) + zero_point
    places = [0, weights.size - 1, *rng.choice(weights.size, extremes)][:extremes]
    weights[places] = 255 * (zero_point < 128)
    layers.set_filter(model, weights.astype(np.uint8), zero_point)
    return model.build(output)


# The cases are a plain matrix, one segment, explicit im2col, and several segments.
@pytest.mark.parametrize(
    ("depth", "taps", "stride"), [(70, (1, 1), 1), (24, (1, 1), 2), (3, (3, 3), 2), (21, (3, 3), 2)]
)
def test_the_extreme_weights_count_in_full(tier, depth, taps, stride, rng):
    check(convolution(rng, depth, taps, stride, max(depth // 16, 2)), tier, threads=3)


@pytest.mark.tiers(where=lambda tier: tier.bytes)
@pytest.mark.parametrize(("extremes", "sums_rows"), [(2, False), (200, True)])
def test_only_many_take_a_sum_of_each_row(extremes, sums_rows, rng):
    step = steps_of(convolution(rng, 70, (1, 1), 1, extremes))[-1]
    assert any("rounding=raw" in kernel for kernel in step.kernels) == sums_rows
