import os
import zlib

import cross_compiler
import numpy as np
import pytest
from oracle import TIERS

cross_compiler.install()


@pytest.fixture(params=TIERS)
def tier(request):
    return request.param


@pytest.fixture
def rng(request):
    """Seeded by the test's name and parameters. TFLITE_ACCEL_TEST_SEED draws other cases."""
    seed = int(os.environ.get("TFLITE_ACCEL_TEST_SEED", 0))
    return np.random.default_rng([zlib.crc32(request.node.name.encode()), seed])
