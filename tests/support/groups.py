"""Force groups of steps, whatever the cost model says, and check them against the reference."""

from unittest import mock

from guard_pages import guarded_workspace
from machines import pose_as_small_machine
from oracle import EVERY_OPERATOR, accelerated, assert_same, left_to_runtime, reference, run

from tflite_accel import Delegate
from tflite_accel.cache import subgraphs
from tflite_accel.graph.schedule import depth_first, slices
from tflite_accel.graph.schedule.bands import DepthFirstGroup


def without_bands():
    """Return a patch under which no steps run depth first, so every tensor is in the arena."""
    return mock.patch.object(depth_first._Search, "_may_gain", lambda *_: False)


def longest(group):
    return len(group.members) ** 2


def _force(monkeypatch, kind, saving, **cache_sizes):
    """Return a list that will receive each group of this kind that gets into a plan."""
    chosen, emit = [], kind.emit

    def record(group, *arguments):
        chosen.append(group)
        emit(group, *arguments)

    pose_as_small_machine(monkeypatch, handover_cycles=1, **cache_sizes)
    monkeypatch.setattr(kind, "emit", record)
    monkeypatch.setattr(depth_first, "_spills", lambda *_: True)
    monkeypatch.setattr(depth_first._Search, "_may_gain", lambda *_: True)
    monkeypatch.setattr(
        depth_first._Search, "_saving", lambda _, g: saving(g) if isinstance(g, kind) else -1
    )
    # The plans must not depend on which kernels the cache happens to have.
    monkeypatch.setattr(subgraphs, "foreseen", lambda _: ())
    monkeypatch.setattr(subgraphs, "opened", lambda request: request)
    return chosen


def force_bands(monkeypatch, band, saving=longest):
    """Force depth-first groups whose bands have so many rows of their grid."""
    monkeypatch.setattr(DepthFirstGroup, "_best_band", lambda _: band)
    return _force(monkeypatch, DepthFirstGroup, saving)


def force_slices(monkeypatch, level1_bytes):
    """Force groups over slices of channels. The cache's size sets the width of a slice."""
    return _force(monkeypatch, slices.SliceGroup, longest, level1_bytes=level1_bytes)


def check_guarded(model, runs, threads=1, at_end=True, **options):
    """Compare with the reference on each set of inputs, with the scratch memory between guards."""
    delegate = Delegate(disable_tflite_runtime_fallback=True, **options)
    with guarded_workspace(at_end):
        ours, theirs = accelerated(model, None, threads, EVERY_OPERATOR, delegate), reference(model)
        assert not left_to_runtime(ours)
        for inputs in runs:
            assert_same(run(ours, inputs), run(theirs, inputs))
