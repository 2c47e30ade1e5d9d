"""Compile and run a tiny kernel that applies one hook, through a tier's class and through `Isa`.

The kernel loops over trials. Each loads one row of every operand, applies the hook, and stores
one row of results. Under emulation another process imports this module to compile the kernel, so
a hook is named by a string, and its arguments are described by plain data.
"""

from __future__ import annotations

import ctypes
import hashlib
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tflite_accel.jit import loader
from tflite_accel.ops.compute.call import Call, Integer
from tflite_accel.ops.core.buffers import aligned
from tflite_accel.ops.core.elements import INT8, INT32, INT64, UINT8
from tflite_accel.ops.simd.byte_tables import byte_table
from tflite_accel.ops.simd.loops import in_turn
from tflite_accel.ops.simd.nibbles import NibbleKGroups
from tflite_accel.ops.simd.portable import Isa, Pipelined
from tflite_accel.ops.simd.vector import Value, repeat, unify

# The kernel cache's key covers only the package's source.
SOURCE_DIGEST = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:16]


class Memory(NamedTuple):
    """An array that the hook takes by address: a row for each trial, or one row for them all."""

    array: np.ndarray
    allocate: Callable = aligned  # It takes a shape and a type, and returns the kernel's copy.


class Slot(NamedTuple):
    """What the compiler knows of an array."""

    number: int  # This is its place in the table of addresses.
    dtype: str
    lanes: int  # This is the length of a row, or 0 if the array has just one dimension.
    by_address: bool = False


class Items(tuple):
    """A dict's items, which are hashable."""


class HookCall(Call, builder="hook_kernels.build", is_c_function=True):
    name: str
    sides: tuple  # Each says whether it is the portable one, and has its arguments and its results.
    digest: str
    trials: Integer
    addresses: Integer


def as_portable(tier):
    """Return a tier with the same lanes, for which all code takes its generic branch."""
    return tier._replace(name="portable", features="")


def run(tier, name, arguments, like, sides):
    """Return the results of each side, as arrays `like` that one. A true side is the portable one.

    An array among the arguments becomes a vector, or a scalar if it has one dimension. A function
    is called with the side's tier, to pack an operand. Anything else is passed as it is.
    """
    arrays, trials = [], len(like)

    def slot(array, by_address=False, allocate=aligned):
        assert len(array) == trials or (by_address and array.ndim == 1)
        arrays.append(allocate(array.shape, array.dtype))
        arrays[-1][...] = array
        lanes = array[0].size if array.ndim > 1 else 0
        return Slot(len(arrays) - 1, array.dtype.name, lanes, by_address)

    def describe(argument, is_portable):
        if callable(argument):
            argument = argument(as_portable(tier) if is_portable else tier)
        if isinstance(argument, np.ndarray):
            return slot(argument)
        if isinstance(argument, Memory):
            return slot(argument.array, by_address=True, allocate=argument.allocate)
        if isinstance(argument, dict):
            return Items((key, describe(item, is_portable)) for key, item in argument.items())
        if isinstance(argument, list):
            return tuple(describe(item, is_portable) for item in argument)
        return argument

    described = tuple(
        (side, describe(list(arguments), side), slot(np.zeros_like(like), by_address=True))
        for side in sides
    )
    call = HookCall(name=name, sides=described, digest=SOURCE_DIGEST, trials=0, addresses=0)
    (entry,) = loader.entry_points([call.variant(tier)])
    addresses = np.array([array.ctypes.data for array in arrays], INT64)
    ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(entry)(trials, addresses.ctypes.data)
    return [arrays[results.number] for *_, results in described]


def build(isa, name, sides, digest):
    # These import Numba, which is slow under emulation and not needed there.
    from tflite_accel.ops.simd.system import pointer_at
    from tflite_accel.ops.simd.tile import tile

    def run_trial(args, trial):
        def argument(item):
            if isinstance(item, Slot):
                address = pointer_at(args.addresses, INT64)[item.number]
                row = pointer_at(address, item.dtype)
                if item.by_address:
                    return row + trial * item.lanes
                return (row + trial * max(item.lanes, 1)).load(item.lanes)
            if isinstance(item, Items):
                return {key: argument(value) for key, value in item}
            return [*map(argument, item)] if type(item) is tuple else item

        for is_portable, arguments, results in sides:
            side = Isa(as_portable(isa.tier)) if is_portable else isa
            target, stored = argument(results), 0
            if not results.lanes:
                target += trial
            for value in _flattened(_function(side, name)(side, *argument(arguments))):
                (target + stored).store(value)
                stored += value.lanes
            assert stored == results.lanes, f"{name} gives {stored} lanes, not {results.lanes}"

    @tile
    def run_trials(args):
        repeat(args.trials, lambda trial, _: run_trial(args, trial))

    def nest(args):
        run_trials(args)

    return nest


