"""The arithmetic of sums, products and extremes, which the window and row kernels share."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ...core.elements import BYTES, INT16, INT32, INT64, dispatch
from ...simd.loops import pairwise
from ...simd.portable import Isa
from ...simd.vector import (
    Pointer,
    Value,
    math,
    maximum,
    minimum,
    scalar,
    select,
)
from .call import (
    EMPTY_PRODUCT,
    ReduceCall,
)

_COMBINE: dict[str, Callable[[Value, Value], Value]] = {
    "sum": lambda accumulator, value: accumulator + value,
    "squares": lambda accumulator, value: accumulator + value * value,
    "product": lambda accumulator, value: accumulator * value,
    "max": maximum,
    "min": minimum,
}


def _unchanged(isa: Isa, args: ReduceCall, accumulator: Value, count: Value) -> Value:
    return accumulator


def _average(
    isa: Isa, args: ReduceCall, accumulator: Value, count: Value, precision: str = "float32"
) -> Value:
    """Divide by the count. Quantized sums go through floats of the given `precision`."""
    if accumulator.dtype != INT32:
        return accumulator / count.astype(accumulator.dtype)
    # Quantized values round half away from zero. The extra 0.5 keeps the reciprocal's error from
    # crossing an integer.
    real = accumulator.astype(precision)
    nudge = (count >> 1).astype(precision) + 0.5
    nudged = real + (math("copysign", nudge, real) if args.source.dtype.kind == "i" else nudge)
    return (nudged * (1 / count.astype(precision))).astype(INT32)


def _rescale(isa: Isa, args: ReduceCall, accumulator: Value, count: Value) -> Value:
    offset, multiplier, left, right, zero_point = (
        value.astype(INT32).splat(accumulator.lanes)
        for value in (
            args.offset,
            args.multiplier,
            args.shift_left,
            args.shift_right,
            args.zero_point,
        )
    )
    return isa.rescale(accumulator - offset, multiplier, left, right) + zero_point


def _root_of_average(isa: Isa, args: ReduceCall, accumulator: Value, count: Value) -> Value:
    return math("sqrt", accumulator / count.astype(accumulator.dtype))


def _scaled_product(args: ReduceCall, product: Value) -> Value:
    """Scale by a 16-bit multiplier, with one rounding. The result wraps in 32 bits."""
    nudged = product * args.multiplier + (1 << args.shift_right - 1)
    return (nudged >> args.shift_right).astype(INT32)


def _quantized_product(args: ReduceCall, accumulator: Value, value: Value) -> Value:
    factor = value.astype(INT64) - args.offset
    product = _scaled_product(args, accumulator * factor).astype(INT64)
    return select(accumulator.equals(EMPTY_PRODUCT), factor, product)  # type: ignore[no-any-return]


def _rescale_product(isa: Isa, args: ReduceCall, accumulator: Value, count: Value) -> Value:
    return (_scaled_product(args, accumulator) + args.zero_point.astype(INT32)).astype(INT64)


FINISHES: dict[str, Callable[[Isa, ReduceCall, Value, Value], Value]] = {
    "keep": _unchanged,
    "average": _average,
    "long_average": partial(_average, precision="float64"),
    "root_of_average": _root_of_average,
    "rescale": _rescale,
    "rescale_product": _rescale_product,
}


class Reducer:
    """Emits the arithmetic of one `Reduction`."""

    def __init__(self, isa: Isa, args: ReduceCall, combine: str, finish: str) -> None:
        self.isa = isa
        self.args = args
        self.finish = FINISHES[finish]
        self.combine = _COMBINE.get(combine) or partial(_quantized_product, args)
        self.is_sum = combine == "sum"
        self.stored = args.source.dtype
        self.dtype = INT64 if combine == "quantized_product" else self.stored
        if self.is_sum:
            name = dispatch(self.stored, floats="float32", quantized="int32", integers="int64")
            self.dtype = np.dtype(name)
        self.initial = args.initial.astype(self.dtype)
        self.is_extreme = combine in ("max", "min")

    def add(self, accumulator: Value, values: list[Value]) -> Value:
        """Combine some vectors of inputs into the accumulator."""
        if self.is_sum:
            # A few bytes cannot overflow 16 bits, so only their subtotal is widened further.
            wide = INT16 if self.stored in BYTES else self.dtype
            subtotal = pairwise(self.combine, [value.astype(wide) for value in values])
            return accumulator + subtotal.astype(self.dtype)
        # The order matters: a NaN among the values is skipped, and a product rounds at each factor.
        for value in values:
            accumulator = self.combine(accumulator, value)
        return accumulator

    def store(self, target: Pointer, accumulator: Value, count: Value) -> None:
        """Finish an accumulator of `count` elements, clamp it, and store it."""
        result = self.finish(self.isa, self.args, accumulator, count)
        low, high = self.args.low, self.args.high
        if self.is_sum and self.stored in BYTES and result.lanes >= 8:
            target.store(self.isa.to_bytes([result], scalar(0, INT64), low, high))
        elif self.is_sum and self.stored == INT16:
            target.store(self.isa.to_shorts([result], low, high))
        else:
            result = self.isa.clamp(result, low.astype(self.dtype), high.astype(self.dtype))
            target.store(result.astype(self.stored))
