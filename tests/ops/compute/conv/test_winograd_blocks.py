"""Winograd's results hold for any `kc` block, and for any number of tiles in its last group."""

import layers
import numpy as np
import pytest
from groups import check_guarded
from models import Model, random_quantization, random_values
from oracle import accelerated, reference, run

from tflite_accel import Delegate
from tflite_accel.ops.compute.conv.winograd import blocking

DEPTH, KC, CHANNELS = 96, 32, 37
HEIGHT = 3  # The register tile has this many rows. It is odd, so it parts an int16's two bytes.
# Each image is one row of so many tiles: fewer than a group, a whole one, and then overlapping.
TILE_COUNTS = 1, 2, HEIGHT, HEIGHT + 1, 3 * HEIGHT - 1, 7 * HEIGHT + 1


@pytest.fixture
def blockings(monkeypatch):
    """Force several `kc` blocks and a low register tile. Return the blockings that steps use."""
    used, choose = [], blocking.with_shared_panel_width

    def forced(*arguments):
        best = choose(*arguments)
        height = min(best.height, HEIGHT)
        changes = {"kc": KC, "pretransforms_filter": False, "block_tiles": 4 * height}
        used.append(best._replace(height=height, **changes))
        return used[-1]

    monkeypatch.setattr(blocking, "with_shared_panel_width", forced)
    return used


def convolution(rng, dtype, side):
    """Return a model, and an input for each number of tiles. The last tile is a partial one."""
    shapes = [(1, side, side * count - 1, DEPTH) for count in TILE_COUNTS]
    model = Model()
    source = model.input(shapes[0], dtype, **random_quantization(rng, dtype))
    output = layers.conv(model, rng, source, CHANNELS, (3, 3))
    return model.build(output), [[random_values(rng, shape, dtype)] for shape in shapes]


integers = pytest.mark.tiers("neon", "avx2")


@pytest.mark.parametrize(
    ("dtype", "side"),
    [
        ("float32", 2),
        ("float32", 4),
        pytest.param("uint8", 2, marks=integers),
        pytest.param("int8", 4, marks=integers),
        pytest.param("int16", 4, marks=integers),
    ],
)
def test_kc_blocks_add_to_each_sum_once(dtype, side, blockings, force, rng):
    force(f"winograd_{side}x{side}")
    check_guarded(*convolution(rng, dtype, side))
    assert {each.transform.side for each in blockings} == {side}


@pytest.mark.tiers(needs="fp16")
def test_kc_blocks_of_float16s(blockings, force, rng):
    force("winograd_2x2")
    model, runs = convolution(rng, "float32", side=2)
    ours = accelerated(model, delegate=Delegate(reduce_fp32_to_fp16=True))
    for inputs in runs:
        (got,), (want,) = run(ours, inputs), run(reference(model), inputs)
        assert 1e-4 < np.abs(got - want).max() / np.abs(want).max() < 2e-2
    assert {each.dot.weight for each in blockings} == {np.dtype("float16")}
