"""The TfLiteDelegate, and the callbacks through which the runtime reaches it."""

from __future__ import annotations

import ctypes
import functools
import logging
from collections.abc import Callable, Mapping
from ctypes import CFUNCTYPE, c_int, c_int64, c_size_t, c_void_p
from typing import Any

from . import abi, host
from .graph.builder import select
from .ops.model import Unsupported
from .ops.tiers import Target
from .options import parse_options
from .partition import Partition, Subgraph
from .pool import Pool
from .program import evaluate, invoke_entry
from .reader import preview_partitions, read_nodes

MAX_THREADS = 256

log = logging.getLogger(__package__)
_delegates: dict[int, Delegate] = {}  # by the address of the struct
_claiming: dict[int, Subgraph] = {}  # by context, while the runtime makes our kernels
_partitions: dict[int, Partition] = {}  # by `user_data`


class Delegate:
    """Pass it to an interpreter in `experimental_delegates`. One can serve many interpreters."""

    def __init__(self, options: Mapping[str, object] | None = None, **named: object) -> None:
        self._options = parse_options({**(options or {}), **named})
        self._tier = host.choose_tier(self._options.tier)
        self._struct = abi.Delegate(Prepare=_claim, flags=abi.ALLOW_DYNAMIC_TENSORS)
        # The native interpreter can outlive this object, and still holds the struct's address.
        _delegates[ctypes.addressof(self._struct)] = self

    def _get_native_delegate_pointer(self) -> int:
        return ctypes.addressof(self._struct)

    def _claim_nodes(self, context: abi.Context) -> None:
        threads = min(max(self._options.threads or context.recommended_num_threads, 1), MAX_THREADS)
        target = Target(
            self._tier,
            threads,
            fuse=self._options.fuse,
            fast_math=self._options.fast_math,
            **host.cache_sizes(),
        )
        nodes = read_nodes(context)
        selection = select(nodes, functools.partial(evaluate, target=target))
        for node, reason in selection.declined:
            log.info("declined %s: %s", node, reason)
        if not selection.accepted:
            return
        # With every node in one partition, its outputs are the subgraph's own.
        whole = preview_partitions(context, [node.index for node in nodes])
        outputs = {index for _, indices in whole for index in indices}
        accepted = {node.index: node for node in selection.accepted}
        registration = abi.Registration(
            init=_init,
            free=_free,
            prepare=_prepare,
            invoke=invoke_entry(self._tier),
            builtin_code=abi.DELEGATE_OPERATOR,
            custom_name=_KERNEL_NAME,
            version=1,
        )
        address = ctypes.addressof(context)
        _claiming[address] = Subgraph(accepted, outputs, target, Pool(self._tier, threads))
        try:
            status = context.ReplaceNodeSubsetsWithDelegateKernels(
                address, registration, abi.int_array(list(accepted)), ctypes.addressof(self._struct)
            )
        finally:
            del _claiming[address]
        if status != abi.OK:
            raise RuntimeError("the runtime refused the delegate's partitions")


def _immortal(value: Any) -> Any:
    """The runtime may still use it while Python shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def _callback(result: Any, *parameters: Any, on_failure: int = abi.ERROR) -> Callable[..., int]:
    """Turn `function(context, ...)` into the address of a C function that lets nothing escape."""

    def export(function: Callable[..., Any]) -> int:
        def guarded(address: int, *arguments: Any) -> Any:
            context = abi.Context.from_address(address)
            try:
                return function(context, *arguments) or abi.OK
            except Unsupported as reason:
                abi.report_error(context, str(reason))
            except BaseException as error:
                log.debug("a callback failed", exc_info=True)
                abi.report_error(context, f"{type(error).__name__}: {error}")
            return on_failure

        native = _immortal(CFUNCTYPE(result, c_void_p, *parameters)(guarded))
        return ctypes.cast(native, c_void_p).value or 0

    return export


_KERNEL_NAME = _immortal(b"tflite-accel")


@_callback(c_int, c_void_p)
def _claim(context: abi.Context, delegate: int) -> None:
    _delegates[delegate]._claim_nodes(context)


@_callback(c_void_p, c_void_p, c_size_t, on_failure=0)
def _init(context: abi.Context, params: int, _length: int) -> int:
    subgraph = _claiming[ctypes.addressof(context)]
    partition = Partition(subgraph, abi.DelegateParams.from_address(params))
    partition.slot["replan"] = _replan
    _partitions[partition.slot.ctypes.data] = partition
    return int(partition.slot.ctypes.data)


@_callback(c_int, c_void_p)
def _prepare(context: abi.Context, node: int) -> None:
    _partitions[abi.Node.from_address(node).user_data].prepare(context)


@_callback(c_int64, c_void_p)
def _replan(context: abi.Context, slot: int) -> None:
    _partitions[slot].replan(context)


@_callback(c_int, c_void_p)
def _free(context: abi.Context, slot: int, partitions: dict[int, Partition] = _partitions) -> None:
    partitions.pop(slot, None)
