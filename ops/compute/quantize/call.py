"""The kernels that quantize floats by their own range, and that dequantize a table's rows."""

from __future__ import annotations

from ..call import ABSENT, Address, Call, Integer, MaybeAddress

PARAMS_WORDS = 2  # a float32 scale, and an int32 zero point in the type of the levels


class MinMaxCall(Call, builder="kernel.update_min_max"):
    lanes: int
    source: Address
    min_max: Address  # how far the values reach below zero and above; other threads widen it too
    rows: Integer
    width: Integer
    row_stride: Integer


class QuantizeRowsCall(Call, builder="kernel.quantize_rows"):
    lanes: int
    symmetric: bool
    source: Address
    min_max: MaybeAddress = ABSENT  # else each row has its own
    target: Address
    params: Address
    rows: Integer
    width: Integer
