"""kn2row is right for any window, and is chosen where the direct GEMM would leave lanes idle."""

import numpy as np
import pytest
from image_graphs import float_convolution
from models import SAME, VALID, random_values

from tflite_accel.system import host

pytestmark = pytest.mark.every_tier


def is_kn2row(kinds):
    return sum(kind.startswith("gemm") for kind in kinds) == 2 and "im2col gemm" not in kinds


@pytest.mark.parametrize(
    ("channels", "taps", "window"),
    [
        (1, (3, 3), {"padding": SAME}),
        (2, (3, 2), {"padding": SAME, "dilation": 4, "activation": 1}),
        (3, (2, 3), {"padding": VALID, "stride": 2}),
        (2, (1, 4), {"padding": SAME, "stride": 3}),
        (1, (3, 3), {"padding": VALID, "margins": [(4, 0), (1, 5)]}),
    ],
)
def test_any_window(compare, force, channels, taps, window, rng):
    force("kn2row")
    shape = 2, 7, 10, 13
    built = float_convolution(rng, shape, channels, taps, **window)
    assert is_kn2row(compare(built, [random_values(rng, shape, "float32")], threads=2))


@pytest.mark.parametrize(("shape", "taps"), [((1, 9, 5, 8), (3, 1)), ((1, 1, 9, 8), (1, 3))])
def test_products_that_lie_inside_their_padding(compare, force, shape, taps, rng):
    force("kn2row")
    built = float_convolution(rng, shape, 2, taps)
    assert is_kn2row(compare(built, [random_values(rng, shape, "float32")]))


def test_an_infinity_reaches_only_the_windows_over_it(compare, force, rng):
    force("kn2row")
    values = random_values(rng, (1, 6, 6, 8), "float32")
    values[0, 1, 4, 3] = np.inf
    assert is_kn2row(compare(float_convolution(rng, values.shape, 1, (3, 3), dilation=2), [values]))


@pytest.mark.parametrize(("depth", "is_chosen"), [(256, True), (4, False)])
def test_an_in_order_core_chooses_it_for_a_deep_layer(compare, monkeypatch, depth, is_chosen, rng):
    monkeypatch.setattr(host, "in_order", lambda: True)
    shape = 1, 12, 12, depth
    built = float_convolution(rng, shape, 1, (3, 3))
    assert is_kn2row(compare(built, [random_values(rng, shape, "float32")])) == is_chosen
