"""The plans that a model would get on any tier, even one that this machine cannot run."""

from unittest import mock

from oracle import accelerated

from tflite_accel.tflite import partition


def plans_for(model, tier, threads=1):
    """Each partition is planned for `tier` too, beside the plan that the host gets."""
    plans, plan_partition, make_plan = [], partition.plan_partition, partition.Partition._plan

    def plan_for_tier(nodes, inputs, outputs, algebra, target, *rest):
        return plan_partition(nodes, inputs, outputs, algebra, target._replace(tier=tier), *rest)

    def plan_twice(self, context):
        with mock.patch.object(partition, "plan_partition", plan_for_tier):
            plans.append(make_plan(self, context))
        return make_plan(self, context)

    with mock.patch.object(partition.Partition, "_plan", plan_twice):
        accelerated(model, threads=threads).allocate_tensors()
    return plans


def variants_for(model, tier, threads=1):
    return list({v: None for plan in plans_for(model, tier, threads) for v in plan.kernels})
