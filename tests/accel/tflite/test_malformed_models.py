"""Seeded mutation of sound models. The delegate declines, refuses or runs each, in bounds.

A model with a declined node goes no further, and none is handed back. So only our kernels run, and
any crash is ours, whatever the runtime's own kernels would have done.
"""

import collections
import os
import re
from numbers import Real
from types import SimpleNamespace

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from catalogue import CASES, sample
from guard_pages import guarded
from models import Model
from oracle import EVERY_OPERATOR, accelerated, left_to_runtime, needs_litert, random_inputs
from processes import call
from samples import checker

from tflite_accel import Delegate

pytestmark = pytest.mark.native

MUTANTS = int(os.environ.get("TFLITE_ACCEL_TEST_MUTANTS", 4))  # Each model gets this many.
_LARGEST_RUN = 1 << 20  # A mutant runs only if no tensor has more elements.


def pick(rng, items):
    return items[rng.integers(len(items))]


def odd_number(rng, near):
    choices = [0, 1, -1, near - 1, near + 1, 2 * near, -near, 1 << 16, 2**31 - 1, -(2**31)]
    return int(np.clip(pick(rng, choices), -(2**31), 2**31 - 1))


def change_one(rng, values):
    if len(values):
        at = rng.integers(len(values))
        values[at] = odd_number(rng, int(values[at]))


def mutate_size(model, rng):
    change_one(rng, pick(rng, model.raw.tensors).shape)


def mutate_rank(model, rng):
    tensor = pick(rng, model.raw.tensors)
    shape = tensor.shape
    tensor.shape = pick(rng, [[], shape[1:], shape[::-1], [1, *shape], [*shape, *[1] * 6]])


def mutate_type(model, rng):
    pick(rng, model.raw.tensors).type = pick(rng, [0, 1, 2, 3, 4, 6, 7, 9])


