"""The kernel that computes several float nodes in one go."""

from __future__ import annotations

import enum
from typing import NamedTuple

from ..call import ABSENT, Address, Call, Integer, MaybeAddress

MOST_SOURCES, MOST_TARGETS = 8, 3
REDUCTIONS = {"SUM": "sum", "MEAN": "mean"}  # by operator


class Spread(enum.Enum):
    """What a value has an element for, in a matrix."""

    EACH = enum.auto()
    ROW = enum.auto()
    COLUMN = enum.auto()
    ALL = enum.auto()

    def __repr__(self) -> str:
        return self.name.lower()


class Term(NamedTuple):
    """A function of `kernels.functions`, a reduction of each row, a "source" or a "number"."""

    function: str
    spread: Spread
    operands: tuple[int, ...]  # earlier terms, or else which source or number it is
    parameters: tuple[tuple[str, int], ...] = ()  # the function's, each with its number

    def __repr__(self) -> str:
        parameters = "".join(f",{name}={number}" for name, number in self.parameters)
        return f"{self.function}:{self.spread!r}({','.join(map(str, self.operands))}{parameters})"


class ExpressionCall(Call, builder="kernel.evaluate"):
    terms: tuple[Term, ...]
    results: tuple[int, ...]  # the term of each target
    lanes: int
    numbers: Address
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
    row_stride: Integer
