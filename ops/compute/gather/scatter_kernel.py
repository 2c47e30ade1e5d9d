"""The kernel for SCATTER_ND.

It loops over the updates in order, so that float sums round as in the runtime. The inner loop over
a slice is scalar, and simple enough for LLVM to vectorize.
"""

from typing import Any

from ...core.elements import INT64
from ...simd.portable import Isa
from ...simd.tile import LoopNest, tile_returning
from ...simd.vector import Value, repeat, scalar, select, when
from .call import ScatterCall
from .kernel import flat_index


def scatter(isa: Isa, index_depth: int, is_logical: bool) -> LoopNest:
    """Build the kernel, which returns 1 if an index is out of range."""

    @tile_returning(INT64)
    def add_all(args: ScatterCall) -> Any:
        sizes = [args.sizes[axis] for axis in range(index_depth)]

        def add_slice(number: Value, failed: Value) -> Any:
            position, in_range = flat_index(args.indices, number, sizes)
            updates = args.updates + number * args.row_stride
            target = args.target + position * args.row_stride

            def add(at: Value, _: None) -> None:
                old, new = target[at], updates[at]
                (target + at).store(old | new if is_logical else old + new)

            with when(in_range):
                repeat(args.width, add)
            return select(in_range, failed, 1)

        return repeat(args.count, add_slice, scalar(0, INT64))

    def nest(args: ScatterCall) -> int:
        return add_all(args)

    return nest
