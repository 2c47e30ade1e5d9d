"""Gather runs of bytes by their indices."""

from typing import Any

from ...core.elements import INT64
from ...simd.portable import Isa
from ...simd.tile import LoopNest, tile_returning
from ...simd.vector import Value, repeat, scalar, select, when
from ..copy.kernel import copy_run
from .call import GatherCall


def gather(isa: Isa, depth: int, piece: int, pieces: int) -> LoopNest:
    """Each run is picked from its slab by `depth` indices. Returns 1 if one is out of range."""

    @tile_returning(INT64)
    def gather_slab(args: GatherCall, slab: Value, first: Value, stop: Value) -> Any:
        sizes = [(args.sizes + axis).load() for axis in range(depth)]
        source = args.source + slab * args.slab_bytes
        target = args.target + (slab * args.count + first) * args.run
        indices = args.indices + (slab / args.slabs_in_batch * args.count + first) * depth

        def pick(at: Value, failed: Value) -> Value:
            position, inside = scalar(0, INT64), scalar(1, bool)
            for axis, size in enumerate(sizes):
                index = (indices + (at * depth + axis)).load().astype(INT64)
                inside &= index.view("uint64") < size.view("uint64")
                position = position * size + index
            with when(inside):
                run = args.run
                copy_run(source + position * run, target + at * run, run, piece, pieces)
            return select(inside, failed, 1)

        return repeat(stop - first, pick, scalar(0, INT64))

    def nest(args: GatherCall) -> int:
        for slab in range(args.first_row // args.count, (args.stop_row - 1) // args.count + 1):
            first, stop = args.first_row - slab * args.count, args.stop_row - slab * args.count
            first, stop = first if first > 0 else 0, stop if stop < args.count else args.count
            if gather_slab(args, slab, first, stop):
                return 1
        return 0

    return nest
