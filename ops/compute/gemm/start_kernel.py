"""How a GEMM tile's accumulators start, for each of its rows.

A row's term is the sum of its inputs times the offset that was added to all the weights.
Subtracting it cancels that offset. If the Dot complements weights, it cancels what that adds too.
"""

from collections.abc import Sequence

from ...numerics.scaling import Rounding
from ...simd.portable import Grid, Isa
from ...simd.vector import Value
from ...target.dots import Dot
from ..weighted.epilogue_kernel import start_tile
from .call import GemmCall


def row_terms(isa: Isa, args: GemmCall, rows: Sequence[Value]) -> list[Value]:
    """Load each row's term. The list is empty if the weights need none."""
    if args.row_terms is None:
        return []
    return [(args.row_terms + row * isa.lanes).load(isa.lanes) for row in rows]


def start_rows(
    isa: Isa,
    dot: Dot,
    rounding: Rounding,
    args: GemmCall,
    channel_offset: Value,
    vectors: int,
    rows: Sequence[Value],
) -> Grid:
    """Return the first accumulators: the bias less each row's term, or else `start_tile`'s."""
    if terms := row_terms(isa, args, rows):
        (bias,) = isa.multiplier(dot).copies(args.epilogue.bias + channel_offset, vectors, 1)
        return [[vector - term for vector in bias] for term in terms]
    return start_tile(isa, dot, rounding, args.epilogue, channel_offset, vectors, rows)
