"""Test that symbolic sizes behave as ints do, in Python and in the native plan interpreter."""

import ctypes
import operator

import numpy as np
import pytest

from tflite_accel.graph.plan.format import Opcode, Plan
from tflite_accel.graph.plan.instructions import Code
from tflite_accel.jit.loader import entry_points
from tflite_accel.ops.compute.call import c_function
from tflite_accel.ops.core.algebra import Algebra, estimate, highest, larger, lowest, smaller
from tflite_accel.ops.core.sizes import ceil_div, provably, relying_on
from tflite_accel.runtime.structs import InterpretCall
from tflite_accel.system import host

OPERATIONS = [
    operator.add,
    operator.sub,
    operator.mul,
    smaller,
    larger,
    lambda a, b: a // larger(b, 1),
    lambda a, b: a % larger(b, 1),
    lambda a, b: a // smaller(b, -2),
    lambda a, b: a * larger(b, 1) // larger(b, 1),
    lambda a, b: ceil_div(4 * a + b, 6),
    lambda a, b: larger(a, 0).bit_length(),
    lambda a, b: 3 << a % 5,
    # These leave guards.
    lambda a, b: a if a < b else b - 1,
    lambda a, b: a + 1 if a == b else b,
    lambda a, b: a if b else 7,
]


def compute(recipe, variables):
    values = [*variables, -3, 2, 8, 24]
    for operation, first, second in recipe:
        values.append(OPERATIONS[operation](values[first], values[second]))
    return values


def run_natively(code, registers):
    (entry,) = entry_points([c_function(InterpretCall, host.choose_tier())])
    interpret = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 3)(entry)
    words = np.array([*code.shape_code, Opcode.RETURN], np.int32)
    return interpret(words.ctypes.data, registers.ctypes.data, None) == 0


def test_random_programs(rng):
    passed = refused = 0
    for _ in range(300):
        recipe = [(rng.integers(len(OPERATIONS)), *rng.integers(7 + n, size=2)) for n in range(7)]
        algebra, hints = Algebra(), rng.integers(1, 12, 3).tolist()
        variables = [algebra.input(n, 1, 40, hint) for n, hint in enumerate(hints)]
        sizes, code = compute(recipe, variables), Code(Plan(), algebra)
        assert list(map(estimate, sizes)) == compute(recipe, hints)
        places = [code.shared() for _ in variables]
        for variable, place in zip(variables, places):
            code.define(variable, place)
        results = list(map(code.register, sizes))
        code.add_guards()
        for numbers in [hints, *rng.integers(1, 41, (6, 3)).tolist()]:
            registers = np.array(code.plan.registers)
            registers[places] = numbers
            if not run_natively(code, registers):
                assert numbers is not hints
                refused += 1
                continue
            passed += 1
            want = compute(recipe, numbers)
            assert registers[results].tolist() == want
            assert all(lowest(size) <= n <= highest(size) for size, n in zip(sizes, want))
    assert passed > 1000 and refused > 100


def test_equal_sizes_need_no_guard():
    algebra = Algebra()
    height, width = algebra.input("h", 1, 999, 10), algebra.input("w", 3, 999, 20)
    pixels = (height + 2) * (width - 2)
    assert provably(pixels * 64 // (4 * (width - 2)) == 16 * height + 32)
    assert provably(ceil_div(2 * height, 2) == height) and provably(pixels * 8 % 4 == 0)
    assert not provably(height == width) and not relying_on(height == width)
    assert pixels > 0 and not algebra.guards
    assert len(range(height)) == 10 and len(algebra.guards) == 1


def test_a_loop_counter_cannot_steer_python():
    counter = Algebra().input("counter", 0, 9, depth=1)
    with pytest.raises(TypeError, match="cannot steer planning"):
        bool(counter > 3)
