"""How an elementwise step arranges its elements in rows, and how many it takes in an iteration.

A row that is too short to fill vectors is joined to its neighbours. The thresholds and costs here
are estimates, and were not fitted to a core.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from ...core.algebra import Size, lowest
from ...core.broadcasting import with_rank
from ...core.elements import DType
from ...core.sizes import Shape, ceil_div, fixed_or, is_one, known_factor, product, provably
from ...target.tiers import Tier
from ..emitter import Emitter

# `Broadcast` joins short rows up to this length, so that a tiled operand stays small.
_LONGEST_JOINED_ROW = 512
# `NarrowBroadcast` takes matrices within these limits.
WIDEST_NARROW_ROW, _FEWEST_NARROW_ROWS = 32, 128
CHUNK_ELEMENTS = 2048  # It maps up to this many elements in a call.
# Tiling an operand takes time too, so joined rows must cost under this share of plain ones.
_MARGIN = 0.7
# A function this costly has a long chain of dependent instructions. Arm cores do not look far
# enough ahead to overlap the chains of two iterations, so each iteration takes more registers.
_LONG_CHAIN_CYCLES = 12


def merge_axes(shapes: Sequence[Shape]) -> list[Shape]:
    """Merge neighbouring axes along which the same operands broadcast. At least two axes remain."""
    axes = [axis for axis in zip(*shapes) if not is_one(axis[-1])]
    groups = itertools.groupby(axes, lambda sizes: list(map(is_one, sizes)))
    joined = [tuple(map(product, zip(*group))) for _, group in groups]
    return [with_rank(shape, 2) for shape in zip(*joined)]


def rows_to_join(shapes: list[Shape], tier: Tier) -> int:
    """Return how many short rows a `Broadcast` joins into one. The number divides the height."""
    *_, height, width = shapes[-1]
    if not isinstance(width, int):
        return 1
    if any(not is_one(shape[-2]) and is_one(shape[-1]) for shape in shapes):
        return 1  # An operand with one value for each row would vary along a joined row.
    if provably(height * width < 4 * _LONGEST_JOINED_ROW):
        return 1  # The matrix is too small to repay the tiling.
    factor = known_factor(height)
    divisors = [n for n in range(1, max(_LONGEST_JOINED_ROW // width, 1) + 1) if factor % n == 0]
    best = min(divisors, key=lambda n: row_cycles(n * width, tier) / n)
    return best if row_cycles(best * width, tier) / best < _MARGIN * row_cycles(width, tier) else 1


def suits_narrow_broadcast(shapes: list[Shape], joined: int, dtype: DType, tier: Tier) -> bool:
    """Whether a `NarrowBroadcast` is much quicker than a `Broadcast` that joins `joined` rows."""
    *outer, height, width = shapes[-1]
    if outer or not isinstance(width, int) or provably(height < _FEWEST_NARROW_ROWS):
        return False
    spreads = sum(is_one(columns) and not is_one(rows) for rows, columns in shapes)
    # Spreading costs a cycle for each row and for each register that it stores.
    spreading = 1 + width * dtype.itemsize / (4 * tier.lanes)
    cycles = spreads * spreading + 1.5 * width / tier.lanes
    return (
        width <= WIDEST_NARROW_ROW and cycles < _MARGIN * row_cycles(joined * width, tier) / joined
    )


def chunk_rows(height: Size, width: int) -> int:
    """Return the most rows that a `NarrowBroadcast` maps in one call.

    That is at most a quarter of them, so that several calls share the cost of any tiling.
    """
    return min(CHUNK_ELEMENTS // width, fixed_or(height, CHUNK_ELEMENTS) // 4)


def _lane_choices(tier: Tier) -> list[int]:
    """Return the choices of elements per iteration. Each is a kernel to compile."""
    return sorted({1, 4, tier.lanes, 4 * tier.lanes})


def row_lanes(emitter: Emitter, width: Size, tier: Tier, cycles: float = 1) -> Iterable[int]:
    """Return the elements per iteration, for a kernel that covers a row of `width` with vectors."""
    if cycles >= _LONG_CHAIN_CYCLES and tier.is_arm and lowest(width) >= 32 * tier.lanes:
        return [8 * tier.lanes]
    return emitter.cases(width, _lane_choices(tier))


def row_cycles(width: int, tier: Tier) -> int:
    """Estimate a row's cycles: 4 to start it, and for each iteration 1 plus its registers."""
    lanes = max(lanes for lanes in _lane_choices(tier) if lanes <= width)
    return 4 + ceil_div(width, lanes) * (1 + ceil_div(lanes, tier.lanes))
