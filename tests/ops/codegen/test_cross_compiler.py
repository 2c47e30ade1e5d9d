"""Test that the cross-compiled kernels of the Arm tests are the ones that users get on Arm."""

import os

import cross_compiler
import pytest
from catalogue import sample
from oracle import accelerated
from planning import watching

from tflite_accel.jit import building


@pytest.mark.skipif(not os.environ.get(cross_compiler.VARIABLE), reason="nothing is cross-compiled")
@pytest.mark.tiers("dotprod")  # One tier will do, and Numba is slow under emulation.
def test_a_cross_compiled_object_equals_a_native_one():
    from tflite_accel.ops.codegen import compiler  # It is too slow to import at collection.

    with watching() as seen:
        accelerated(sample("aligned_pointwise", "int8").build()).allocate_tensors()
    assert seen.kernels
    assert building.compile_object is cross_compiler._compile_remotely
    for variant in seen.kernels:
        ours = compiler.compile_object(variant, "kernel")
        assert ours.startswith(b"\x7fELF")
        assert building.compile_object(variant, "kernel") == ours
