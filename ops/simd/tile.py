"""The bridge from a Numba loop nest to the vector code inside it.

A function that is decorated with `tile` becomes a Numba intrinsic. It runs once for each call site,
at compile time, and its operations on Values and Pointers emit LLVM IR in place.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
from numba import from_dtype, types
from numba.extending import intrinsic
from numpy.typing import DTypeLike

from ..core.elements import UINT8
from .vector import Pointer, Value, current_builder, emit

# A Numba function of the kernel's Call. It returns nothing, or a status that is 0 for success.
LoopNest = Callable[[Any], Any]


def tile(function: Callable[..., Any], returns: DTypeLike | None = None) -> Any:
    """Make `function` callable from Numba. It receives Values, Pointers and tuples of them."""
    result_type = types.void if returns is None else from_dtype(np.dtype(returns))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        token = current_builder.set(builder)
        try:
            result = function(*_wrap(values[0], signature.args[0]))
            return context.get_dummy_value() if returns is None else result.astype(returns).ir
        finally:
            current_builder.reset(token)

    def infer(typing_context: Any, *arguments: Any) -> Any:
        return result_type(types.StarArgTuple.from_types(arguments)), generate

    infer.__name__ = function.__name__
    return intrinsic(infer)


def tile_returning(dtype: DTypeLike) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator like `tile`, for a function that returns a scalar of `dtype`."""
    return lambda function: tile(function, dtype)


def _wrap(value: Any, numba_type: Any) -> Any:
    """Wrap an LLVM value for a tile. A group of arguments has None for those left out."""
    numba_type = types.unliteral(numba_type)
    if isinstance(numba_type, types.BaseTuple):
        items = [_wrap(emit().extract_value(value, at), kind) for at, kind in enumerate(numba_type)]
        if isinstance(numba_type, types.BaseNamedTuple):
            absent = dict.fromkeys(numba_type.instance_class.declared)
            return SimpleNamespace(**absent | dict(zip(numba_type.fields, items)))
        return items
    if isinstance(numba_type, types.CPointer):
        return Pointer(value, np.dtype(numba_type.dtype.name))
    if isinstance(numba_type, types.Record):
        return Pointer(value, UINT8)
    return Value(value, np.dtype(numba_type.name))
