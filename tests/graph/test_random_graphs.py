"""However nodes are wired, rewrites, fusion, aliases and the arena change no result."""

import collections
import dataclasses
import os
from unittest import mock

import pytest
from oracle import accelerated, assert_same, check, reference, run
from processes import own_process
from random_graphs import random_graph

from tflite_accel.graph import pipeline
from tflite_accel.graph.ir.inspection import VERIFY_VARIABLE
from tflite_accel.graph.memory import arena
from tflite_accel.graph.memory.arena import place
from tflite_accel.graph.schedule import epilogue_fusion

TYPES = ["float32", "uint8", "int8"]
CASES = range(60)
_EMULATED = [("float32", 0), ("int8", 0)]


@pytest.mark.parametrize(
    ("dtype", "case"),
    [
        pytest.param(dtype, case, marks=() if (dtype, case) in _EMULATED else pytest.mark.native)
        for dtype in TYPES
        for case in CASES
    ],
)
def test_a_random_graph_agrees_with_the_reference(dtype, case):
    model, inputs, declined = random_graph(dtype, case)
    check(model, inputs=inputs, declined=declined)


def fuse_despite_outputs(schedule):
    epilogue_fusion.fuse_epilogues(careless := dataclasses.replace(schedule, external=set()))
    schedule.steps = careless.steps


CARELESS_PASSES = [
    entry._replace(run=fuse_despite_outputs) if entry.name == "epilogue-fusion" else entry
    for entry in pipeline.PASSES
]


def count_readers_once(tensors):
    return collections.Counter(set(tensors))


def place_and_free_early(uses):
    """Each tensor's last use moves to the stage before, unless that is also its first."""
    stages = collections.defaultdict(list)
    for stage, tensors in enumerate(uses):
        for tensor in tensors:
            stages[tensor].append(stage)
    early = [[] for _ in uses]
    for tensor, (first, *later) in stages.items():
        for stage in {first, max([first, *(stage - 1 for stage in later)])}:
            early[stage].append(tensor)
    return place(early)


BUGS = {
    "an_output_is_fused_away": (pipeline, "PASSES", CARELESS_PASSES),
    "a_shared_value_is_fused_away": (epilogue_fusion, "Counter", count_readers_once),
    "a_lifetime_ends_early": (arena, "place", place_and_free_early),
}


def is_caught(bug, dtype, case):
    """Only a wrong result counts, with no verifier, and only if it is right without the bug."""
    model, inputs, declined = random_graph(dtype, case)
    with mock.patch.object(*BUGS[bug]), mock.patch.dict(os.environ, {VERIFY_VARIABLE: "0"}):
        interpreter = accelerated(model)
        got = run(interpreter, inputs)
    try:
        assert_same(got, run(reference(model), inputs))
    except AssertionError:
        check(model, inputs=inputs, declined=declined)
        return True
    return False


@pytest.mark.native
@pytest.mark.parametrize("bug", BUGS)
@own_process
def test_the_graphs_catch_a_planted_bug(bug):
    for dtype in TYPES:
        assert any(is_caught(bug, dtype, case) for case in CASES), dtype
