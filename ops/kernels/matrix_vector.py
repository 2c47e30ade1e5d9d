"""The product of a few rows with weights that lie channel by channel, as the model has them."""

from ..core.elements import INT16, UINT8
from ..core.tiers import Dot
from ..numerics.scaling import Rounding
from ..signatures.products import MATRIX_VECTOR_TURN, MatrixVectorCall
from ..simd.loops import across_lanes, quotient, repeat_if_any
from ..simd.portable import Isa
from ..simd.tile import LoopNest, tile
from ..simd.vector import Pointer, Value, concatenate, minimum, select, vector
from .epilogue import store_tile
from .staging import convert

_CHANNELS_TOGETHER = 4
_PREFETCH_BYTES = 1024


def matrix_vector(isa: Isa, rounding: Rounding, dot: Dot) -> LoopNest:
    multiplier, lanes = isa.multiplier(dot), isa.lanes

    def sums_of(args: MatrixVectorCall, source: Pointer, channels: list[Pointer]) -> list[Value]:
        length, piece = MATRIX_VECTOR_TURN // source.dtype.itemsize, lanes * dot.depth

        def add(at: Value, totals: list[Value], unseen: Value | None = None) -> list[Value]:
            def load(start: Pointer, zero_point: Value) -> list[Value]:
                values = convert((start + at).load(length), zero_point, dot.weight)
                return (values if unseen is None else select(unseen, values, 0)).pieces(piece)

            activations, totals = load(source, args.source_zero), list(totals)
            for number, weights in enumerate(channels):
                ((weights + at).view(UINT8) + _PREFETCH_BYTES).prefetch()
                for pair in zip(activations, load(weights, args.weight_zero)):
                    totals[number] = multiplier.accumulate(totals[number], *pair)
            return totals

        # The last turn steps back to stay whole, so it blanks the lanes that it repeats.
        turns = quotient(args.depth - 1, length)
        repeated = ((turns + 1) * length - args.depth).astype(INT16)
        totals = [isa.zeros(dot)] * len(channels)
        totals = repeat_if_any(turns, lambda turn, totals: add(turn * length, totals), totals)
        totals = add(args.depth - length, totals, vector(range(length), INT16) >= repeated)
        return [across_lanes(Value.__add__, total) for total in totals]

    @tile
    def multiply_block(args: MatrixVectorCall, block: Value, row: Value) -> None:
        first, sums = minimum(block * lanes, args.channels - lanes), []
        for start in range(0, lanes, _CHANNELS_TOGETHER):
            numbers = range(start, start + _CHANNELS_TOGETHER)
            channels = [args.weights + (first + number) * args.depth for number in numbers]
            sums += sums_of(args, args.source + row * args.depth, channels)
        total = concatenate(sums) + (args.bias + block * lanes).load(lanes)
        store_tile(
            isa, rounding, args, [[total]], block * lanes, [row * args.channels + first], lanes
        )

    def nest(args: MatrixVectorCall) -> None:
        for block in range(args.first_block, args.stop_block):
            for row in range(args.rows):
                multiply_block(args, block, row)

    return nest
