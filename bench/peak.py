"""Measures one core's peak multiply rate, with a Dot whose operands stay in the level 1 cache."""

from __future__ import annotations

import timeit

import common  # noqa: F401

from tflite_accel.graph.pipeline import plan_steps
from tflite_accel.graph.plan.assembler import Assembler
from tflite_accel.ops.compute.call import Address, Call, Integer
from tflite_accel.ops.compute.step import Step
from tflite_accel.ops.core.algebra import Algebra
from tflite_accel.ops.core.elements import UINT8
from tflite_accel.ops.core.tensor import zeros
from tflite_accel.ops.simd.tile import tile
from tflite_accel.ops.simd.vector import repeat
from tflite_accel.ops.target.dots import Dot
from tflite_accel.ops.target.tiers import Target, Tier
from tflite_accel.runtime.linker import Program
from tflite_accel.runtime.workspace import Workspace

_ITERATIONS, _PASSES, _TRIES = 16, 40000, 10


class MultiplyCall(Call, builder="peak.multiply_only"):
    dot: Dot
    rows: int
    vectors: int
    passes: Integer
    source: Address
    accumulators: Address
    iterations: Integer
    weights: Address


def multiply_only(isa, dot: Dot, rows: int, vectors: int):
    multiplier, stride = isa.multiplier(dot), dot.loop.unroll * dot.kr

    @tile
    def passes(args):
        def iteration(index, accumulators):
            starts = [args.source + (index + row * _ITERATIONS) * stride for row in range(rows)]
            weights = args.weights + index * stride * vectors * isa.lanes
            return multiplier.multiply(accumulators, starts, weights, dot.loop.unroll)

        # The accumulators start from memory, so that LLVM cannot tell that any are equal.
        places = [
            [args.accumulators + (row * vectors + column) * isa.lanes for column in range(vectors)]
            for row in range(rows)
        ]
        accumulators = multiplier.begin(
            [[place.load(isa.lanes) for place in row] for row in places]
        )
        accumulators = repeat(
            args.passes, lambda _, state: repeat(args.iterations, iteration, state), accumulators
        )
        for row, values in zip(places, multiplier.end(accumulators)):
            for place, value in zip(row, values):
                place.store(value)

    def nest(args):
        passes(args)

    return nest


def peak_gmacs(tier: Tier, dot: Dot) -> float:
    """Return the best rate, in GMAC/s, of a few tile shapes that fit the registers."""
    shapes = [(4, 2), (6, 2)] if tier.registers == 16 else [(4, 4), (6, 2), (8, 2)]
    return max(_rate(tier, dot, rows, vectors) for rows, vectors in shapes)


class _Multiplying(Step):
    def __init__(self, dot: Dot, rows: int, vectors: int) -> None:
        super().__init__([zeros((1 << 15,), UINT8) for _ in range(3)])
        self.dot, self.tile_rows, self.vectors = dot, rows, vectors

    def emit(self, emitter, rows, columns) -> None:
        dot, (source, accumulators, weights) = self.dot, self.inputs
        call = MultiplyCall(
            dot=dot,
            rows=self.tile_rows,
            vectors=self.vectors,
            passes=_PASSES,
            source=source.at(0, dot.activation),
            accumulators=accumulators.at(0, dot.accumulator),
            iterations=_ITERATIONS,
            weights=weights.at(0, dot.weight),
        )
        emitter.call(call)


def _rate(tier: Tier, dot: Dot, rows: int, vectors: int) -> float:
    target, step = Target(tier), _Multiplying(dot, rows, vectors)
    plan = plan_steps(Assembler(Algebra(), tier), [step], [], [], target)
    program = Program(plan, Workspace(target), {})
    seconds = timeit.repeat(lambda: program.run([]), number=1, repeat=_TRIES)
    macs = _PASSES * _ITERATIONS * dot.loop.unroll * dot.kr * rows * vectors * tier.lanes
    return macs / min(seconds) / 1e9
