"""The signatures of the kernels that follow an LSTM's GEMMs."""

from __future__ import annotations

from typing import NamedTuple

from ..call import ABSENT, Address, Call, Integer, MaybeAddress, MaybeInteger, MaybeReal, Number

# The runtime's vector code takes this many elements at a time, and rounds their ties upwards. Its
# scalar code takes the rest of a row, and rounds ties away from zero.
TIE_GROUP = 16


class RowTile(NamedTuple):
    """An iteration computes `vectors` vectors of `lanes`. A row has at least `lanes` elements."""

    lanes: int
    vectors: int


class CellCall(Call):
    """One time step for `rows` rows of the batch.

    A row of the sums, and each table, has `units` elements for each gate in turn: input, forget,
    candidate and output.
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
    # This is the stride between rows. It is absent if all rows share one table.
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
    factors: Address  # This is `IntegerScales.factors`.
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
