"""Records, atomics and system calls for the executor and the pool, which Numba compiles.

Addresses are int64s here. An `offset` counts bytes, and an `index` counts 64-bit words.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.extending import intrinsic
from numpy.typing import DTypeLike

from ..core.elements import BOOL, INT32, INT64, UINT8
from ..target.system_calls import FUTEX_SYSCALL, FUTEX_WAIT, FUTEX_WAKE
from ..target.tiers import Tier
from .tile import tile, tile_returning
from .vector import Pointer, Value, call, call_returning, current_builder, emit, on_stack, scalar

_CLOCK_MONOTONIC = 1
_WORD = ir.IntType(64)


def pointer_at(address: Value, dtype: DTypeLike) -> Pointer:
    return Pointer(emit().inttoptr(address.ir, _WORD.as_pointer()), dtype)


def record_reader(layout: np.dtype[Any]) -> Any:
    """Return `reader(address, index)`, which gives an element of an array of records, in place."""
    record = from_dtype(layout)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = builder.add(values[0], builder.mul(values[1], _WORD(layout.itemsize)))
        return builder.inttoptr(address, context.get_value_type(record))

    return intrinsic(lambda _, address, index: (record(types.int64, types.int64), generate))


def _on_field(function: Callable[..., Value]) -> Any:
    """Let Numba call `function(pointer, *words)` as `f(record, "field", *words)`."""

    def infer(_: Any, record: Any, field: Any, *words: Any) -> Any:
        if not isinstance(field, types.StringLiteral):
            return None  # The field's offset must be known at compile time.

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            token = current_builder.set(builder)
            try:
                start = Pointer(values[0], UINT8)
                pointer = (start + record.offset(field.literal_value)).view(INT64)
                operands = [
                    Value(builder.extract_value(values[2], at), INT64) for at in range(len(words))
                ]
                return function(pointer, *operands).astype(INT64).ir
            finally:
                current_builder.reset(token)

        word_types = types.StarArgTuple.from_types([types.int64] * len(words))
        return types.int64(record, field, word_types), generate

    return intrinsic(prefer_literal=True)(infer)


@_on_field
def load_atomically(field: Pointer) -> Value:
    return Value(emit().load_atomic(field.ir, "seq_cst", 8), INT64)


@_on_field
def store_unordered(field: Pointer, value: Value) -> Value:
    """Store a field that other threads read. Only `memory_barrier` orders it among other stores."""
    emit().store_atomic(value.ir, field.ir, "monotonic", 8)
    return value


@tile
def memory_barrier() -> None:
    emit().fence("seq_cst")


@_on_field
def swap_atomically(field: Pointer, value: Value) -> Value:
    return Value(emit().atomic_rmw("xchg", field.ir, value.ir, "seq_cst"), INT64)


@_on_field
def add_atomically(field: Pointer, amount: Value) -> Value:
    """Add to the field, and return the value that it had before."""
    return Value(emit().atomic_rmw("add", field.ir, amount.ir, "seq_cst"), INT64)


@_on_field
def replace_atomically(field: Pointer, expected: Value, value: Value) -> Value:
    """Store `value` if the field holds `expected`, and return whether it did."""
    outcome = emit().cmpxchg(field.ir, expected.ir, value.ir, "seq_cst")
    return Value(emit().extract_value(outcome, 1), BOOL)


def futex_functions(tier: Tier) -> tuple[Any, Any]:
    """Return the functions `sleep(record, "field")` and `wake(record, "field")`.

    The first sleeps if the field is 1, and the second wakes all threads that sleep on the field.
    """

    def futex(operation: int, value: int) -> Any:
        def emit_call(field: Pointer) -> Value:
            number = scalar(FUTEX_SYSCALL[tier.architecture], INT64)
            no_timeout = 0
            rest = [scalar(argument, INT64) for argument in (operation, value, no_timeout)]
            return call("syscall", INT64, 0, number, field, *rest)  # type: ignore[no-any-return]

        return _on_field(emit_call)

    return futex(FUTEX_WAIT, 1), futex(FUTEX_WAKE, 2**31 - 1)


@tile_returning(INT64)
def int64_at(address: Value, offset: Value) -> Value:
    return pointer_at(address + offset, INT64).load()


@tile_returning(INT64)
def int32_at(address: Value, offset: Value) -> Value:
    return pointer_at(address + offset, INT32).load()


@tile
def set_int(address: Value, offset: Value, value: Value) -> None:
    pointer_at(address + offset, INT32).store(value.astype(INT32))


@tile_returning(INT64)
def word_at(address: Value, index: Value) -> Value:
    return (pointer_at(address, INT64) + index).load()


@tile
def set_word(address: Value, index: Value, value: Value) -> None:
    (pointer_at(address, INT64) + index).store(value)


@tile_returning(INT64)
def call_address(function: Value, *arguments: Value) -> Value:
    """Call a C function that takes and returns int64s."""
    signature = ir.FunctionType(_WORD, [_WORD] * len(arguments))
    callee = emit().inttoptr(function.ir, signature.as_pointer())
    return Value(emit().call(callee, [argument.ir for argument in arguments]), INT64)


@tile
def report_error(function: Value, context: Value, message: Value) -> None:
    """Call the runtime's variadic ReportError."""
    signature = ir.FunctionType(ir.VoidType(), [_WORD, _WORD], var_arg=True)
    emit().call(emit().inttoptr(function.ir, signature.as_pointer()), [context.ir, message.ir])


@tile_returning(INT64)
def malloc(nbytes: Value) -> Value:
    memory = call_returning("malloc", ir.IntType(8).as_pointer(), nbytes)
    return Value(emit().ptrtoint(memory, _WORD), INT64)


@tile_returning(INT64)
def nanoseconds() -> Any:
    time = on_stack(INT64, 2)
    call("clock_gettime", INT32, 0, scalar(_CLOCK_MONOTONIC, INT32), time)
    return time.load() * 1_000_000_000 + (time + 1).load()


@tile
def yield_thread() -> None:
    call("sched_yield", INT32, 0)


@tile_returning(INT64)
def process_id() -> Value:
    return call("getpid", INT32, 0)  # type: ignore[no-any-return]


@tile
def copy_bytes(target: Value, source: Value, nbytes: Value) -> None:
    pointers = (pointer_at(address, UINT8) for address in (target, source))
    is_volatile = scalar(0, BOOL)
    call("llvm.memcpy.p0.p0.i64", None, 0, *pointers, nbytes, is_volatile)


@tile
def clear_bytes(target: Value, nbytes: Value) -> None:
    zero, is_volatile = scalar(0, UINT8), scalar(0, BOOL)
    call("llvm.memset.p0.i64", None, 0, pointer_at(target, UINT8), zero, nbytes, is_volatile)
