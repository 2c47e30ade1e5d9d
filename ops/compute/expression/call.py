"""The signature of the kernel that computes several fused float operators."""

from __future__ import annotations

import enum
from typing import NamedTuple

from ..call import ABSENT, Address, Call, Integer, MaybeAddress

# Each tensor is one argument of the call, so their numbers are limited.
MAX_SOURCES, MAX_TARGETS = 8, 3
REDUCTIONS = {"SUM": "sum", "MEAN": "mean"}  # Each operator that reduces has this term function.


class Variation(enum.Enum):
    """How a value varies over the matrix of rows and columns that an expression computes."""

    EACH = enum.auto()  # It has a value for each element.
    ROW = enum.auto()  # It has one value for each row.
    COLUMN = enum.auto()  # It has one value for each column, which all rows share.
    ALL = enum.auto()  # It is a scalar.

    def __repr__(self) -> str:
        return self.name.lower()


class Term(NamedTuple):
    """One operation of an expression.

    Its function is a name in `elementwise/functions_kernel.py`, one of the `REDUCTIONS` along each
    row, "source" for an input tensor, or "number" for a scalar constant.
    """

    function: str
    variation: Variation
    # The operands index earlier terms. A "source" instead has its index among the input tensors,
    # and a "number" its index in `numbers`.
    operands: tuple[int, ...]
    # Each pair is a parameter of the function, and the index of its value in `numbers`.
    parameters: tuple[tuple[str, int], ...] = ()

    def __repr__(self) -> str:
        parameters = "".join(f",{name}={number}" for name, number in self.parameters)
        return (
            f"{self.function}:{self.variation!r}({','.join(map(str, self.operands))}{parameters})"
        )


class ExpressionCall(Call, builder="kernel.evaluate"):
    """Evaluates `terms`, in order, over `rows` rows of `width` elements, at least `lanes`."""

    terms: tuple[Term, ...]
    results: tuple[int, ...]  # These are the indices of the terms that the targets receive.
    lanes: int
    numbers: Address  # It holds the expression's constants, as float32s.
    source0: MaybeAddress = ABSENT
    source1: MaybeAddress = ABSENT
    source2: MaybeAddress = ABSENT
    source3: MaybeAddress = ABSENT
    source4: MaybeAddress = ABSENT
    source5: MaybeAddress = ABSENT
    source6: MaybeAddress = ABSENT
    source7: MaybeAddress = ABSENT
    target0: Address
    target1: MaybeAddress = ABSENT
    target2: MaybeAddress = ABSENT
    rows: Integer
    width: Integer
    row_stride: Integer  # It counts elements, in the tensors that have a value for each element.
