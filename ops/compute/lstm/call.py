"""The signatures of the kernels that follow an LSTM's GEMMs."""

from __future__ import annotations

from typing import NamedTuple

from ..call import ABSENT, Address, Call, Integer, MaybeAddress, MaybeInteger, MaybeReal, Number

# TFLite's vector code takes this many elements at a time, and rounds their ties upwards. Its scalar
# code takes the rest of a row, and rounds ties away from zero. That holds for peepholes on any CPU
# (`NeonVectorBatchVectorCwiseProductAccumulate`), but only on aarch64 for normalization
# (`NeonApplyLayerNorm`) and projection (`NeonMatrixBatchVectorAccumulateImpl`).
TIE_GROUP = 16


class RowTile(NamedTuple):
    """How much of a row one iteration of a kernel's inner loop computes."""

    lanes: int  # A vector has this many elements, and a row must have at least as many.
    vectors: int  # An iteration takes this many vectors, so that their latencies overlap.


class CellCall(Call):
    """One time step for `rows` rows of the batch.

    A row of the sums has `units` elements for each gate in turn: input, forget, candidate and
    output. So do `peepholes`, `gains` and `biases`. If `coupled`, all start at the forget gate.
    """

    row_tile: RowTile
    coupled: bool  # If set there is no input gate, and one minus the forget gate takes its place.
    input_sums: Address  # The input's GEMM gives floats or int16s.
    state_sums: Address  # The state's GEMM gives floats, or int32s that are not yet rescaled.
    cell: Address
    new_cell: Address
    hidden: Address
    rows: Integer
    units: Integer
    # The new cell is clipped to these bounds.
    cell_low: Number
    cell_high: Number
    peepholes: MaybeAddress = ABSENT
    # The peepholes of consecutive rows are so many elements apart. If absent, all rows share them.
    peephole_stride: MaybeInteger = ABSENT
    # Layer normalization needs these three. The scratch memory holds one row's gates.
    gains: MaybeAddress = ABSENT
    biases: MaybeAddress = ABSENT
    scratch: MaybeAddress = ABSENT


class FloatCellCall(CellCall, builder="float_kernel.float_cell"):
    # The activation is a clamp to these bounds, or tanh if they are absent.
    low: MaybeReal = ABSENT
    high: MaybeReal = ABSENT


class IntegerCellCall(CellCall, builder="integer_kernel.integer_cell"):
    integer_bits: int  # The cell's fixed-point format has this many integer bits.
    # Each gate has three int32 triples here, of a multiplier, a left shift and a right shift. They
    # rescale the state's sum, the peephole and the normalized gate, in the order of `Rescaling`.
    factors: Address
    least_variances: MaybeAddress = ABSENT  # Each gate's entry replaces a variance below 1.
    peephole_ties: MaybeAddress = ABSENT  # It is nonzero for each peephole whose ties round up.
    # These four requantize the hidden values.
    multiplier: Integer
    shift_left: Integer
    shift_right: Integer
    zero_point: Integer


class ProjectionCall(Call, builder="integer_kernel.rescale_projection"):
    """Requantizes `count` int32 sums of the projection to int8."""

    row_tile: RowTile
    sums: Address
    target: Address
    count: Integer
    ties_up: MaybeInteger = ABSENT  # This many leading elements round their ties upwards.
    multiplier: Integer
    shift_left: Integer
    shift_right: Integer
    zero_point: Integer
    low: Integer
    high: Integer
