"""How compiled kernels are named and called.

A kernel's entry is `status = entry(words, bases, scratch)`. Its arguments lie in `words`, in
the order of their names: an int as it is, a float as its float32 bits, and a pointer as two
words, an index into `bases` and an offset in bytes.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from .model import Ref
from .step import Call, Kernel
from .tiers import Tier

ABSOLUTE_BASE = 0  # bases[0] is zero
SCRATCH_BASE = 1  # stands for the `scratch` argument
FIRST_TENSOR_BASE = 2

FUTEX_SYSCALL = {"x86_64": 202, "aarch64": 98}
FUTEX_WAIT, FUTEX_WAKE = 128, 129  # the forms that are private to the process


class Variant(NamedTuple):
    """Everything that decides a kernel's machine code, but for the source and the compiler."""

    tier: Tier
    kernel: Kernel
    parameters: tuple[tuple[str, str], ...]  # sorted names, with "int64", "float32" or "*<dtype>"
    takes_registers: bool = False  # a plain C function of int64s, as the executor's are


def variant_of(call: Call, tier: Tier) -> Variant:
    arguments = call.arguments
    types: list[Any] = [
        value.dtype.char if type(value) is Ref else type(value) for value in arguments.values()
    ]
    return Variant(tier, call.kernel, _parameters(tuple(arguments), tuple(types)))


@functools.cache
def _parameters(
    names: tuple[str, ...], types: tuple[str | type, ...]
) -> tuple[tuple[str, str], ...]:
    return tuple(sorted(zip(names, map(_kind, types))))


def _kind(argument: str | type) -> str:
    """From a pointer's type character, or a number's class."""
    if isinstance(argument, str):
        return "*" + ("B" if argument == "?" else argument)
    return "float32" if issubclass(argument, float | np.floating) else "int64"
