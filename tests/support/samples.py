"""Small models for tests of the delegate's behaviour. They share their few kernels."""

import layers
import numpy as np
from models import Model
from oracle import assert_same, random_inputs, reference, run

SHAPE = (1, 32, 32, 16)  # enough work to share among threads


def pointwise(model, source, channels=16):
    return layers.conv(model, np.random.default_rng(channels), source, channels)


def whole_model():
    model = Model()
    return model.build(pointwise(model, pointwise(model, model.input(SHAPE, "float32"), 32)))


def split_model(name=None):
    """Two convolutions, with a node between them that is not implemented."""
    model = Model()
    first = pointwise(model, model.input(SHAPE, "float32"), 32)
    middle = model.add("ADD_N", [first, first], model.like(first, name=name))
    return model.build(pointwise(model, middle))


def checker(model, seed=0):
    """A function that runs an interpreter of `model` and compares with the reference."""
    expected = reference(model)
    inputs = random_inputs(expected, seed)
    outputs = run(expected, inputs)
    return lambda interpreter: assert_same(run(interpreter, inputs), outputs)
