"""Work is shared evenly. These tests only calculate, so they need no machine with many cores."""

import numpy as np
import pytest

from tflite_accel.graph.pipeline import lower
from tflite_accel.graph.schedule.parallelize import rectangles, split
from tflite_accel.ops.compute.window import SAME
from tflite_accel.ops.core.elements import INT8, Quantization
from tflite_accel.ops.core.node import Node, Parameters
from tflite_accel.ops.core.sizes import ceil_div
from tflite_accel.ops.core.tensor import Dense, Tensor
from tflite_accel.ops.target.tiers import TIERS, Target

LAYERS = {
    "first": ("CONV_2D", (224, 224, 3), (32, 3, 3, 3), 2),
    "narrow": ("CONV_2D", (112, 112, 32), (16, 1, 1, 32), 1),
    "middle": ("CONV_2D", (14, 14, 96), (576, 1, 1, 96), 1),
    "small image": ("CONV_2D", (7, 7, 960), (320, 1, 1, 960), 1),
    "small window": ("CONV_2D", (7, 7, 512), (512, 3, 3, 512), 1),
    "one pixel": ("CONV_2D", (1, 1, 2048), (4096, 1, 1, 2048), 1),
    "depthwise": ("DEPTHWISE_CONV_2D", (56, 56, 144), (1, 3, 3, 144), 1),
    "small depthwise": ("DEPTHWISE_CONV_2D", (7, 7, 960), (1, 5, 5, 960), 1),
}


def step_of(name, image, filter_shape, stride, target):
    def tensor(shape, scale, data=None):
        return Tensor(
            INT8,
            shape,
            Quantization([scale]),
            content=None if data is None else Dense(data, memo=None),
        )

    channels = filter_shape[0 if name == "CONV_2D" else 3]
    output = tensor((1, image[0] // stride, image[1] // stride, channels), 1)
    options = Parameters(padding=SAME, stride_height=stride, stride_width=stride, activation=0)
    inputs = [tensor((1, *image), 0.1), tensor(filter_shape, 0.1, np.ones(filter_shape, INT8))]
    (step,) = lower(Node(0, name, 1, inputs, [output], options), target)
    return step


@pytest.mark.parametrize("any_tier", [t for t in TIERS if t.name != "portable"], ids=repr)
@pytest.mark.parametrize("layer", LAYERS)
def test_threads_get_even_shares(layer, any_tier):
    # A small image has hardly more tiles than 64, and then some thread must take two.
    for threads, allowed in [(4, 1.2), (64, 2)]:
        target = Target(any_tier, threads)
        step = step_of(*LAYERS[layer], target)
        tasks = rectangles(step, target)
        covered = np.zeros((step.rows, step.columns), int)
        for rows, columns in tasks:
            covered[rows.start : rows.stop, columns.start : columns.stop] += 1
        assert (covered == 1).all()

        # A matrix instruction takes as long on a strip of rows, however few of them are used.
        packing = step.channel_layout.dot.packing
        strip = packing.row_multiple if packing.is_amx else 1
        whole = ceil_div(step.rows, strip) * step.columns
        sizes = [ceil_div(len(rows), strip) * len(columns) / whole for rows, columns in tasks]
        queues = split(range(len(tasks)), threads)
        busiest = max(sum(sizes[task] for task in queue) for queue in queues)
        # A share as short as the handover is not worth cutting further.
        assert busiest <= max(allowed / threads, target.costs.scheduling.handover / step.cycles)


def test_a_small_step_stays_on_one_thread():
    target = Target(TIERS[0], 64)
    step = step_of("CONV_2D", (4, 4, 16), (16, 1, 1, 16), 1, target)
    assert len(rectangles(step, target)) == 1
