"""Each tier's vector code equals its portable definition, hook by hook.

A test draws inputs from all that the hook's docstring allows, and states the meaning in NumPy.
Both the tier's class and the portable one must give that, so the portable tier is tested too.
"""

import ast
import functools
import inspect
import math
import os
from pathlib import Path

import cross_compiler
import numpy as np
import pytest
from guard_pages import fenced
from hook_kernels import Memory, run
from processes import own_process

from tflite_accel.ops import simd
from tflite_accel.ops.codegen.compiler import instruction_set
from tflite_accel.ops.compute.gemm.tiling import registers_for
from tflite_accel.ops.core.elements import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    UINT16,
    UINT32,
    limits,
)
from tflite_accel.ops.numerics import piecewise_linear
from tflite_accel.ops.numerics.bfloat16 import to_bfloat16
from tflite_accel.ops.numerics.fma_requantization import ROUNDER_BITS
from tflite_accel.ops.numerics.quantization import round_half_away
from tflite_accel.ops.numerics.scaling import Rounding, pack_multipliers, requantization_names
from tflite_accel.ops.simd import arm, x86  # noqa: F401  (They define the subclasses.)
from tflite_accel.ops.simd.portable import EXPONENT_ROUNDER, Isa, Multiplier, Pipelined
from tflite_accel.ops.target.dots import (
    FMLA_IN_ORDER,
    SADALP,
    SADALP_IN_ORDER,
    SADALP_SUBTRACTING,
    SMLAL,
    SMLAL_SINGLE,
    VPDPBUSD,
    VPMADDWD,
    VPMADDWD_SINGLE,
    long_k_groups,
)
from tflite_accel.ops.target.tiers import TIERS
from tflite_accel.system import host

if os.environ.get(cross_compiler.VARIABLE):  # That compiler must find `hook_kernels`.
    folders = os.environ.get("PYTHONPATH"), str(Path(__file__).parent)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))

pytestmark = pytest.mark.every_tier

TRIALS = 2000
LENGTHS = (3, 32)  # One fills no register, and the other fills whole ones on every tier.
HELD = set()


def holds(*hooks):
    """Record that a test holds these hooks to their definitions."""
    HELD.update(hooks)
    return lambda test: test


@pytest.fixture
def cpu(tier):
    """The tier's record, with each reduced float format that this CPU has."""
    record = host.choose_tier(tier)
    for float_format in ("fp16", "bf16"):
        record = host.reduced_tier(record, float_format) or record
    return record


def check(cpu, name, *arguments, expected, ulps=0, seen_as=None, has_portable=True):
    """Compare both sides with `expected`, after `seen_as` hides what the contract leaves open.

    Floats compare as numbers, so the sign of a zero and the payload of a NaN do not count.
    """
    sides = (True, False) if has_portable and cpu.name != "portable" else (False,)
    for is_portable, results in zip(sides, run(cpu, name, arguments, expected, sides)):
        got, wanted = (seen_as(array) if seen_as else array for array in (results, expected))
        settings = [
            each for each in arguments if isinstance(each, str | int) or hasattr(each, "kr")
        ]
        side = f"{'portable' if is_portable else cpu.name} {name} {settings} {expected.shape}"
        if ulps:
            error = np.abs(got.astype(FLOAT64) - wanted) / float_steps(wanted)
            assert error.max() <= ulps, side
        else:
            np.testing.assert_array_equal(got, wanted, side)


def float_steps(values):
    return np.abs(values) - np.nextafter(np.abs(values), -np.ones_like(values))


def shape_of(lanes):
    return (TRIALS, lanes) if lanes else (TRIALS,)


def mixed(rng, values, edges):
    """Replace a quarter of the values with edge values."""
    chosen = rng.choice(np.array(edges, values.dtype), values.shape)
    return np.where(rng.random(values.shape) < 0.25, chosen, values)


