"""Pose as a machine on which small tensors are worth tiling and sharing among threads."""

from tflite_accel.ops.target.tiers import Target
from tflite_accel.system import host


def pose_as_small_machine(monkeypatch, handover_cycles=None, **cache_sizes):
    """Give it small caches that are very dear to spill from, and perhaps cheap threads."""
    # The level 2 cache is private, or else a thread would get the shares of the idle cores too.
    memory = {"level2_sharers": 1, "spill_cycles_per_byte": 100, **cache_sizes}
    monkeypatch.setattr(host, "cache_sizes", lambda: memory)
    if handover_cycles:
        real_costs = Target.costs.fget

        def costs(target):
            core = real_costs(target)
            return core._replace(scheduling=core.scheduling._replace(handover=handover_cycles))

        monkeypatch.setattr(Target, "costs", property(costs))
