import re

import layers
import pytest
from models import Model, random_quantization, random_values
from oracle import accelerated, assert_same, reference, run
from planning import watching


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_a_lower_tile_takes_the_last_rows(tier, dtype, rng):
    """No tile height above 1 divides 13 rows, and few are left over for the last tile."""
    model = Model()
    source = model.input((1, 1, 13, 40), dtype, **random_quantization(rng, dtype))
    built = model.build(layers.conv(model, rng, source, 192))
    for threads in (1, 2):
        inputs = [random_values(rng, source.shape, dtype)]
        with watching() as seen:
            got = run(accelerated(built, tier, threads), inputs)
        assert_same(got, run(reference(built), inputs))
        assert threads > 1 or re.search("rest=[1-9]", repr(seen.kernels))
