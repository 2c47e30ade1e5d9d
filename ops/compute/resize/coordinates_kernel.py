"""The kernel that fills a resize's tables for one axis: a scalar loop over the outputs."""

from ...core.elements import FLOAT32, INT32, INT64
from ...numerics.contraction import reference_fuses
from ...simd.portable import Isa
from ...simd.tile import LoopNest, tile
from ...simd.vector import Value, math, maximum, minimum
from .call import FIXED_POINT_BITS, CoordinatesCall


def coordinates(isa: Isa, half_pixel_centers: bool, rounds: bool) -> LoopNest:
    """Build the kernel that computes at run time what `builtins/resize.py` does for fixed sizes."""
    half = 0.5 if half_pixel_centers else 0.0
    one = 1 << FIXED_POINT_BITS

    def float_position(args: CoordinatesCall, output: Value, offset: float) -> Value:
        inputs, steps = (
            (size - args.corners).astype(FLOAT32) for size in (args.inputs, args.outputs)
        )
        center, scale = output.astype(FLOAT32) + half, inputs / steps
        if reference_fuses(isa.tier):
            return math("fma", center, scale, offset)
        return center * scale + offset  # type: ignore[no-any-return]

    def clipped(args: CoordinatesCall, index: Value) -> Value:
        return minimum(maximum(index.astype(INT64), 0), args.inputs - 1)

    @tile
    def locate(args: CoordinatesCall, output: Value) -> None:
        if args.weights is None:
            position = math("round" if rounds else "floor", float_position(args, output, 0))
            (args.indices + output).store(clipped(args, position).astype(INT32))
            return
        if args.weights.dtype == FLOAT32:
            position = float_position(args, output, -half)
            pair = [clipped(args, math(name, position)) for name in ("floor", "ceil")]
            fraction, unit = position - pair[0].astype(FLOAT32), 1
        else:
            inputs, steps = args.inputs - args.corners, args.outputs - args.corners
            scale = (inputs * one + steps / 2) / steps
            position = output * scale + (scale / 2 - one // 2) * int(half_pixel_centers)
            pair = [clipped(args, (position + up) >> FIXED_POINT_BITS) for up in (0, one - 1)]
            fraction, unit = (position - pair[0] * one).astype(INT32), one
        for side, (index, weight) in enumerate(zip(pair, (unit - fraction, fraction))):
            (args.indices + (2 * output + side)).store((index * args.stride).astype(INT32))
            (args.weights + (2 * output + side)).store(weight)

    def nest(args: CoordinatesCall) -> None:
        for output in range(args.outputs):
            locate(args, output)

    return nest
