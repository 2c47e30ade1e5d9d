"""The kernel that packs a filter or a bias which is computed at run time, and so on every invoke.

Planning runs the usual NumPy packing on the elements' positions instead of their values (see
`Weights`), and this kernel gathers by the resulting table, one element at a time. Positions count
from 1, so that the zeros which packing pads with mean padding. The depthwise convolution also
rearranges some inputs with it.
"""

from ...core.elements import INT64
from ...simd.portable import Isa
from ...simd.tile import LoopNest, tile
from ...simd.vector import Value, maximum, select
from ..copy.padding_kernel import convert
from .call import RepackCall


def repack(isa: Isa) -> LoopNest:
    """Build the kernel for a `RepackCall`."""

    @tile
    def gather(args: RepackCall, row: Value, index: Value) -> None:
        position = (args.positions + index).load().astype(INT64)
        # Padding loads the row's first element, and then stores a zero instead.
        value = (args.source + row * args.source_stride + maximum(position - 1, 0)).load()
        # `convert` subtracts the zero point from a quantized value. It ignores it for any other.
        value = convert(value, args.zero_point, args.target.dtype)
        (args.target + row * args.target_stride + index).store(select(position > 0, value, 0))

    def nest(args: RepackCall) -> None:
        for row in range(args.rows):
            for index in range(args.count):
                gather(args, row, index)

    return nest
