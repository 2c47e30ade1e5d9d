"""The staging kernel, which pads rows and converts them to the type that a Dot multiplies.

For each row it writes the padding in front, and then the row, one vector at a time.
"""

from numpy.typing import DTypeLike

from ...core.elements import BFLOAT16, dispatch
from ...simd.portable import Isa
from ...simd.tile import LoopNest, tile
from ...simd.vector import Value, maximum, repeat, when
from .call import STAGING_BYTES, PaddedCopyCall


def convert(values: Value, offset: Value, dtype: DTypeLike) -> Value:
    """Convert activations to a Dot's type. `offset` is subtracted from quantized ones."""
    is_quantized = dispatch(values.dtype, floats=False, integers=False, quantized=True)
    if is_quantized:
        return values.astype(dtype) - offset.astype(dtype)
    return values.astype(dtype) if values.dtype.kind == "f" else values


def stage(isa: Isa) -> LoopNest:
    """Build the kernel for a `PaddedCopyCall`.

    Its stores may pass the end of the target by up to a vector. Its loads pass the end of a row
    only if the row is shorter than a vector.
    """

    def lanes_of(args: PaddedCopyCall) -> int:
        return STAGING_BYTES // args.source.dtype.itemsize

    @tile
    def fill(args: PaddedCopyCall, start: Value, count: Value) -> None:
        lanes = lanes_of(args)
        filling = args.fill.astype(args.target.dtype).splat(lanes)
        with when(count > 0):
            vectors = (count + (lanes - 1)) / lanes
            repeat(vectors, lambda index, _: (args.target + start + index * lanes).store(filling))

    @tile
    def copy(args: PaddedCopyCall, row: Value, start: Value) -> None:
        lanes = lanes_of(args)
        source, target = args.source + row * args.source_stride, args.target + start

        def move(at: Value) -> None:
            values = (source + at).load(lanes)
            if target.dtype == BFLOAT16:
                (target + at).store(isa.to_bfloat16(values))
            else:
                (target + at).store(convert(values, args.offset, target.dtype))

        with when(args.length > lanes):
            repeat((args.length - 1) / lanes, lambda index, _: move(index * lanes))
        # The last vector steps back to end with the row.
        move(maximum(args.length - lanes, 0))

    def nest(args: PaddedCopyCall) -> None:
        position, gap = 0, args.before
        for row in range(args.rows):
            fill(args, position, gap)
            copy(args, row, position + gap)
            position += gap + args.length
            gap = args.between
        fill(args, position, args.after)

    return nest