def _function(isa, name):
    """Return "module.function" of ops/simd, or a function below, or else the hook of that name."""
    module, _, name = name.rpartition(".")
    if module:
        return getattr(importlib.import_module(f"tflite_accel.ops.simd.{module}"), name)
    return globals().get(name) or getattr(type(isa), name)


def _flattened(result):
    return [result] if isinstance(result, Value) else [v for r in result for v in _flattened(r)]


# These apply the hooks that do not simply take vectors and return them.


def coefficients(isa, numbers, like):
    return unify(like, *isa.coefficients(numbers, like))[1:]


def nearest_bytes_in_stages(isa, scaled, zero_point, dtype):
    return in_turn(isa.nearest_bytes_stages(scaled.lanes, zero_point, dtype), scaled)


def pause(isa, value):
    isa.pause()
    return value


def rescale_to_bytes(isa, values, requantization, signed, offset):
    vectors = [isa.rescale_down(v, requantization, signed) for v in values.pieces(isa.lanes)]
    return isa.saturate_rescaled(vectors, offset)


def rescale_to_signed_bytes(isa, values, requantization, zero_point):
    vectors = [isa.rescale_down(v, requantization, True) for v in values.pieces(isa.lanes)]
    return isa.to_signed_bytes(vectors, zero_point)


def round_to_bytes(isa, values, is_signed):
    return isa.saturate_rounded(values.pieces(isa.lanes), INT8 if is_signed else UINT8)


def take_addends(isa, source, count):
    return isa.addends(source)(count)


def on_multiplier(isa, dot, method, *arguments):
    return getattr(isa.for_dot(dot).multiplier(dot), method)(*arguments)


def multiply_tile(isa, dot, starts, rows, weights, k_groups):
    multiplier = isa.for_dot(dot).multiplier(dot)
    accumulators = multiplier.begin([row.pieces(multiplier.lanes) for row in starts])
    return multiplier.end(multiplier.multiply(accumulators, rows, weights, k_groups))


def iterate_tile(isa, dot, starts, rows, weights, k_groups):
    """Emit whole iterations as a GEMM does. The portable Multiplier takes each by itself."""
    multiplier, unroll = isa.multiplier(dot), dot.loop.unroll
    accumulators = [row.pieces(isa.lanes) for row in starts]
    vectors = len(accumulators[0])
    is_pipelined = isinstance(multiplier, Pipelined)
    assert is_pipelined == (isa.tier.name != "portable")
    preloaded = multiplier.preload(rows, weights, vectors) if is_pipelined else None
    for done in range(0, k_groups, unroll):
        sources = [row + done * dot.kr for row in rows]
        panel = weights + done * vectors * isa.lanes * dot.kr
        if is_pipelined:
            prefetches = [(pointer + 512).prefetch for pointer in (*sources, panel)]
            is_last = done + unroll == k_groups
            accumulators, preloaded = multiplier.iterate(
                accumulators, sources, panel, unroll, preloaded, prefetches, is_last
            )
        else:
            accumulators = multiplier.multiply(accumulators, sources, panel, unroll)
    return accumulators


def look_up(isa, table, span, first, indices):
    loaded = byte_table(isa)(table, span, first)
    return [loaded(piece) for piece in indices.pieces(min(loaded.lanes, indices.lanes))]


def load_nibbles(isa, pairs, k_groups, k_group_size, weight, in_high_half):
    panel, lanes = NibbleKGroups(isa, pairs, k_group_size, weight, in_high_half), k_group_size // 2
    loads = [(panel + at).load(lanes) for at in range(0, k_groups * k_group_size, lanes)]
    return [loaded.astype(INT32) for loaded in loads]