def mutate_buffer(model, rng):
    tensor = pick(rng, model.raw.tensors)
    buffer = model.model.buffers[tensor.buffer]
    if tensor.buffer and rng.random() < 0.5:
        buffer.data = buffer.data[: len(buffer.data) // 2]
    else:
        tensor.buffer = int(rng.integers(len(model.model.buffers)))


def mutate_integers(model, rng):
    """Change a constant of int32s, such as axes, indices, sizes or paddings."""
    buffers = [model.model.buffers[t.buffer] for t in model.raw.tensors if t.buffer and t.type == 2]
    if buffers:
        buffer = pick(rng, buffers)
        buffer.data = buffer.data.copy()
        change_one(rng, buffer.data[: len(buffer.data) // 4 * 4].view(np.int32))


def mutate_quantization(model, rng):
    record = pick(rng, model.raw.tensors).quantization
    if record and record.scale:
        kind = rng.integers(4)
        if kind == 0:
            record.scale[0] = pick(rng, [0, -1, 1e-40, 1e-12, 1e12, 3e38, np.inf, np.nan])
        elif kind == 1:
            change_one(rng, record.zeroPoint)
        elif kind == 2:
            record.quantizedDimension = int(rng.integers(-1, 5))
        else:
            count = pick(rng, [0, 1, 3, 5, 7])
            record.scale, record.zeroPoint = record.scale[:1] * count, [0] * count


def mutate_operands(model, rng):
    operator = pick(rng, model.raw.operators)
    indices = pick(rng, [operator.inputs, operator.inputs, operator.outputs])
    other = int(rng.integers(-1, len(model.raw.tensors)))
    at = rng.integers(len(indices) + 1)
    indices[at : at + 1] = pick(rng, [[other], [other], []])


def mutate_options(model, rng):
    options = pick(rng, model.raw.operators).builtinOptions
    fields = {k: v for k, v in vars(options).items() if isinstance(v, Real)} if options else {}
    if fields:
        name, value = pick(rng, list(fields.items()))
        is_enum = re.search("padding|mode|Type|Function|Format|Spec", name)
        changed = int(rng.integers(0, 7)) if is_enum else odd_number(rng, int(value))
        setattr(options, name, not value if isinstance(value, bool) else changed)


MUTATIONS = [function for name, function in list(globals().items()) if name.startswith("mutate_")]


def mutant(case, seed):
    """Return a model that differs from the sample, in one way or two."""
    model, rng = sample(*case), np.random.default_rng([CASES.index(case), seed])
    sound = model.build()
    while model.build() == sound:
        for _ in range(pick(rng, [1, 1, 2])):
            graph = pick(rng, [each for each in model.model.subgraphs if each.operators])
            pick(rng, MUTATIONS)(SimpleNamespace(model=model.model, raw=graph), rng)
    return model.build()


def outcome(model, at_end):
    stage, delegate = "unreadable", Delegate()
    delegate._state.policy.hands_back = False
    with guarded(at_end) as guard:
        try:
            interpreter = accelerated(model, resolver=EVERY_OPERATOR, delegate=delegate)
            if delegate.report().declined:
                return "declined"
            stage = "refused"
            interpreter.allocate_tensors()
            details = interpreter.get_input_details() + interpreter.get_output_details()
            if max(np.prod(detail["shape"], dtype=float) for detail in details) > _LARGEST_RUN:
                return "planned"
            if any(node["op_name"] == "WHILE" for node in interpreter._get_ops_details()):
                return "planned"  # A run may never end.
            stage = "failed"
            guard.run(interpreter, random_inputs(interpreter))
        except (RuntimeError, ValueError) as error:
            # A Python exception's name would mean that a check is missing.
            assert not re.search(r"tflite-accel: (?!Memory)\w+Error", str(error)), error
            return stage
    return "ran"


def run_mutants(first_seed):
    outcomes = collections.Counter()
    for case in CASES:
        for seed in range(first_seed, first_seed + MUTANTS):
            print(*case, seed, flush=True)  # A crash leaves no other trace.
            outcomes[outcome(mutant(case, seed), at_end=seed % 4 > 0)] += 1
    assert min(outcomes["ran"], outcomes["declined"]) > len(CASES) // 2, outcomes


def test_mutants():
    call(run_mutants, MUTANTS * int(os.environ.get("TFLITE_ACCEL_TEST_SEED", 0)))


@pytest.mark.parametrize(
    ("shape", "reason"),
    [
        ([1] * 9, "more than 8 dimensions"),
        ([1 << 15, 1 << 14], "2 GiB"),
    ],
)
def test_tensors_past_the_limits_are_declined(shape, reason):
    model, delegate = Model(), Delegate()
    source = model.input(shape, "float32")
    built = model.build(model.add("RELU", [source], model.like(source)))
    assert left_to_runtime(accelerated(built, delegate=delegate)) == ["RELU"]
    assert reason in delegate.report().declined[0].reason


@needs_litert
@pytest.mark.parametrize("name", ["INT4", "BFLOAT16", "FLOAT8_E4M3FN", "FLOAT8_E5M2", "COMPLEX128"])
def test_a_foreign_type_is_declined_by_name(name):
    model, delegate = Model(), Delegate()
    source = model.input([4], "float32")
    result = model.add("RESHAPE", [source, model.constant([4], "int32")], model.like(source))
    for handle in source, result:
        model.raw.tensors[handle.index].type = getattr(schema.TensorType, name)
    accelerated(model.build(result), delegate=delegate)
    assert f"has type {name.lower()}," in delegate.report().declined[0].reason


def test_a_constant_that_grows_is_computed_at_run_time():
    model, delegate = Model(), Delegate()
    seed, padding = model.constant([[1, 2]], "float32"), model.constant([[0, 1100]] * 2, "int32")
    grown = model.add("PAD", [seed, padding], model.like(seed))
    total = model.add("ADD", [grown, model.input([1], "float32")], model.like(seed), "Add")
    built = model.build(total)
    interpreter = accelerated(built, delegate=delegate)
    checker(built)(interpreter)
    (partition,) = delegate.report().partitions
    assert "PAD" in {node.name for step in partition.steps for node in step.nodes}


def test_a_graph_with_a_cycle_is_declined_whole():
    model, delegate = Model(), Delegate()
    source = model.input([4], "float32")
    last = model.like(source)
    model.add("ABS", [model.add("ADD", [source, last], model.like(source), "Add")], last)
    accelerated(model.build(last), delegate=delegate)
    reasons = [item.reason for item in delegate.report().declined]
    assert reasons == ["node 1 (ABS) writes a tensor that was already read or written"] * 2