def integers(rng, dtype, lanes, low=None, high=None):
    """Draw from all magnitudes, with the bounds and the values around zero."""
    low = np.iinfo(dtype).min if low is None else low
    high = np.iinfo(dtype).max if high is None else high
    values = rng.integers(low, high, shape_of(lanes), endpoint=True)
    shifts = rng.integers(0, max(-low, high).bit_length(), values.shape)
    values = np.where(rng.random(values.shape) < 0.5, values >> shifts, values)
    edges = [low, low + 1, -1, 0, 1, high // 2, high // 2 + 1, high - 1, high]
    return mixed(rng, values, edges).clip(low, high).astype(dtype)


def floats(rng, dtype, lanes, *more_edges):
    """Draw finite floats of all exponents, and those further edge values."""
    info, bits = np.finfo(dtype), np.dtype(f"u{dtype.itemsize}")
    sizes = rng.integers(0, np.array(info.max).view(bits), shape_of(lanes), bits).view(dtype)
    sizes = mixed(rng, sizes, [0, info.smallest_subnormal, info.tiny, 1, info.max, *more_edges])
    return np.where(rng.random(sizes.shape) < 0.5, -sizes, sizes)


def numbers(rng, dtype, lanes, *more_edges):
    is_float = dtype.kind == "f"
    return (
        floats(rng, dtype, lanes, np.inf, *more_edges) if is_float else integers(rng, dtype, lanes)
    )


def near_ties(rng, dtype, lanes, bits):
    """Draw halves of integers with that many bits, and the floats on each side of them."""
    halves = (integers(rng, INT64, lanes, -(2**bits), 2**bits) / 2).astype(dtype)
    return np.nextafter(halves, halves + rng.integers(-1, 2, halves.shape).astype(dtype))


def high_product(first, second, bits):
    return (first.astype(INT64) * second + (1 << bits - 1)) >> bits


def shifted_half_away(values, shifts):
    values, shifts = values.astype(INT64), shifts.astype(INT64)
    return np.sign(values) * ((np.abs(values) + (1 << shifts >> 1)) >> shifts)


def vectors_of(cpu, values):
    return np.hsplit(values, values.shape[1] // cpu.lanes)


def float_types(cpu):
    return [FLOAT32, *(dot.weight for dot in cpu.reduced if dot.weight == FLOAT16)]


# The hooks of Isa.


@holds("clamp")
def test_clamp(cpu, rng):
    for dtype in [*float_types(cpu), INT32, UINT8]:
        value = numbers(rng, dtype, 9, np.nan)
        low, high = np.sort(numbers(rng, dtype, 2)).T
        check(cpu, "clamp", value, low, high, expected=value.clip(low[:, None], high[:, None]))


@holds("extreme")
def test_extreme(cpu, rng):
    for dtype in [*float_types(cpu), INT8]:
        best, value = numbers(rng, dtype, 9), numbers(rng, dtype, 9, np.nan)
        check(cpu, "extreme", "max", best, value, expected=np.fmax(best, value))
        check(cpu, "extreme", "min", best, value, expected=np.fmin(best, value))


def test_extreme_skips_a_signalling_nan(cpu, rng):
    for dtype in float_types(cpu):
        for lanes in (0, 1, *LENGTHS):
            best = numbers(rng, dtype, lanes)
            infinities = rng.choice(np.array([-np.inf, np.inf], dtype), best.shape)
            # The bits that follow an infinity's are those of a signalling NaN.
            value = (infinities.view(f"u{dtype.itemsize}") + 1).view(dtype)
            for which in ("max", "min"):
                check(cpu, "extreme", which, best, value, expected=best)


@holds("in_own_register")
def test_in_own_register(cpu, rng):
    for registers in (1, 3):
        value = integers(rng, INT16, 2 * cpu.lanes * registers)
        check(cpu, "in_own_register", value, expected=value)


@holds("reciprocal")
@pytest.mark.tiers(needs="fp16")
def test_reciprocal(cpu):
    one, infinity = np.array([1, np.inf], FLOAT16).view(UINT16)
    every_value = np.arange(one, infinity + 1, dtype=UINT16).view(FLOAT16)
    for lanes in LENGTHS:
        value = np.resize(every_value, (len(every_value) // lanes + 1, lanes))
        check(cpu, "reciprocal", value, expected=1 / value, ulps=2)


@holds("quotient")
def test_quotient(cpu, rng):
    for lanes in (0, *LENGTHS):
        dividend = floats(rng, FLOAT32, lanes)
        divisor = mixed(rng, 2 ** rng.uniform(0, 100, dividend.shape), [1, 2 - 2**-23, 2.0**100])
        divisor = divisor.astype(FLOAT32)
        check(cpu, "quotient", dividend, divisor, expected=dividend / divisor, ulps=1)


@holds("to_bfloat16")
@pytest.mark.tiers(needs="bf16")
def test_to_bfloat16(cpu, rng):
    bits = floats(rng, FLOAT32, 16).view(UINT32)
    dropped = mixed(rng, bits & 0xFFFF, [0, 0x7FFF, 0x8000, 0x8001])
    value = (bits >> 16 << 16 | dropped).view(FLOAT32)
    check(cpu, "to_bfloat16", value, expected=to_bfloat16(value), has_portable=False)


@holds("coefficients")
def test_coefficients(cpu):
    values = [0.1, -3.0, 1e-3, 0.1]
    for dtype in float_types(cpu):
        for lanes in (3, 8):
            expected = np.repeat(np.array([values], dtype), lanes, axis=1)
            check(cpu, "coefficients", values, np.zeros((1, lanes), dtype), expected=expected)


@holds("nearest_integers")
def test_nearest_integers(cpu, rng):
    for lanes in (0, *LENGTHS):
        value = near_ties(rng, FLOAT32, lanes, 32).clip(-(2**31), 2**31 - 128).astype(FLOAT32)
        check(cpu, "nearest_integers", value, expected=round_half_away(value).astype(INT32))


@holds("times_power_of_two")
def test_times_power_of_two(cpu, rng):
    for lanes in (0, *LENGTHS):
        value = mixed(rng, rng.uniform(0.5, 2, shape_of(lanes)), [0.5, 1, 2, np.nan]).astype(
            FLOAT32
        )
        exponent = mixed(rng, rng.integers(-160, 140, value.shape), [-250, 250])
        with np.errstate(over="ignore"):
            expected = (value * 2.0**exponent).astype(FLOAT32)
        rounded = (exponent + EXPONENT_ROUNDER).astype(FLOAT32)
        check(cpu, "times_power_of_two", value, rounded, expected=expected)


def prescaled(value, tier):
    return value * instruction_set(tier).rounding_prescale(value.shape[1])


@holds("nearest_bytes", "nearest_bytes_stages", "rounding_prescale")
def test_nearest_bytes(cpu, rng):
    for dtype in (INT8, UINT8):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        for lanes in (1, 16, *LENGTHS, 64):
            extremes = [np.nan, np.inf, -np.inf, 3e9, -3e9, 2e4, -2e4]
            value = mixed(rng, near_ties(rng, FLOAT32, lanes, 10), extremes)
            zero_point = integers(rng, INT64, 0, low, high)
            rounded = round_half_away(np.nan_to_num(value, nan=-999).clip(-999, 999))
            expected = (rounded + zero_point[:, None]).clip(low, high).astype(dtype)
            scaled = functools.partial(prescaled, value)
            check(cpu, "nearest_bytes", scaled, zero_point, dtype, expected=expected)
            if lanes == 32:
                check(cpu, "nearest_bytes_in_stages", scaled, zero_point, dtype, expected=expected)


@holds("add_quads")
def test_add_quads(cpu, rng):
    for dtype in (INT8, UINT8):
        for lanes in (1, 4, 32):
            sums, values = integers(rng, INT32, lanes), integers(rng, dtype, 4 * lanes)
            expected = sums + values.reshape(TRIALS, lanes, 4).sum(axis=2, dtype=INT32)
            check(cpu, "add_quads", sums, values, expected=expected)


@holds("round_doubles")
def test_round_doubles(cpu, rng):
    def saturated(values):
        return values.clip(-(2**30), 2**30)

    value = mixed(rng, near_ties(rng, FLOAT64, cpu.lanes, 34), [-np.inf, -1e300, 2.0**63, np.inf])
    expected = round_half_away(saturated(value)).astype(INT32)
    check(cpu, "round_doubles", value, expected=expected, seen_as=saturated)


@holds("high_multiply")
def test_high_multiply(cpu, rng):
    for lanes in (0, 6, *LENGTHS):
        value, multiplier = integers(rng, INT32, lanes), integers(rng, INT32, lanes)
        value += (value == -(2**31)) & (multiplier == -(2**31))
        expected = high_product(value, multiplier, 31).astype(INT32)
        check(cpu, "high_multiply", value, multiplier, expected=expected)


@holds("high_multiply_shorts")
def test_high_multiply_shorts(cpu, rng):
    for lanes in LENGTHS:
        value, multiplier = integers(rng, INT16, lanes), integers(rng, INT16, lanes)
        value += (value == -(2**15)) & (multiplier == -(2**15))
        expected = high_product(value, multiplier, 15).astype(INT16)
        check(cpu, "high_multiply_shorts", value, multiplier, expected=expected)


@holds("rounding_shift")
def test_rounding_shift(cpu, rng):
    for lanes in (0, *LENGTHS):
        value, shift = integers(rng, INT32, lanes), integers(rng, INT32, lanes, 0, 31)
        expected = shifted_half_away(value, shift).astype(INT32)
        check(cpu, "rounding_shift", value, shift, expected=expected)


def draw_multipliers(rng, lanes):
    """Return Q31 multipliers and right shifts, as `quantize_multiplier` could give them."""
    multiplier = 2**30 + integers(rng, INT64, lanes, 0, 2**30 - 1)
    return mixed(rng, multiplier, [0, 2**30, 2**30, 2**31 - 1]), integers(rng, INT64, lanes, 1, 31)


def packed(rounding, multiplier, right):
    """Return a function that packs the requantization parameters as a tier wants them."""

    def pack(tier):
        table = pack_multipliers(tier, rounding, multiplier.ravel(), -right.ravel()).value
        return dict(zip(requantization_names(tier, rounding), table.swapaxes(0, 1)))

    return pack


def draw_rescaling(rng, lanes, vectors, rounding):
    """Return accumulators, their requantization parameters, and the rescaled values."""
    multiplier, right = draw_multipliers(rng, lanes)
    requantization = packed(rounding, multiplier, right)
    multiplier, right = np.tile(multiplier, vectors), np.tile(right, vectors)
    # Half of the values land beside a tie within the range of a byte, where the rounding shows.
    ties = rng.integers(-600, 600, right.shape) * 2.0 ** (right + 30) / np.maximum(multiplier, 1)
    ties = (ties + rng.integers(-2, 3, right.shape)).clip(-(2**31), 2**31 - 1).astype(INT32)
    value = np.where(rng.random(right.shape) < 0.5, ties, integers(rng, INT32, lanes * vectors))
    if rounding == Rounding.SIGNED:
        fits = np.abs(value * (multiplier / 2**31)) + 2.0 ** (right - 1) < 2**31 - 2
        value = np.where(fits, value, value // 4)
    return value, requantization, shifted_half_away(high_product(value, multiplier, 31), right)


@holds("rescale_down", "saturate_rescaled")
def test_rescale_down_to_bytes(cpu, rng):
    for vectors in (1, 4):
        value, parameters, rescaled = draw_rescaling(rng, cpu.lanes, vectors, Rounding.UNSIGNED)
        expected = rescaled.clip(0, 255).astype(UINT8)
        check(cpu, "rescale_to_bytes", value, parameters, False, None, expected=expected)

        value, parameters, rescaled = draw_rescaling(rng, cpu.lanes, vectors, Rounding.SIGNED)
        offset = integers(rng, INT32, 0, -255, 255)
        expected = (rescaled + offset[:, None]).clip(0, 255).astype(UINT8)
        check(cpu, "rescale_to_bytes", value, parameters, True, offset, expected=expected)


@holds("to_signed_bytes")
def test_to_signed_bytes(cpu, rng):
    for vectors in (1, 4):
        value, parameters, rescaled = draw_rescaling(rng, cpu.lanes, vectors, Rounding.SIGNED)
        zero_point = integers(rng, INT64, 0, -128, 127)
        expected = (rescaled + zero_point[:, None]).clip(-128, 127).astype(INT8)
        check(cpu, "rescale_to_signed_bytes", value, parameters, zero_point, expected=expected)


@holds("saturate_rounded")
@pytest.mark.parametrize("dtype", [INT8, UINT8], ids=str)
def test_saturate_rounded(cpu, rng, dtype):
    for vectors in (1, 3, 4):
        outputs = integers(rng, INT32, cpu.lanes * vectors, -(2**15), 2**15 - 1)
        expected = outputs.clip(*limits(dtype)).astype(dtype)
        check(cpu, "round_to_bytes", outputs + ROUNDER_BITS, dtype == INT8, expected=expected)


@holds("addends")
def test_addends(cpu, rng):
    source = rng.standard_normal(shape_of(cpu.lanes), FLOAT32)
    check(cpu, "take_addends", Memory(source), 3, expected=np.tile(source, 3))


@holds("rescale_once")
def test_rescale_once(cpu, rng):
    value, (multiplier, right) = integers(rng, INT32, cpu.lanes), draw_multipliers(rng, cpu.lanes)
    multiplier = multiplier >> 16 << 16  # Packing keeps 15 bits of it.
    expected = high_product(value, multiplier, 31 + right).astype(INT32)
    check(cpu, "rescale_once", value, packed(Rounding.SINGLE, multiplier, right), expected=expected)


@holds("saturate_to_bytes")
def test_saturate_to_bytes(cpu, rng):
    for vectors, offset in ((1, None), (4, None), (5, integers(rng, INT32, 0, -255, 255))):
        value = integers(rng, INT32, cpu.lanes * vectors)
        total = value.astype(INT64) + (0 if offset is None else offset[:, None])
        expected = total.clip(0, 255).astype(UINT8)
        check(cpu, "saturate_to_bytes", vectors_of(cpu, value), offset, expected=expected)


@holds("saturate_to_shorts")
def test_saturate_to_shorts(cpu, rng):
    for vectors in (1, 2, 3):
        value = integers(rng, INT32, cpu.lanes * vectors)
        expected = value.clip(-(2**15), 2**15 - 1).astype(INT16)
        check(cpu, "saturate_to_shorts", vectors_of(cpu, value), expected=expected)


@holds("pause")
def test_pause(cpu, rng):
    value = integers(rng, INT32, cpu.lanes)[:4]
    check(cpu, "pause", value, expected=value)


# The hooks of Multiplier, for each of a tier's Dots.


def dots_of(cpu):
    dots = cpu.floats, cpu.shorts, cpu.shorts_for(INT16), cpu.bytes, cpu.halves, *cpu.reduced
    return [
        dot
        for dot in (*dots, cpu.is_arm and FMLA_IN_ORDER, cpu.bytes is SADALP and SADALP_IN_ORDER)
        if dot
    ]


def lanes_of(cpu, dot):
    return cpu.lanes * 4 // dot.accumulator.itemsize


def splits_activations(dot):
    return dot.packing.in_halves and dot.weight != INT16


def operands(rng, dtype, lanes):
    """Return stored operands and their values. Floats are small integers, so sums are exact."""
    if dtype.kind != "f" and dtype != BFLOAT16:
        stored = integers(rng, dtype, lanes)[:200]
        return stored, stored.astype(INT64)
    values = rng.integers(-11, 12, (200, lanes))
    return to_bfloat16(values.astype(FLOAT32)) if dtype == BFLOAT16 else values.astype(
        dtype
    ), values


@holds("multiplier", "begin", "multiply", "end")
def test_multiply(cpu, rng):
    for dot in dots_of(cpu):
        # A whole iteration, and the shortest tail.
        for k_groups, vectors in {dot.loop.unroll: 2, dot.packing.k_group_multiple: 3}.items():
            check_multiply(cpu, rng, dot, k_groups, vectors)


@holds("vectors_in")
@pytest.mark.tiers(where=lambda tier: tier.bytes is VPDPBUSD)
@pytest.mark.parametrize("dtype", [INT8, UINT8], ids=str)
def test_multiply_by_long_k_groups(cpu, dtype, rng):
    check_multiply(cpu, rng, long_k_groups(dtype, 4), k_groups=1, vectors=1, rows=3)


def check_multiply(cpu, rng, dot, k_groups, vectors, rows=4, name="multiply_tile", memory=Memory):
    channels, depth = vectors * lanes_of(cpu, dot), k_groups * dot.kr
    halves = 2 if dot.packing.in_halves else 1
    starts, start_values = zip(
        *(operands(rng, dot.accumulator, halves * channels) for _ in range(rows))
    )
    # What follows the k-groups in a row must have no effect.
    length = max(k_groups, dot.loop.unroll) * dot.kr
    sources, values = zip(*(operands(rng, dot.activation, length) for _ in range(rows)))
    panel, weights = operands(rng, dot.weight, depth * channels)
    if dot is SADALP:  # Two weights that share a 16-bit sum must not both be -128.
        for array in (panel, weights):
            first, second = np.moveaxis(array.reshape(len(array), k_groups // 2, 2, -1), 2, 0)
            second += (first == -128) & (second == -128)
    if dot.packing.complements:
        weights.reshape(len(weights), k_groups // 2, 2, -1)[:, :, 1] *= -1

    left = np.stack(values, 1)[..., :depth]
    right = weights.reshape(-1, k_groups, channels, dot.kr).swapaxes(2, 3)
    right = right.reshape(-1, depth, channels)
    if splits_activations(dot):
        sums = [((left & 255) - dot.packing.offset) @ right, (left >> 8) @ right]
    else:
        left = left - dot.packing.offset
        sums = [left @ (right & 255), left @ (right >> 8)] if halves == 2 else [left @ right]
    expected = (np.stack(start_values, 1) + np.concatenate(sums, -1)).astype(dot.accumulator)
    arguments = dot, list(starts), [*map(memory, sources)], memory(panel), k_groups
    is_plain = not (splits_activations(dot) or dot.packing.complements)
    has_portable = is_plain and dot.weight != BFLOAT16 and dot.kr < 16
    check(cpu, name, *arguments, expected=expected, has_portable=has_portable)


PIPELINED_DOTS = {
    dot.name: dot for dot in (SADALP, SADALP_IN_ORDER, SADALP_SUBTRACTING, FMLA_IN_ORDER)
}


@holds("preload", "iterate")
@pytest.mark.tiers("neon")
@pytest.mark.parametrize("name", PIPELINED_DOTS)
def test_iterate(cpu, name, rng):
    dot = PIPELINED_DOTS[name]
    for iterations, rows, vectors in ((1, 1, 1), (3, 1, 1), (3, 2, 3), (3, 4, 4)):
        check_multiply(cpu, rng, dot, iterations * dot.loop.unroll, vectors, rows, "iterate_tile")


def before_a_guard_page(array):
    def allocate(shape, dtype):
        return fenced(math.prod(shape) * dtype.itemsize, at_end=True).view(dtype).reshape(shape)

    return Memory(array, allocate)


@pytest.mark.tiers("neon")
@own_process
def test_iterate_stays_in_bounds_with_every_tile_shape(tier):
    """The last trial's rows and panel each end where an unreadable page begins."""
    cpu, rng = host.choose_tier(tier), np.random.default_rng(0)
    for dot in PIPELINED_DOTS.values():
        for rows in range(1, dot.registers.max_rows + 1):
            for vectors in range(1, 7):  # No panel is wider.
                if registers_for(cpu, dot, rows, vectors) <= cpu.registers:
                    print(dot, rows, vectors, flush=True)  # A crash leaves no other trace.
                    shape = 2 * dot.loop.unroll, vectors, rows
                    check_multiply(cpu, rng, dot, *shape, "iterate_tile", before_a_guard_page)


@holds("accumulate")
def test_accumulate(cpu, rng):
    for dot in dots_of(cpu):
        if dot.packing.in_halves:  # It shares the instruction of another Dot.
            continue
        lanes, is_matrix = lanes_of(cpu, dot), dot.packing.row_multiple == 2
        size = (2 if is_matrix else lanes) * dot.kr
        start, expected = operands(rng, dot.accumulator, lanes)
        activations, left = operands(rng, dot.activation, size)
        weights, right = operands(rng, dot.weight, size)
        left, right = (each.reshape(len(start), -1, dot.kr) for each in (left, right))
        sums = left @ right.swapaxes(1, 2) if is_matrix else (left * right).sum(-1)
        expected = (expected + sums.reshape(-1, lanes)).astype(dot.accumulator)
        arguments = dot, "accumulate", start, activations, weights
        check(cpu, "on_multiplier", *arguments, expected=expected, has_portable=not is_matrix)


def test_accumulate_of_an_inner_product(cpu, rng):
    """Only the sum over the lanes is specified."""
    dot = cpu.lanewise_dot(INT8)
    start, total = operands(rng, INT32, cpu.lanes)
    activations, left = operands(rng, dot.activation, cpu.lanes * dot.kr)
    weights, right = operands(rng, dot.weight, cpu.lanes * dot.kr)
    expected = (total + (left * right).reshape(len(start), cpu.lanes, -1).sum(-1)).astype(INT32)
    arguments = dot, "accumulate", start, activations, weights
    check(cpu, "on_multiplier", *arguments, expected=expected, seen_as=lambda v: v.sum(-1, INT32))


@holds("load")
@pytest.mark.tiers(where=lambda tier: tier.shorts is VPMADDWD)
def test_single_products(cpu, rng):
    start, total = operands(rng, INT32, cpu.lanes)
    weights, right = operands(rng, INT16, cpu.lanes)
    for dtype in (INT8, UINT8):
        dot = VPMADDWD_SINGLE._replace(activation=dtype)
        activations, left = operands(rng, dtype, cpu.lanes)
        expected = (total + left * right).astype(INT32)
        arguments = dot, "accumulate", start, activations, weights
        check(cpu, "on_multiplier", *arguments, expected=expected)
        arguments = dot, "load", Memory(activations), 1
        check(cpu, "on_multiplier", *arguments, expected=activations, has_portable=False)


@holds("load")
@pytest.mark.tiers(where=lambda tier: tier.shorts is SMLAL)
def test_smlal_widens_bytes_as_it_loads_them(cpu, rng):
    for dtype in (INT8, UINT8):
        activations, values = operands(rng, dtype, 3 * cpu.lanes)
        arguments = SMLAL_SINGLE._replace(activation=dtype), "load", Memory(activations), 3
        check(cpu, "on_multiplier", *arguments, expected=values.astype(INT16), has_portable=False)


@holds("load_weights")
def test_load_weights_widens_compressed_weights(cpu, rng):
    for dot in (cpu.floats, cpu.shorts):
        panel, values = operands(rng, INT8, 3 * cpu.lanes * dot.kr)
        expected = values.astype(dot.weight)
        check(cpu, "on_multiplier", dot, "load_weights", Memory(panel), 3, expected=expected)


@holds("broadcasts")
def test_broadcasts(cpu, rng):
    for dot in filter(None, (cpu.floats, cpu.shorts, cpu.depthwise_bytes)):
        row, _ = operands(rng, dot.activation, dot.loop.unroll * dot.kr)
        for k_groups in (dot.loop.unroll - 1, dot.loop.unroll):
            expected = np.tile(row.reshape(len(row), -1, dot.kr)[:, :k_groups], cpu.lanes)
            check(cpu, "on_multiplier", dot, "broadcasts", Memory(row), k_groups, expected=expected)


@holds("copies")
def test_copies(cpu, rng):
    bias = integers(rng, INT32, 3 * cpu.lanes)
    check(cpu, "on_multiplier", cpu.shorts, "copies", Memory(bias), 3, 2, expected=np.tile(bias, 2))


# The functions that branch on the tier.


def packed_byte_table(table, first):
    """Lay a table out as `byte_tables` describes it."""
    rows = table.reshape(16, 16)
    steps = rows ^ np.vstack([np.zeros_like(rows[0]), rows[:-1]])
    steps[8:] ^= steps[:8]
    window = table if first is None else np.roll(table, -first) ^ table[first - 1]
    return np.concatenate([table, np.tile(steps, 2), table.reshape(2, -1).T, window], axis=None)


@holds("byte_table")
def test_byte_table(cpu, rng):
    # Every index visits every lane.
    every_index = ((np.arange(256)[:, None] + rng.integers(0, 256, 64)) % 256).astype(UINT8)
    for span, first, lanes in ((256, None, 64), (256, None, 1), (96, 200, 64), (224, 0, 64)):
        table, indices = rng.integers(0, 256, 256, UINT8), every_index[:, :lanes]
        table[((first or 0) + np.arange(span, 256)) % 256] = 77
        firsts = None if first is None else np.full(len(indices), first)
        memory = Memory(packed_byte_table(table, first))
        check(cpu, "look_up", memory, span, firsts, indices, expected=table[indices])


@holds("NibbleKGroups")
def test_nibbles(cpu, rng):
    size = 8 * cpu.lanes
    pairs = integers(rng, UINT8, 2 * size)
    signed = pairs.view(INT8).reshape(TRIALS, 2, 1, size)
    values = np.concatenate([signed << 4 >> 4, signed >> 4], 2).astype(INT32)
    for weight, in_high_half in ((INT8, True), (INT8, False), (INT16, False), (FLOAT32, False)):
        expected = values * 16 if in_high_half else values
        check(cpu, "load_nibbles", Memory(pairs), 4, size, weight, in_high_half, expected=expected)


@holds("widening_multiply")
def test_widened_product(cpu, rng):
    value, gain = integers(rng, INT16, 32), integers(rng, INT64, 0, 0, 2**15 - 1)
    expected = (value * gain[:, None]).astype(INT32)
    check(cpu, "segments.widening_multiply", value, gain, expected=expected)


@holds("saturated_positions")
def test_saturated_positions(cpu, rng):
    value = integers(rng, UINT32, 32)
    expected = np.minimum(value, 2**16 - 1).astype(UINT16)
    check(cpu, "segments.saturated_positions", value, expected=expected)


@holds("find_segments")
def test_find_segments(cpu, rng):
    few, many = piecewise_linear.SIGMOID_SEGMENTS, piecewise_linear.SAMPLED_SEGMENTS
    for count, lanes in ((few, 32), (many, 32), (many, 3)):
        knots, positions = rng.integers(-(2**15), 2**15, count + 1), integers(rng, UINT16, lanes)
        indices = positions.astype(INT64) * count >> 16
        expected = np.hstack([knots[indices], np.diff(knots)[indices]]).astype(INT16)
        table = Memory(piecewise_linear.segments(knots).value)
        check(cpu, "segments.find_segments", table, count, positions, expected=expected)


@holds("part_of_rise")
def test_part_of_rise(cpu, rng):
    fractions = integers(rng, INT16, 32, 0)
    rises = integers(rng, INT16, 32)
    expected = high_product(rises, fractions, 15).astype(INT16)
    check(cpu, "segments.part_of_rise", rises, fractions, True, expected=expected)
    rises = integers(rng, INT16, 32, -(2**14), 2**14 - 1)
    expected = (rises.astype(INT32) * fractions >> 15).astype(INT16)
    check(cpu, "segments.part_of_rise", rises, fractions, False, expected=expected)


@holds("shift_half_up")
def test_shift_half_up(cpu, rng):
    shift = integers(rng, INT32, 0, 0, 30)
    half = 1 << shift[:, None] >> 1
    value = np.minimum(integers(rng, INT32, 32), 2**31 - 1 - half)
    expected = (value + half) >> shift[:, None]
    check(cpu, "math.fixed_point.shift_half_up", value, shift, expected=expected)


# Nothing is left out.


def subclasses(base):
    return {each for child in base.__subclasses__() for each in (child, *subclasses(child))}


@pytest.mark.native
def test_every_overridden_hook_has_a_test():
    overridden = {
        name
        for base in (Isa, Multiplier, Pipelined)
        for subclass in subclasses(base)
        for name in vars(subclass)
        if inspect.isroutine(vars(base).get(name)) and name != "__init__"
    }
    assert {"clamp", "saturate_to_shorts", "multiply", "iterate"} <= overridden
    assert overridden - HELD == set()


@pytest.mark.native
def test_every_multiplier_is_tested_on_some_tier():
    from tflite_accel.ops.codegen.compiler import instruction_set  # It imports Numba.

    features = {"fphp", "asimdhp", "bf16"}
    tiers = [*TIERS, *filter(None, (host.reduced_tier(tier, "bf16", features) for tier in TIERS))]
    others = SMLAL_SINGLE, VPMADDWD_SINGLE, long_k_groups(INT8, 4)
    tested = {
        type(instruction_set(tier).multiplier(dot))
        for tier in tiers
        for dot in (*dots_of(tier), tier.lanewise_dot(INT8), *others)
    }
    assert subclasses(Multiplier) - {base for each in tested for base in each.__mro__} == set()


@pytest.mark.native
def test_every_function_that_branches_on_the_tier_has_a_test():
    branching = {
        node.name
        for path in Path(simd.__file__).parent.rglob("*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and "isa.tier" in ast.unparse(node)
    }
    assert "shift_half_up" in branching
    assert branching - HELD == set()
