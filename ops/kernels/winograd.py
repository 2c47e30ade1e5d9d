"""The input and output transforms of Winograd's F(4x4, 3x3), a vector of channels at a time."""

from collections.abc import Callable

from ..signatures.products import WinogradInputCall, WinogradOutputCall
from ..simd.portable import Grid, Isa
from ..simd.tile import LoopNest, tile
from ..simd.vector import Value, math, minimum, repeat, when
from ..steps.products.winograd import INPUT_TILE, OUTPUT_TILE, POSITIONS


def _scaled_sum(factor: float, scaled: Value, added: Value) -> Value:
    return math("fmuladd", scaled, factor, added)


def _inward(line: list[Value]) -> list[Value]:
    d0, d1, d2, d3, d4, d5 = line
    even_ones, odd_ones = _scaled_sum(-4, d2, d4), _scaled_sum(-4, d1, d3)
    even_twos, odd_twos = d4 - d2, d3 - d1
    return [
        _scaled_sum(4, d0 - d2, even_twos),
        even_ones + odd_ones,
        even_ones - odd_ones,
        _scaled_sum(2, odd_twos, even_twos),
        _scaled_sum(-2, odd_twos, even_twos),
        _scaled_sum(-4, odd_twos, d5 - d3),
    ]


def _outward(line: list[Value]) -> list[Value]:
    zero, one, minus_one, two, minus_two, infinity = line
    even_ones, odd_ones = one + minus_one, one - minus_one
    even_twos, odd_twos = two + minus_two, two - minus_two
    return [
        zero + even_ones + even_twos,
        _scaled_sum(2, odd_twos, odd_ones),
        _scaled_sum(4, even_twos, even_ones),
        _scaled_sum(8, odd_twos, odd_ones) + infinity,
    ]


def _both_axes(transform: Callable[..., list[Value]], load: Callable[[int, int], Value]) -> Grid:
    columns = [transform([load(y, x) for y in range(INPUT_TILE)]) for x in range(INPUT_TILE)]
    return [transform(list(row)) for row in zip(*columns)]


def _each_vector(isa: Isa, channels: Value, body: Callable[[Value], None]) -> None:
    """The last vector steps back to stay whole."""
    vectors = (channels + (isa.lanes - 1)) / isa.lanes
    repeat(vectors, lambda index, _: body(minimum(index * isa.lanes, channels - isa.lanes)))


def transform_input(isa: Isa) -> LoopNest:
    @tile
    def transform(args: WinogradInputCall, number: Value) -> None:
        corner = args.source + (args.row_offsets + number).load()

        def one_vector(channel: Value) -> None:
            def load(y: int, x: int) -> Value:
                return (corner + channel + y * args.pitch + x * args.channels).load(isa.lanes)

            target = args.target + number * POSITIONS * args.channels + channel
            for row in _both_axes(_inward, load):
                for value in row:
                    target.store(value)
                    target += args.channels

        _each_vector(isa, args.channels, one_vector)

    def nest(args: WinogradInputCall) -> None:
        for number in range(args.tiles):
            transform(args, number)

    return nest


def transform_output(isa: Isa) -> LoopNest:
    @tile
    def transform(args: WinogradOutputCall, number: Value, top: Value, left: Value) -> None:
        def one_vector(channel: Value) -> None:
            source = args.source + number * POSITIONS * args.channels + channel
            bias = (args.bias + channel).load(isa.lanes)

            def load(y: int, x: int) -> Value:
                return (source + (y * INPUT_TILE + x) * args.channels).load(isa.lanes)

            for y, row in enumerate(_both_axes(_outward, load)):
                for x, value in enumerate(row):
                    with when((top + y < args.height) & (left + x < args.width)):
                        pixel = (top + y) * args.width + left + x
                        target = args.target + pixel * args.channels + channel
                        target.store(isa.clamp(value + bias, args.low, args.high))

        _each_vector(isa, args.channels, one_vector)

    def nest(args: WinogradOutputCall) -> None:
        number = 0
        for top in range(0, args.height, OUTPUT_TILE):
            for left in range(0, args.width, OUTPUT_TILE):
                transform(args, number, top, left)
                number += 1

    return nest
