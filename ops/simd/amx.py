"""The AMX instructions, on eight registers that each hold up to 16 rows of 64 bytes.

LLVM allocates none of these registers, so the caller names them by number.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..core.elements import INT16, INT64, UINT8
from .vector import Operand, Pointer, Value, call, on_stack, scalar, unify, vector

ROW_BYTES = 64
# These describe ldtilecfg's operand in bytes. Its first byte is the palette, which must be 1.
_CONFIGURATION_BYTES, _ROW_SIZES_AT, _ROW_COUNTS_AT = 64, 16, 48


def configure(row_counts: Sequence[Value]) -> None:
    """Set each register's number of rows, with ldtilecfg. Every row has ROW_BYTES bytes."""
    settings = on_stack(UINT8, _CONFIGURATION_BYTES)
    settings.store(vector([1] + [0] * (_CONFIGURATION_BYTES - 1), UINT8))
    (settings + _ROW_SIZES_AT).view(INT16).store(vector([ROW_BYTES] * len(row_counts), INT16))
    for register, count in enumerate(row_counts):
        (settings + _ROW_COUNTS_AT + register).store(count.astype(UINT8))
    _instruction("ldtilecfg", (), settings)


def release() -> None:
    """Give the registers back. Until then, the system saves them at each context switch."""
    _instruction("tilerelease", ())


def clear(register: int) -> None:
    _instruction("tilezero", [register])


def load(register: int, source: Pointer, row_stride: Operand) -> None:
    """Load a register whose rows lie `row_stride` elements apart."""
    _instruction("tileloadd64", [register], *_rows(source, row_stride))


def store(register: int, target: Pointer, row_stride: Operand) -> None:
    """Store a register with its rows `row_stride` elements apart."""
    _instruction("tilestored64", [register], *_rows(target, row_stride))


def accumulate(accumulators: int, activations: int, weights: int) -> None:
    """Add the product of uint8 activations and int8 weights, which have a k-group in each row."""
    _instruction("tdpbusd", [accumulators, activations, weights])


def _rows(start: Pointer, row_stride: Operand) -> tuple[Pointer, Value]:
    """Return the address and the stride in bytes, as the instructions take them."""
    _, row_stride = unify(scalar(0, INT64), row_stride)  # A Python int becomes an int64 Value.
    return start.view(UINT8), row_stride * start.dtype.itemsize


def _instruction(name: str, registers: Sequence[int], *operands: Value | Pointer) -> None:
    call(f"llvm.x86.{name}", None, 0, *(scalar(number, UINT8) for number in registers), *operands)
