import pytest
from oracle import accelerated, assert_same, reference, run

from tflite_accel import Delegate
from tflite_accel.delegate import boards
from tflite_accel.system import host


@pytest.fixture
def compare(tier, monkeypatch):
    """Return a function that compares a model with the reference on each set of inputs.

    It returns the kinds of the steps that ran for the last set.
    """
    monkeypatch.setenv(host.ISA_VARIABLE, tier)

    def check(built, *inputs, threads=1, **options):
        delegate = Delegate(disable_tflite_runtime_fallback=True, **options)
        ours, theirs = accelerated(built, threads=threads, delegate=delegate), reference(built)
        for values in inputs:
            assert_same(run(ours, values), run(theirs, values))
        return [step.kind for step in delegate.report().partitions[0].steps]

    return check


@pytest.fixture
def force(monkeypatch):
    """Return a function that forces the named algorithm, for the rest of the test."""
    return lambda name: monkeypatch.setenv(boards.ALGORITHM_VARIABLE, name)
