"""The kernel for functions of whole rows: the softmaxes, and L2 and local response normalization.

The nest loops over rows, or over groups of short rows that each take one lane. A function is
written once for both cases, in terms of the reductions and maps of `rows_kernel.py`. Each of those
is one loop along the row.
"""

from __future__ import annotations

from collections.abc import Callable

from ...core.elements import FLOAT32, INT8, INT32
from ...simd.math import fixed_point
from ...simd.math.transcendental import exp, natural_log
from ...simd.portable import Isa
from ...simd.tile import LoopNest, tile
from ...simd.vector import Pointer, Value, math, maximum, repeat, scalar
from ..elementwise.kernel import store_row
from . import softmax_kernel
from .call import NormalizeCall
from .rows_kernel import LongRow, Row, ShortRows, add_lowest


def _l2_norm(isa: Isa, args: NormalizeCall, row: Row, source: Pointer, target: Pointer) -> None:
    # The least norm is the `epsilon` of TFLite's `L2Normalization`.
    norm = maximum(math("sqrt", row.sum(source, lambda x: x * x)), 1e-6)
    row.map(source, lambda x: x / norm, target)


def _quantized_l2_norm(
    isa: Isa, args: NormalizeCall, row: Row, source: Pointer, target: Pointer
) -> None:
    def centred(x: Value) -> Value:
        return x.astype(INT32) - args.zero_point.astype(INT32)

    squares = row.sum(source, centred, term=lambda x: x * x)
    multiplier, right = fixed_point.inverse_square_root(isa, squares)
    # The reference scales by 128 at different points for int8 and uint8, so they round differently.
    early_shift = 0 if source.dtype == INT8 else 7

    def normalized(x: Value) -> Value:
        quantized = fixed_point.rescale(
            isa, centred(x) << early_shift, multiplier, 7 - early_shift - right
        )
        return add_lowest(isa, quantized + 128, target)

    row.map(source, normalized, target)


def _local_response(
    isa: Isa, args: NormalizeCall, row: LongRow, source: Pointer, target: Pointer
) -> None:
    """Write the squares to scratch memory, between margins of zeros, and sum a window of them."""
    scratch = args.scratch
    assert scratch
    squares = scratch + args.radius
    zero = scalar(0, FLOAT32)

    def clear_margins(index: Value, _: None) -> None:
        (scratch + index).store(zero)
        (squares + row.width + index).store(zero)

    def normalized(at: Value) -> Value:
        def add(tap: Value, total: Value) -> Value:
            return total + (scratch + at + tap).load(row.lanes)

        base = repeat(2 * args.radius + 1, add, zero.splat(row.lanes)) + args.bias
        return (source + at).load(row.lanes) * exp(isa, natural_log(base) * -args.beta)

    repeat(args.radius + 1, clear_margins)
    row.map(source, lambda x: x * x * args.alpha, squares)
    store_row(target, row.width, row.lanes, normalized)


_FUNCTIONS: dict[str, Callable[..., None]] = {
    "softmax": softmax_kernel.softmax,
    "log_softmax": softmax_kernel.log_softmax,
    "l2_norm": _l2_norm,
    "local_response": _local_response,
    "quantized_softmax": softmax_kernel.quantized_softmax,
    "short_softmax": softmax_kernel.int16_softmax,  # The elements are short here, not the rows.
    "quantized_log_softmax": softmax_kernel.quantized_log_softmax,
    "quantized_l2_norm": _quantized_l2_norm,
}


def normalize_rows(isa: Isa, function: str, short_width: int, lanes: int) -> LoopNest:
    """Build the kernel. With a `short_width` a call must have at least `lanes` rows."""
    if function == "softmax" and not short_width:
        return softmax_kernel.grouped_softmax(isa, lanes)
    if function == "quantized_softmax" and not short_width:
        return softmax_kernel.grouped_quantized_softmax(isa, lanes)
    group = lanes if short_width else 1

    @tile
    def normalize(args: NormalizeCall, first_row: Value) -> None:
        row = ShortRows(short_width, lanes) if short_width else LongRow(isa, args.width, lanes)
        start = first_row * args.width
        _FUNCTIONS[function](isa, args, row, args.source + start, args.target + start)

    def nest(args: NormalizeCall) -> None:
        for first_row in range(0, args.rows, group):
            # The last group steps back to overlap the one before it.
            normalize(args, min(first_row, args.rows - group))

    return nest
