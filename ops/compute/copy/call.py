"""The kernels that move elements, or make indices. Pitches and steps count bytes."""

from __future__ import annotations

from ..call import ABSENT, Address, Call, Integer, MaybeAddress, MaybeInteger, Number

MOST_INTERLEAVED = 8
REGISTER_BYTES = 16  # wider x86 shuffles would have to cross halves


class MoveCall(Call, builder="kernel.move"):
    source: Address
    target: Address
    count: Integer


class StridedCall(Call):
    """Rows are numbered through all the planes."""

    source: Address
    target: Address
    outer: Address  # for each loop over planes, innermost first: its size and both strides
    outer_count: Integer
    first_row: Integer
    stop_row: Integer
    tile_height: Integer  # lines in a row
    height: Integer
    source_stride: Integer
    target_stride: Integer
    width: Integer
    source_step: Integer
    target_step: Integer
    # Indices that move the target along, once they are clamped.
    starts: MaybeAddress = ABSENT
    free_axes: MaybeAddress = ABSENT  # for each: its place in `starts`, the greatest, its stride
    free_count: MaybeInteger = ABSENT


class CopyRunsCall(StridedCall, builder="kernel.copy_runs"):
    piece: int
    pieces: int
    run: Integer
    mask: Integer


class TransposeCall(StridedCall, builder="kernel.transpose"):
    unit: int
    down: int
    across: int


class ReverseCall(StridedCall, builder="kernel.reverse"):
    unit: int


class InterleaveCall(Call, builder="kernel.interleave_sources"):
    source0: Address
    source1: Address
    source2: MaybeAddress = ABSENT
    source3: MaybeAddress = ABSENT
    source4: MaybeAddress = ABSENT
    source5: MaybeAddress = ABSENT
    source6: MaybeAddress = ABSENT
    source7: MaybeAddress = ABSENT
    target: Address
    rows: Integer


class ProgressionCall(Call, builder="progression_kernel.progression"):
    target: Address
    count: Integer
    first: Number
    step: Number


STAGING_LANES = 32  # bytes of input that the staging kernel moves at a time


class StageCall(Call, builder="padding_kernel.stage"):
    source: Address
    target: Address
    offset: Integer  # taken off each element
    fill: Integer
    rows: Integer
    length: Integer
    source_stride: Integer
    before: Integer
    between: Integer
    after: Integer
