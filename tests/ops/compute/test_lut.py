"""Test the kernel that maps bytes through a lookup table."""

import numpy as np
import pytest
from models import Model
from oracle import check


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("width", [16, 83])
def test_a_lookup_table_that_is_constant_at_either_end(tier, dtype, width):
    """The zero points move the table's varying part, and the scales change that part's length."""
    model, least, outputs, inputs = Model(), np.iinfo(dtype).min, [], []
    for scale, zero_point in [(0.07, 5), (0.07, 250), (0.11, 128), (0.5, 60), (0.01, 128)]:
        source = model.input((256, width), dtype, scale, least + zero_point)
        result = model.tensor(source.shape, dtype, 1 / 256, least)
        outputs.append(model.add("LOGISTIC", [source], result))
        inputs.append((np.arange(256)[:, None] + np.arange(width)).astype(dtype))
    check(model.build(*outputs), tier, inputs)
