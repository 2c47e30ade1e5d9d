"""The TfLiteDelegate struct, and the C functions through which the runtime reaches us.

The runtime calls `_claim`, the delegate's Prepare, once for each subgraph. That replaces the
accepted nodes by partitions. A partition's `prepare` and `invoke` are native code, which calls
`_answer` when it needs something of Python.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from ctypes import CFUNCTYPE, c_int, c_int64, c_void_p
from types import FrameType
from typing import Any

import numpy as np

from ..ops.core.errors import Unsupported
from ..ops.target.tiers import Tier
from ..runtime.linker import node_entries
from ..runtime.structs import NEED_EDIT_CHECK
from ..system import interrupts
from ..system.logs import logger
from ..tflite import abi
from ..tflite.contexts import (
    every_subgraph,
    execution_plan,
    is_undelegated,
    node_at,
    replace_nodes,
    subset_of,
    unmark_tensors,
)
from ..tflite.internals.layout import require_known_layout
from .options import Options
from .partition import Partition
from .state import DelegateState
from .subgraph import Subgraph

_KERNEL_NAME = abi.immortal(b"tflite-accel")

# These go by the address of the struct. One whose delegate has died keeps only the options.
_states: dict[int, DelegateState | Options] = {}
_spare_structs: dict[Options, list[int]] = defaultdict(list)
# These go by `user_data`. A daemon thread may be running one while Python shuts down.
_partitions: dict[int, Partition] = abi.immortal({})
_latest = threading.local()  # Its `failure` says why a callback in this thread last failed.
# The application may have asked NumPy for errors, which planning would meet in ordinary weights.
_ignoring_float_errors = functools.partial(np.errstate, all="ignore")


def lease_struct(options: Options) -> tuple[int, DelegateState]:
    """Return the address of a TfLiteDelegate for a new delegate, with its state.

    A native interpreter can outlive its delegate, and still use the struct. So a struct is never
    freed, but passes to the next delegate with the same options.
    """
    try:
        address = _spare_structs[options].pop()
    except IndexError:
        address = _new_struct(_claim)
    state = _states[address] = DelegateState(options)
    return address, state


def _new_struct(prepare: int) -> int:
    struct = abi.Delegate(Prepare=prepare, flags=abi.ALLOW_DYNAMIC_TENSORS)
    return ctypes.addressof(abi.immortal(struct))


def return_struct(address: int, options: Options) -> None:
    """Make a dead delegate's struct a spare, which may still be called."""
    _states[address] = options
    _spare_structs[options].append(address)


def take_failure() -> str:
    """Return why a callback last failed, and forget it. Some hosts' errors do not say."""
    return str(vars(_latest).pop("failure", ""))


def _callback(result: Any, *parameters: Any) -> Callable[..., int]:
    """Turn `function(context, ...)` into the address of a C function that lets nothing escape."""

    def export(function: Callable[..., Any]) -> int:
        def guarded(address: int, *arguments: Any) -> Any:
            try:
                if interrupts.is_pending():  # The runtime retries after some failures.
                    return abi.ERROR
                return function(abi.Context.from_address(address), *arguments) or abi.OK
            except Unsupported as reason:
                message = str(reason)
            except BaseException as error:
                logger.debug("a callback failed", exc_info=True)
                message = f"{type(error).__name__}: {error}"
                if not isinstance(error, Exception):
                    interrupts.raise_on_return(sys._getframe().f_back, error)
            _latest.failure = message
            abi.report_error(abi.Context.from_address(address), message)
            return abi.ERROR

        return abi.function_address(CFUNCTYPE(result, c_void_p, *parameters)(guarded))

    return export


@_callback(c_int, c_void_p)
def _claim(context: abi.Context, delegate: int) -> None:
    """Choose a subgraph's nodes, and have the runtime replace them by partitions."""
    state = _states[delegate]
    if isinstance(state, Options):
        state = _states[delegate] = DelegateState(state)
    try:
        require_known_layout(context)
    except Unsupported as reason:
        if not state.options.fallback:
            raise
        state.note_declined(str(reason))
        return
    plan = execution_plan(context)
    if state.skips(context, is_empty=not plan):
        return
    if has_no_delegate := is_undelegated(plan):
        unmark_tensors(context)
    with _ignoring_float_errors():
        subgraph = state.choose_nodes(context, _preserves_all_tensors(), has_no_delegate)
        if subgraph.claim.accepted:
            _make_partitions(context, subgraph, delegate, {*plan})
        subgraph.store_claim()
        state.write_dot()


def _preserves_all_tensors() -> bool:
    """Whether the Python interpreter that is being made has `experimental_preserve_all_tensors`.

    The context does not say, so this looks at the caller's frame. tflite-runtime gives a
    partition's inner tensors no memory even with that option.
    """
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals is globals():
        frame = frame.f_back
    if not (frame and frame.f_code.co_name == "__init__"):
        return False
    return bool(frame.f_locals.get("experimental_preserve_all_tensors"))


@functools.cache
def _registration(tier: Tier) -> abi.Registration:
    """Return a partition's functions. They have no `init`, which could not report a failure."""
    prepare, invoke = node_entries(tier)
    return abi.Registration(
        free=_free,
        prepare=prepare,
        invoke=invoke,
        builtin_code=abi.DELEGATE_OPERATOR,
        custom_name=_KERNEL_NAME,
        version=1,
    )


def _make_partitions(
    context: abi.Context, subgraph: Subgraph, delegate: int, old_nodes: set[int]
) -> None:
    """Replace the accepted nodes, and give each new node a partition's slot as its `user_data`.

    If this fails part of the way, the runtime puts the old nodes back.
    """
    registration = _registration(subgraph.target.tier)
    replace_nodes(context, registration, subgraph.claim.accepted, delegate)
    for index in execution_plan(context):
        if index in old_nodes:
            continue
        node, _ = node_at(context, index)
        subset = subset_of(abi.DelegateParams.from_address(node.builtin_data))
        partition = Partition(subgraph, subset, registration.prepare, _answer)
        _partitions[partition.address] = partition
        node.user_data = partition.address  # From here on, the runtime will free the partition.
        partition.take_tensors()
        logger.info("partition %d: %s", len(subgraph.partitions) - 1, partition)


@_callback(c_int, c_void_p)
def _withdraw(context: abi.Context, _delegate: int) -> int:
    """Fail, since the runtime then removes every delegate. Its C API has no other way to do so."""
    unmark_tensors(context)
    for _, subgraph in every_subgraph(context):
        unmark_tensors(subgraph)
    return abi.ERROR


# Applying this TfLiteDelegate gives an interpreter's nodes back to the runtime.
WITHDRAWAL = _new_struct(_withdraw)


@_callback(c_int64, c_void_p, c_int64)
def _answer(_context: abi.Context, slot: int, need: int) -> None:
    if need == NEED_EDIT_CHECK:  # Each new interpreter may ask this. It only compares bytes.
        _partitions[slot].check_for_edits()
        return
    with _ignoring_float_errors():
        _partitions[slot].answer(need)


def _release(_context: int, slot: int, partitions: dict[int, Partition] = _partitions) -> None:
    """Free a partition. This uses no global name, since Python may have emptied the module."""
    if partition := partitions.pop(slot, None):
        partition.free()


_free = abi.function_address(CFUNCTYPE(None, c_void_p, c_void_p)(_release))
