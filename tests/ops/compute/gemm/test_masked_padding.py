"""A float layer with few output channels reads its padded input in place, through masks."""

import layers
import numpy as np
import pytest
from groups import check_guarded, force_bands
from image_graphs import float_convolution
from machines import pose_as_small_machine
from models import SAME, VALID, Model, random_values
from planning import watching

from tflite_accel.ops.compute.conv.algorithms import Kn2Row

pytestmark = pytest.mark.every_tier

# A case is an input's shape, output channels, taps, a PAD's margins, and the window's options.
CASES = [
    ((2, 6, 7, 48), 1, (3, 3), None, {"padding": SAME}),
    ((1, 9, 4, 49), 8, (2, 3), None, {"padding": SAME, "dilation": 3}),
    ((2, 9, 8, 17), 16, (3, 3), None, {"padding": SAME, "stride": 2, "activation": 1}),
    ((1, 7, 9, 16), 3, (5, 6), None, {"padding": SAME, "stride": 3}),
    ((1, 4, 5, 48), 2, (3, 3), [(5, 0), (1, 4)], {"padding": VALID}),
]


def copies_its_input(seen):
    return any(str(each.kernel).startswith("stage") for each in seen.kernels)


@pytest.mark.parametrize("algorithm", ["gemm", "output_stationary", "inner_product"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_any_window_needs_no_copy(compare, force, monkeypatch, case, algorithm, rng):
    pose_as_small_machine(monkeypatch, handover_cycles=1, level1_bytes=2048)
    monkeypatch.setattr(Kn2Row, "applies", lambda *_: False)
    force(algorithm)
    with watching() as seen:
        compare(
            float_convolution(rng, *case[:-1], **case[-1]),
            [random_values(rng, case[0], "float32")],
            threads=3,
        )
    assert not copies_its_input(seen)


def test_many_output_channels_take_a_copy(compare, force, rng):
    force("gemm")
    shape = 1, 5, 5, 48
    with watching() as seen:
        compare(float_convolution(rng, shape, 24, (3, 3)), [np.ones(shape, "float32")])
    assert copies_its_input(seen)


def test_masks_in_a_depth_first_group(force, monkeypatch, rng):
    groups = force_bands(monkeypatch, band=2)
    force("gemm")
    model = Model()
    source = model.input((2, 13, 6, 8), "float32")
    wide = layers.conv(model, rng, source, 48)
    strided = layers.conv(model, rng, layers.conv(model, rng, wide, 48), 16, (3, 3), stride=2)
    built = model.build(layers.conv(model, rng, strided, 5, (3, 3), stride=2))
    with watching() as seen:
        check_guarded(built, [[random_values(rng, source.shape, "float32")]], threads=2)
    assert groups and not copies_its_input(seen)
