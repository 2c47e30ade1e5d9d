"""The kernels that a model would use on any tier, even one that this machine cannot run."""

from dataclasses import replace
from unittest import mock

from oracle import accelerated

from tflite_accel.ops.core.linkage import variant_of
from tflite_accel.tflite import partition


def variants_for(model, tier, threads=1):
    """Each partition is planned for `tier` too, beside the plan that the host gets."""
    found = {}
    schedule_partition = partition.schedule_partition

    def plan_twice(nodes, inputs, outputs, target, *rest):
        twins, copies = partition.copy_nodes(nodes)
        twin_inputs, twin_outputs = ([copies[t] for t in group] for group in (inputs, outputs))
        foreign = replace(target, tier=tier)
        for stage in schedule_partition(twins, twin_inputs, twin_outputs, foreign, *rest).stages:
            found.update((variant_of(call, tier), None) for task in stage.tasks for call in task)
        return schedule_partition(nodes, inputs, outputs, target, *rest)

    with mock.patch.object(partition, "schedule_partition", plan_twice):
        accelerated(model, threads=threads).allocate_tensors()
    return list(found)
