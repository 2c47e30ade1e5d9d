"""The kernel that packs a run-time filter by a table of positions, one element at a time."""

from ...core.elements import INT64
from ...simd.portable import Isa
from ...simd.tile import LoopNest, tile
from ...simd.vector import Value, maximum, select
from ..copy.padding_kernel import convert
from .call import RepackCall


def repack(isa: Isa) -> LoopNest:
    @tile
    def gather(args: RepackCall, row: Value, index: Value) -> None:
        position = (args.positions + index).load().astype(INT64)
        value = (args.source + row * args.source_stride + maximum(position - 1, 0)).load()
        value = convert(value, args.zero_point, args.target.dtype)
        (args.target + row * args.target_stride + index).store(select(position > 0, value, 0))

    def nest(args: RepackCall) -> None:
        for row in range(args.rows):
            for index in range(args.count):
                gather(args, row, index)

    return nest
