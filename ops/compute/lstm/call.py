"""The kernels that follow an LSTM's matrix products."""

from __future__ import annotations

from typing import NamedTuple

from ..call import ABSENT, Address, Call, Integer, MaybeAddress, MaybeInteger, MaybeReal, Number

# The runtime's vector code takes so many elements at a time, and rounds their ties upwards.
TIE_GROUP = 16


class RowTile(NamedTuple):
    """Vectors that are computed together. A row has at least `lanes` elements."""

    lanes: int
    vectors: int


class CellCall(Call):
    """One time step. Sums and tables have `units` elements for each gate in turn."""

    shape: RowTile
    coupled: bool  # whether the forget gate stands in for the input gate
    input_sums: Address  # floats, or int16s
    state_sums: Address  # floats, or int32s that are yet to be rescaled
    cell: Address
    new_cell: Address
    hidden: Address
    rows: Integer
    units: Integer
    cell_low: Number
    cell_high: Number
    peepholes: MaybeAddress = ABSENT
    peephole_stride: MaybeInteger = ABSENT  # from row to row, unless all have the same
    gains: MaybeAddress = ABSENT  # layer normalization has these three
    biases: MaybeAddress = ABSENT
    scratch: MaybeAddress = ABSENT  # for a row's gates


class FloatCellCall(CellCall, builder="float_kernel.float_cell"):
    low: MaybeReal = ABSENT  # the activation is this clamp, or else tanh
    high: MaybeReal = ABSENT


class IntegerCellCall(CellCall, builder="integer_kernel.integer_cell"):
    integer_bits: int  # of the cell
    factors: Address  # as in `IntegerScales`
    least_variances: MaybeAddress = ABSENT
    peephole_ties: MaybeAddress = ABSENT  # laid out as the peepholes: nonzero if they round up
    multiplier: Integer  # these four give the hidden values
    left: Integer
    right: Integer
    zero_point: Integer


class ProjectionCall(Call, builder="integer_kernel.rescale_projection"):
    shape: RowTile
    sums: Address
    target: Address
    count: Integer
    ties_up: MaybeInteger = ABSENT  # how many of the first elements round so
    multiplier: Integer
    left: Integer
    right: Integer
    zero_point: Integer
    low: Integer
    high: Integer
