"""The kernel for GATHER and GATHER_ND.

It loops over the outer positions, then the indices, and copies each slice with `copy_run`.
"""

from typing import Any

from ...core.elements import INT64
from ...simd.loops import is_within
from ...simd.portable import Isa
from ...simd.tile import LoopNest, tile_returning
from ...simd.vector import Pointer, Value, repeat, scalar, select, when
from ..copy.kernel import copy_run
from .call import GatherCall


def flat_index(indices: Pointer, number: Value, sizes: list[Value]) -> tuple[Value, Value]:
    """Return the slice that tuple `number` of the indices selects, and whether it is in range."""
    position, in_range = scalar(0, INT64), scalar(1, bool)
    for axis, size in enumerate(sizes):
        index = indices[number * len(sizes) + axis].astype(INT64)
        in_range &= is_within(index, size)
        position = position * size + index
    return position, in_range


def gather(isa: Isa, index_depth: int, piece: int, pieces: int) -> LoopNest:
    """Build the kernel, which returns 1 if an index is out of range."""

    @tile_returning(INT64)
    def gather_outer(args: GatherCall, outer: Value, first: Value, stop: Value) -> Any:
        sizes = [(args.sizes + axis).load() for axis in range(index_depth)]
        source = args.source + outer * args.outer_stride
        target = args.target + (outer * args.count + first) * args.run
        indices = args.indices + (outer / args.outer_per_batch * args.count + first) * index_depth

        def gather_slice(at: Value, failed: Value) -> Value:
            position, in_range = flat_index(indices, at, sizes)
            with when(in_range):
                run = args.run
                copy_run(isa, source + position * run, target + at * run, run, piece, pieces)
            return select(in_range, failed, 1)

        return repeat(stop - first, gather_slice, scalar(0, INT64))

    def nest(args: GatherCall) -> int:
        for outer in range(args.first_row // args.count, (args.stop_row - 1) // args.count + 1):
            first, stop = args.first_row - outer * args.count, args.stop_row - outer * args.count
            # The call's rows are clipped to those of this outer position.
            first, stop = first if first > 0 else 0, stop if stop < args.count else args.count
            if gather_outer(args, outer, first, stop):
                return 1
        return 0

    return nest
