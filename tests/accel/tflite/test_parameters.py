"""Operators' parameter structs have grown, and an old runtime's end early."""

import ctypes

import layers
import numpy as np
import pytest
from models import Model
from oracle import RUNTIME_NAME, accelerated, assert_same, left_to_runtime, run, runtime

from tflite_accel.tflite.reader import nodes

pytestmark = pytest.mark.native


def slices(count, version=1, **fields):
    model = Model()
    source = model.input([12], "float32")
    bounds = [model.constant([n], "int32") for n in (3, 5, 1)]
    for _ in range(count):
        output = model.like(source, [5 if fields else 2])
        model.add("STRIDED_SLICE", [source, *bounds], output, "StridedSlice", version, **fields)
        model.output(output)
    return model.build()


def assert_as_without_the_delegate(model, inputs):
    interpreter = accelerated(model, resolver="BUILTIN_WITHOUT_DEFAULT_DELEGATES")
    assert left_to_runtime(interpreter) == []
    assert_same(run(interpreter, inputs), run(runtime.Interpreter(model_content=model), inputs))


def test_what_lies_after_a_struct_is_not_a_parameter():
    libc, model = ctypes.CDLL(None), slices(50)
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    # Use up the heap's holes, and leave new ones that are full of ones.
    for _ in range(200_000):
        libc.malloc(24)
    blocks = [ctypes.memset(libc.malloc(2**15), 1, 2**15) for _ in range(100)]
    for block in blocks[::2]:
        libc.free(block)
    assert_as_without_the_delegate(model, [np.arange(12, dtype="float32")])


def test_a_late_field_counts_wherever_the_runtime_obeys_it():
    assert_as_without_the_delegate(slices(1, offset=True), [np.arange(12, dtype="float32")])


def test_a_late_field_counts_if_the_version_promises_it(rng, monkeypatch):
    monkeypatch.setattr(nodes, "is_at_least_2_14", lambda _: False)
    model = Model()
    source, wanted = model.input((1, 2, 2, 3), "float32"), model.constant([1, 4, 4, 2], "int32")
    output = layers.transpose_conv(model, rng, source, wanted, 2, (3, 3), 2, activation=1)
    model.model.operatorCodes[0].version = 4
    assert_as_without_the_delegate(model.build(output), [rng.random(source.shape, "float32")])


def test_the_age_of_the_runtime_is_told(monkeypatch):
    answers, ask = [], nodes.is_at_least_2_14
    monkeypatch.setattr(nodes, "is_at_least_2_14", lambda context: answers.append(ask(context)))
    accelerated(slices(1))
    assert answers == [not __import__(RUNTIME_NAME).__version__.startswith("2.13.")]
