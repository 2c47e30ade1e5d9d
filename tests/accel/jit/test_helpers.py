"""Compiling on the spare cores."""

import os
import sys

import pytest
from oracle import TIERS
from samples import whole_model
from variants import variants_for

from tflite_accel import host
from tflite_accel.jit import cache, helpers, loader

pytestmark = pytest.mark.native


@pytest.fixture
def machine(monkeypatch):
    def describe(cores, spare_mib):
        monkeypatch.setattr(helpers, "MOST_HELPERS", 7)
        monkeypatch.setattr(host, "usable_cores", lambda: cores)
        monkeypatch.setattr(host, "spare_bytes", lambda: spare_mib << 20)

    return describe


@pytest.mark.parametrize(
    ("kernels", "cores", "spare_mib", "count"),
    [(30, 4, 4000, 3), (30, 4, 700, 1), (30, 4, 350, 0), (30, 1, 4000, 0), (11, 4, 4000, 0)],
)
def test_helpers_need_work_cores_and_memory(machine, kernels, cores, spare_mib, count):
    machine(cores, spare_mib)
    assert helpers._count(kernels) == count
    assert helpers.can_help() == (cores > 1 and spare_mib >= 600)


def test_an_embedding_program_is_never_started_again(machine, monkeypatch):
    machine(4, 4000)
    monkeypatch.setattr(sys, "executable", "/usr/bin/uwsgi")
    assert helpers._count(30) == 0


def test_a_helper_writes_the_entry_that_this_process_would(tmp_path, monkeypatch):
    variant = variants_for(whole_model(), host.choose_tier(TIERS[0]))[0]
    loader.fill_cache([variant])
    own = cache.read(loader.cache_key(variant))
    monkeypatch.setenv("TFLITE_ACCEL_CACHE_DIR", str(tmp_path))
    assert helpers._start([variant]).wait() == 0
    assert cache.read(loader.cache_key(variant)) == own


def test_no_helper_outlives_the_compile(machine, monkeypatch, tmp_path):
    machine(3, 4000)
    monkeypatch.setattr(helpers, "_PROGRAM", "import time; time.sleep(600)")
    started, start = [], helpers._start
    monkeypatch.setattr(helpers, "_start", lambda work: started.append(start(work)) or started[-1])
    with pytest.raises(KeyboardInterrupt), helpers.compiling(range(30)):
        raise KeyboardInterrupt
    assert len(started) == 2
    assert not any(os.path.exists(f"/proc/{helper.pid}") for helper in started)
