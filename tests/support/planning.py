"""Watch what native code asks of Python, and which kernels the plans use."""

import contextlib
from unittest import mock

from tflite_accel.tflite import choosing, partition


class Requests:
    def __init__(self):
        self.calls, self.plans = 0, []

    @property
    def kernels(self):
        return {variant for plan in self.plans for variant in plan.kernels}


@contextlib.contextmanager
def watching():
    seen, answer, plan = Requests(), partition.Partition.answer, choosing.plan_partition

    def count(*arguments):
        seen.calls += 1
        return answer(*arguments)

    def keep(*arguments):
        seen.plans.append(plan(*arguments))
        return seen.plans[-1]

    with (
        mock.patch.object(partition.Partition, "answer", count),
        mock.patch.object(choosing, "plan_partition", keep),
    ):
        yield seen
