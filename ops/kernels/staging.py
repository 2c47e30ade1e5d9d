"""Kernels that bring operands into the layout and type that a multiplier reads."""

from math import gcd

from numpy.typing import DTypeLike

from ..core.elements import BFLOAT16, INT64, UINT8, dispatch
from ..numerics.nibbles import NIBBLES
from ..signatures.movement import MoveCall
from ..signatures.products import (
    STAGING_LANES,
    CopyPatchesCall,
    RepackCall,
    StageCall,
    WidenCall,
)
from ..simd.loops import quotient
from ..simd.nibbles import NibblePlies
from ..simd.portable import Isa
from ..simd.tile import LoopNest, tile
from ..simd.vector import (
    Pointer,
    Value,
    call,
    maximum,
    repeat,
    scalar,
    select,
    when,
)


def convert(values: Value, offset: Value, dtype: DTypeLike) -> Value:
    """Activations in a Dot's type, less `staged_offset`."""
    if dispatch(values.dtype, floats=False, integers=False, quantized=True):
        return values.astype(dtype) - offset.astype(dtype)
    return values.astype(dtype) if values.dtype.kind == "f" else values


def stage(isa: Isa) -> LoopNest:
    """Convert `rows` runs, with filling before, between and after them.

    Stores may pass the end of the target. Loads are exact for runs of a vector or more.
    """

    def lanes_of(args: StageCall) -> int:
        return STAGING_LANES // args.source.dtype.itemsize

    @tile
    def fill(args: StageCall, start: Value, count: Value) -> None:
        lanes = lanes_of(args)
        filling = args.fill.astype(args.target.dtype).splat(lanes)
        with when(count > 0):
            vectors = (count + (lanes - 1)) / lanes
            repeat(vectors, lambda index, _: (args.target + start + index * lanes).store(filling))

    @tile
    def copy(args: StageCall, row: Value, start: Value) -> None:
        lanes = lanes_of(args)
        source, target = args.source + row * args.source_pitch, args.target + start

        def move(at: Value) -> None:
            values = (source + at).load(lanes)
            if target.dtype == BFLOAT16:
                (target + at).store(isa.to_bfloat16(values))
            else:
                (target + at).store(convert(values, args.offset, target.dtype))

        with when(args.length > lanes):
            repeat((args.length - 1) / lanes, lambda index, _: move(index * lanes))
        move(maximum(args.length - lanes, 0))

    def nest(args: StageCall) -> None:
        position, gap = 0, args.before
        for row in range(args.rows):
            fill(args, position, gap)
            copy(args, row, position + gap)
            position += gap + args.length
            gap = args.between
        fill(args, position, args.after)

    return nest


def copy_patches(isa: Isa, segments: int, length: int) -> LoopNest:
    """Each segment moves as one vector, whose excess the next one overwrites."""
    lanes = 1 << (length - 1).bit_length()

    @tile
    def copy(args: CopyPatchesCall) -> None:
        starts = [args.source + (args.segment_offsets + n).load() for n in range(segments)]

        def copy_row(row: Value, target: Pointer) -> Pointer:
            offset = (args.row_offsets + row).load()
            for number, start in enumerate(starts):
                (target + number * length).store((start + offset).load(lanes))
            return target + args.target_pitch

        repeat(args.rows, copy_row, args.target)

    def nest(args: CopyPatchesCall) -> None:
        copy(args)

    return nest


def widen(isa: Isa, ply_size: int) -> LoopNest:
    @tile
    def widen_panel(args: WidenCall) -> None:
        plies = 2 if args.source.dtype == NIBBLES else 1  # in the same bytes
        lanes = gcd(ply_size, 4 * isa.lanes)

        def step(index: Value, _: None) -> None:
            source, target = args.source + index * ply_size, args.target + index * plies * ply_size
            source = NibblePlies(isa, source, ply_size, target.dtype) if plies == 2 else source
            places = range(0, plies * ply_size, lanes)
            for at, values in [(at, (source + at).load(lanes)) for at in places]:
                (target + at).store(values.astype(target.dtype))

        repeat(quotient(args.plies, plies), step)

    def nest(args: WidenCall) -> None:
        widen_panel(args)

    return nest


def repack(isa: Isa) -> LoopNest:
    @tile
    def gather(args: RepackCall, slab: Value, index: Value) -> None:
        position = (args.positions + index).load().astype(INT64)
        value = (args.source + slab * args.source_pitch + maximum(position - 1, 0)).load()
        value = convert(value, args.zero_point, args.target.dtype)
        (args.target + slab * args.target_pitch + index).store(select(position > 0, value, 0))

    def nest(args: RepackCall) -> None:
        for slab in range(args.slabs):
            for index in range(args.count):
                gather(args, slab, index)

    return nest


def move(isa: Isa) -> LoopNest:
    """Source and target may overlap. If they coincide, neither is touched."""

    @tile
    def copy(target: Pointer, source: Pointer, count: Value) -> None:
        volatile = scalar(0, bool)
        target, source = target.view(UINT8), source.view(UINT8)
        with when(target.differs(source)):
            call("llvm.memmove.p0.p0.i64", None, 0, target, source, count, volatile)

    def nest(args: MoveCall) -> None:
        copy(args.target, args.source, args.count)

    return nest
