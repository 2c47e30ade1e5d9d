"""Pose as a machine on which small tensors are worth tiling and sharing among threads."""

from tflite_accel.ops.target.tiers import Target
from tflite_accel.system import host


def pose_as_small_machine(monkeypatch, handover_cycles=None, **cache_sizes):
    """Give it small caches that are very dear to spill from, and perhaps cheap threads."""
    monkeypatch.setattr(host, "cache_sizes", lambda: {**cache_sizes, "spill_cycles_per_byte": 100})
    if handover_cycles:
        real_costs = Target.costs.fget

        def costs(target):
            core = real_costs(target)
            return core._replace(scheduling=core.scheduling._replace(handover=handover_cycles))

        monkeypatch.setattr(Target, "costs", property(costs))
