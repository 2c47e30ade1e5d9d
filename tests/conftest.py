import os
import zlib

import numpy as np
import pytest
import sampling
import shared_cache
from oracle import TIERS

from tflite_accel import host
from tflite_accel.tflite import recall

shared_cache.install()


@pytest.fixture(autouse=True)
def own_plans(monkeypatch):
    monkeypatch.setenv(shared_cache.VARIABLE, os.urandom(8).hex())
    recall._seen.clear()


@pytest.fixture(params=TIERS)
def tier(request):
    return request.param


@pytest.fixture
def rng(request):
    """Seeded by the test's name and parameters. TFLITE_ACCEL_TEST_SEED draws other cases."""
    seed = int(os.environ.get("TFLITE_ACCEL_TEST_SEED", 0))
    return np.random.default_rng([zlib.crc32(request.node.name.encode()), seed])


def pytest_collection_modifyitems(config, items):
    kept = sampling.sampled(items, os.environ.get(host.ISA_VARIABLE))
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept
