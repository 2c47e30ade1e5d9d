"""The kernels of dynamic quantization, which round as the reference kernels do.

`quantize_rows` takes one row at a time. A first loop keeps a vector of minima and one of maxima in
registers, unless `update_min_max` has found them already. The scale and the zero point follow in
scalars, and a second loop quantizes the row a vector at a time.
"""

from functools import partial

from ...core.elements import FLOAT32, INT32, INT64, UINT8
from ...simd.loops import across_lanes, cover, quotient
from ...simd.portable import Isa
from ...simd.tile import LoopNest, tile
from ...simd.vector import (
    Pointer,
    Value,
    emit,
    math,
    maximum,
    minimum,
    repeat,
    scalar,
    select,
    when,
)
from .call import PARAMS_WORDS, MinMaxCall, QuantizeRowsCall


def _min_max(
    isa: Isa, source: Pointer, rows: Value, width: Value, row_stride: Value, lanes: int
) -> tuple[Value, Value]:
    """Return the magnitudes of the minimum and the maximum, counting zero and skipping NaNs."""
    least, most = partial(isa.extreme, "min"), partial(isa.extreme, "max")

    def row(number: Value, bounds: list[Value]) -> list[Value]:
        def step(index: Value, bounds: list[Value]) -> list[Value]:
            # The last vector moves back to end with the row.
            values = (start + minimum(index * lanes, width - lanes)).load(lanes)
            return [least(bounds[0], values), most(bounds[1], values)]

        start = source + number * row_stride
        return list(repeat(quotient(width + (lanes - 1), lanes), step, bounds))

    low, high = repeat(rows, row, [scalar(0, FLOAT32).splat(lanes)] * 2)
    return abs(across_lanes(least, low)[0]), abs(across_lanes(most, high)[0])


def update_min_max(isa: Isa, lanes: int) -> LoopNest:
    """Build the kernel for a `MinMaxCall`."""

    @tile
    def update(args: MinMaxCall) -> None:
        sides = _min_max(isa, args.source, args.rows, args.width, args.row_stride, lanes)
        for side, magnitude in enumerate(sides):
            # Floats that are not negative compare as their bits do, so an integer max serves.
            place = (args.min_max + side).view(INT32)
            bits = magnitude.view(INT32)
            stored = Value(emit().load_atomic(place.ir, "monotonic", INT32.itemsize), INT32)
            with when(bits > stored):
                emit().atomic_rmw("max", place.ir, bits.ir, "monotonic")

    def nest(args: MinMaxCall) -> None:
        update(args)

    return nest


def _symmetric_params(below: Value, above: Value) -> tuple[Value, Value, Value]:
    """Return the scale, its inverse and the zero point, from -min and max.

    They are those of TFLite's PortableSymmetricQuantizeFloats.
    """
    magnitude = maximum(below, above)
    return magnitude / 127, 127 / magnitude, scalar(0, FLOAT32)


def _asymmetric_params(below: Value, above: Value) -> tuple[Value, Value, Value]:
    """Return the same three as TFLite's PortableAsymmetricQuantizeFloats computes them."""
    # The sum is rounded to a float32 first, as in the reference.
    scale = (above + below).astype("float64") / 255
    under, over = below.astype("float64") / scale, above.astype("float64") / scale
    # The zero point follows from whichever end of int8's range has the smaller rounding error.
    zero_point = select(128 + under < 127 + over, under - 128, 127 - over)
    zero_point = select(zero_point > -128, minimum(zero_point, 127), -128)
    scale = scale.astype(FLOAT32)
    return scale, 1 / scale, math("round", zero_point).astype(FLOAT32)


def _nearest(isa: Isa, values: Value) -> Value:
    """Round as the runtime does on this architecture. On x86 that takes 0.49999997 up to 1."""
    if isa.tier.architecture == "aarch64":
        return isa.nearest_integers(values)
    return (values + math("copysign", 0.5, values)).astype(INT32)  # type: ignore[no-any-return]


def quantize_rows(isa: Isa, lanes: int, symmetric: bool) -> LoopNest:
    """Build the kernel for a `QuantizeRowsCall`."""
    params_from = _symmetric_params if symmetric else _asymmetric_params

    @tile
    def quantize(args: QuantizeRowsCall, row: Value) -> None:
        source, target = args.source + row * args.width, args.target + row * args.width
        if args.min_max:
            below, above = args.min_max[0], args.min_max[1]
        else:
            below, above = _min_max(
                isa, source, scalar(1, INT64), width=args.width, row_stride=args.width, lanes=lanes
            )
        scale, inverse, zero_point = params_from(below, above)
        inverse = select(scale > 0, inverse, 0)  # A row of zeros has a scale of zero.
        low = scalar(0 if target.dtype == UINT8 else -128, INT32)
        stored_zero = zero_point.astype(INT32) + (low + 128)  # uint8s are int8s plus 128.
        params = args.params + row * PARAMS_WORDS
        params.store(scale)
        (params + 1).store(stored_zero)

        def span(at: Value) -> None:
            quantized = _nearest(isa, (source + at).load(lanes) * inverse)
            (target + at).store(isa.to_bytes([quantized], stored_zero, low, None))

        cover(args.width, lanes, span)

    def nest(args: QuantizeRowsCall) -> None:
        for row in range(args.rows):
            quantize(args, row)

    return nest
