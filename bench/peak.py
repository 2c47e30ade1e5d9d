"""One core's peak multiply rate: a tier's multiply on operands that stay in the first cache."""

import ctypes
import timeit

import common  # noqa: F401
import numpy as np

from tflite_accel.jit import loader
from tflite_accel.ops.core.linkage import ABSOLUTE_BASE, Variant
from tflite_accel.ops.core.model import allocate
from tflite_accel.ops.core.step import kernel
from tflite_accel.ops.core.tiers import Dot, Tier
from tflite_accel.ops.kernels.compiler import compile_object
from tflite_accel.ops.simd.tile import tile
from tflite_accel.ops.simd.vector import repeat

_TURNS, _PASSES, _TRIES = 16, 2000, 100


def multiply_only(isa, dot: Dot, rows: int, vectors: int):
    multiplier, stride = isa.multiplier(dot), dot.unroll * dot.depth

    @tile
    def passes(args):
        def turn(index, totals):
            starts = [args.source + (index + row * _TURNS) * stride for row in range(rows)]
            weights = args.weights + index * stride * vectors * isa.lanes
            return multiplier.multiply(totals, starts, weights, dot.unroll)

        # Totals that start from memory are unknown to LLVM, so it cannot merge any.
        places = [
            [args.totals + (row * vectors + column) * isa.lanes for column in range(vectors)]
            for row in range(rows)
        ]
        totals = multiplier.begin([[place.load(isa.lanes) for place in row] for row in places])
        totals = repeat(args.passes, lambda _, state: repeat(args.turns, turn, state), totals)
        for row, values in zip(places, multiplier.end(totals)):
            for place, value in zip(row, values):
                place.store(value)

    def nest(args):
        passes(args)

    return nest


def peak_gmacs(tier: Tier, dot: Dot) -> float:
    """The best of a few tile shapes that fit in the registers."""
    shapes = [(4, 2), (6, 2)] if tier.registers == 16 else [(4, 4), (6, 2), (8, 2)]
    return max(_rate(tier, dot, rows, vectors) for rows, vectors in shapes)


def _rate(tier: Tier, dot: Dot, rows: int, vectors: int) -> float:
    source, totals, weights = (allocate(1 << 15) for _ in range(3))
    arguments = {  # in the order of their names, as `ops.linkage` has it
        "passes": ("int64", [_PASSES]),
        "source": (f"*{dot.activation.char}", [ABSOLUTE_BASE, source.ctypes.data]),
        "totals": (f"*{dot.accumulator.char}", [ABSOLUTE_BASE, totals.ctypes.data]),
        "turns": ("int64", [_TURNS]),
        "weights": (f"*{dot.weight.char}", [ABSOLUTE_BASE, weights.ctypes.data]),
    }
    parameters = tuple((name, kind) for name, (kind, _) in arguments.items())
    words = np.array([word for _, words in arguments.values() for word in words], np.int64)
    bases = np.zeros(1, np.int64)
    builder = kernel("bench.peak.multiply_only", dot=dot, rows=rows, vectors=vectors)
    symbol = f"peak_{tier.name}_{dot.name}_{rows}_{vectors}"
    address = loader._load(compile_object(Variant(tier, builder, parameters), symbol), symbol)
    entry = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 3)(address)
    seconds = timeit.repeat(
        lambda: entry(words.ctypes.data, bases.ctypes.data, 0), number=1, repeat=_TRIES
    )
    macs = _PASSES * _TURNS * dot.unroll * dot.depth * rows * vectors * tier.lanes
    return macs / min(seconds) / 1e9
