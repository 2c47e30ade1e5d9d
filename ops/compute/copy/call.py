"""The signatures of the kernels that copy elements or write indices.

A **run** is a range of bytes that is contiguous in both the source and the target.
"""

from __future__ import annotations

from ..call import ABSENT, Address, Call, Integer, MaybeAddress, MaybeInteger, Number

# An interleave has one argument for each source, so their number is limited.
MAX_INTERLEAVED = 8
# Shuffles keep within 128 bits on every tier, since wider x86 shuffles would have to cross
# a register's halves.
REGISTER_BYTES = 16


class MoveCall(Call, builder="kernel.move"):
    """Copies `count` contiguous bytes."""

    source: Address
    target: Address
    count: Integer


class StridedCall(Call):
    """A copy of two-dimensional planes, each `height` lines of `width` runs. Strides count bytes.

    The lines of a plane are grouped into rows of `tile_height`, of which the last also takes the
    remainder. Rows are numbered through all the planes, and a call copies a range of them.
    """

    source: Address
    target: Address
    # This table has three entries for each loop over planes, innermost first: the loop's count, its
    # source stride and its target stride.
    outer: Address
    outer_count: Integer
    first_row: Integer
    stop_row: Integer
    tile_height: Integer
    height: Integer
    # These two strides lead from one line to the next.
    source_stride: Integer
    target_stride: Integer
    width: Integer
    # These two strides lead from one run of a line to the next.
    source_step: Integer
    target_step: Integer
    # A transpose may have these tables, with each line's offset in the target and each run's in the
    # source. They replace `target_stride` and `source_step`, which are then 0.
    line_offsets: MaybeAddress = ABSENT
    run_offsets: MaybeAddress = ABSENT
    # DYNAMIC_UPDATE_SLICE offsets the target by `starts`, which are known only at run time. For
    # each of the `free_count` axes along which the update can move, `free_axes` has three entries:
    # the axis, the greatest start allowed, and the stride.
    starts: MaybeAddress = ABSENT
    free_axes: MaybeAddress = ABSENT
    free_count: MaybeInteger = ABSENT


class CopyRunsCall(StridedCall, builder="kernel.copy_runs"):
    """The general strided copy. `run_pieces` chooses its two settings."""

    piece: int  # One load and store moves this many bytes.
    pieces: int  # A run is 1 piece, or 2 that may overlap. 0 stands for a loop over any number.
    run: Integer  # This is the length of a run in bytes.
    source_mask: Integer  # It masks offsets in a run: -1 copies, and 0 repeats the first piece.


class ShuffleCall(StridedCall):
    """A transpose of runs of `unit` bytes, in tiles of `down` lines by `across` runs."""

    unit: int
    down: int
    across: int


class TransposeCall(ShuffleCall, builder="transpose_kernel.transpose"):
    """The general transpose. The sides of its tile are powers of two."""


class StagedTransposeCall(ShuffleCall, builder="transpose_kernel.staged_transpose"):
    """A transpose that first copies each tile to the stack. Its `down` runs fill a cache line.

    It reads each line of the source once, so it does not matter if those evict each other.
    """


class DeinterleaveCall(ShuffleCall, builder="transpose_kernel.deinterleave"):
    """The transpose of a dense source of just `down` lines, such as an image's few channels."""


class InterleavePlanesCall(ShuffleCall, builder="transpose_kernel.interleave_planes"):
    """The transpose to a dense target whose lines have just `across` runs."""


class TransposeRunsCall(StridedCall, builder="transpose_kernel.transpose_runs"):
    """A transpose that copies runs as `CopyRunsCall` does, but for `down` lines together."""

    piece: int
    pieces: int
    down: int
    run: Integer


class ReverseCall(StridedCall, builder="kernel.reverse"):
    """A copy that reverses each line, whose runs have `unit` bytes."""

    unit: int


class InterleaveCall(Call, builder="kernel.interleave_sources"):
    """Interleaves `rows` elements of each source."""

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
    """Writes `count` numbers: `first`, `first + step`, and so on."""

    target: Address
    count: Integer
    first: Number
    step: Number


# The staging kernel loads this many bytes at a time: one AVX2 register, or two of NEON's.
STAGING_BYTES = 32


class PaddedCopyCall(Call, builder="padding_kernel.stage"):
    """Copies `rows` rows of `length` elements into a padded buffer, in the target's type.

    All sizes and strides count elements.
    """

    source: Address
    target: Address
    offset: Integer  # It is subtracted from each quantized element.
    fill: Integer
    rows: Integer
    length: Integer
    source_stride: Integer
    # So many elements of `fill` go before the first row, between rows, and after the last.
    before: Integer
    between: Integer
    after: Integer
