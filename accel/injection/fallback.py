"""Moving a program from the interpreter with the delegate to the one without, as it runs."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ..delegate import Delegate
from ..logs import logger

Native = Any  # the runtime's InterpreterWrapper

# Operators that may remember something between runs. Only custom ones have lower-case letters.
_STATEFUL = "VAR|CALL_ONCE|LSTM|RNN|SVDF|HASHTABLE|RANDOM|MULTINOMIAL|RNG|[a-z]"
_MOST_REDELEGATIONS = 3  # enough for a warm-up on another shape


@functools.lru_cache(maxsize=64)  # a server may make an interpreter for each request
def warn(model: str, cause: str) -> None:
    logger.warning("the runtime runs %s without the delegate: %s", model, " ".join(cause.split()))


def is_interrupt(error: Exception) -> bool:
    """Under a debugger, Ctrl-C in a compile arrives as the runtime's error."""
    return "KeyboardInterrupt" in str(error)


class Fallback:
    """Calls go to `native`. The spare is never allocated until it is needed, so it is small."""

    def __init__(
        self, native: Native, spare: Native, delegate: Delegate, model: str, may_redelegate: bool
    ) -> None:
        self.native, self._spare = native, spare
        self._delegate, self._model, self._may_redelegate = delegate, model, may_redelegate
        self._inputs = tuple(map(int, spare.InputIndices()))
        self._ends = (*self._inputs, *map(int, spare.OutputIndices()))
        self._shapes: dict[tuple[int, int], list[int]] = {}  # by subgraph and input, once resized
        self._allocated: set[int] = set()  # subgraphs
        self._invoked: set[int] = set()
        self._has_results = False  # the first subgraph's tensors follow from its present inputs
        self._is_resized, self._redelegations = False, 0

    def resize(self, index: int, shape: Any, strict: bool, subgraph: int = 0) -> None:
        self.native.ResizeInputTensor(index, shape, strict, subgraph)
        key, sizes = (subgraph, int(index)), shape.tolist()
        if self._shapes.get(key) != sizes:
            self._shapes[key], self._is_resized, self._has_results = sizes, True, False
            self._allocated.discard(subgraph)

    def allocate(self, subgraph: int) -> None:
        try:
            self.native.AllocateTensors(subgraph)
        except Exception as error:
            self._retry(error, lambda native: native.AllocateTensors(subgraph))
        self._allocated.add(max(subgraph, 0))
        if self._redelegates_often():
            with contextlib.suppress(RuntimeError):  # only the delegate can run it
                self._move("this runtime delegates it anew at each resize, which is slow")

    def invoke(self, subgraph: int) -> None:
        try:
            self.native.Invoke(subgraph)
        except Exception as error:  # shapes that follow from data are planned only now
            self._retry(error, lambda native: native.Invoke(subgraph))
        self._allocated.add(subgraph)
        self._invoked.add(subgraph)
        self._has_results = subgraph == 0

    def set_tensor(self, index: int, value: Any, subgraph: int = 0) -> None:
        if index not in self._inputs and self._is_inner(index, subgraph) and self._can_move():
            self._move(f"the program writes tensor {index}, which is not an input")
        self.native.SetTensor(index, value, subgraph)
        self._has_results = False

    def get_tensor(self, index: int, subgraph: int = 0) -> Any:
        if index not in self._ends:
            self._reveal(index, subgraph)
        return self.native.GetTensor(index, subgraph)

    def prepare_view(self, index: int, subgraph: int) -> None:
        if index in self._inputs:
            self._has_results = False  # it may be written
        else:
            self._reveal(index, subgraph)

    def address(self) -> int:
        """Native code will use this interpreter behind our back, so it has to stay."""
        self._spare = None
        return self.native.interpreter()

    def _reveal(self, index: int, subgraph: int) -> None:
        """A partition's inner tensors have no memory, but programs do read them, for embeddings."""
        if not self._is_inner(index, subgraph) or 0 not in self._allocated:
            return
        with contextlib.suppress(ValueError):
            self.native.tensor(self.native, index, 0)
            return
        if self._can_move() and (self._has_results or not self._invoked):
            cause = f"the program reads tensor {index}, which is not an output"
            self._move(cause, lambda native: self._has_results and native.Invoke(0))

    def _is_inner(self, index: int, subgraph: int) -> bool:
        if self._spare is None or subgraph or index in self._ends:
            return False
        return bool(0 <= index < self._spare.NumTensors(0))

    def _redelegates_often(self) -> bool:
        """tflite-runtime does at each resize, if it has a node to offer XNNPACK."""
        is_resized, self._is_resized = self._is_resized, False
        if not (self._may_redelegate and is_resized and self._invoked):
            return False
        self._redelegations += 1
        if self._redelegations <= _MOST_REDELEGATIONS:
            return False
        self._may_redelegate = False
        return self._can_move() and bool(self._delegate.report().declined)

    def _can_move(self) -> bool:
        """State cannot come along. Only the first subgraph shows its operators."""
        spare = self._spare
        if spare is None or self._invoked - {0}:
            return False
        names = map(spare.NodeName, range(spare.NumNodes()))
        return not (self._invoked and any(re.search(_STATEFUL, name) for name in names))

    def _retry(self, error: Exception, call: Callable[[Native], object]) -> None:
        """If the spare fails too, the fault is the program's: it gets the spare's error, and keeps
        the delegate."""
        if is_interrupt(error) or not self._can_move():
            raise error
        try:
            self._move(str(error), call)
        except Exception as own_error:
            raise own_error from None

    def _move(self, cause: str, call: Callable[[Native], object] | None = None) -> None:
        """Bring the spare to where the program is, make the call, and go on with the spare."""
        spare = self._spare
        for (subgraph, index), sizes in self._shapes.items():
            spare.ResizeInputTensor(index, np.array(sizes, np.int32), False, subgraph)
        for subgraph in self._allocated:
            spare.AllocateTensors(subgraph or -1)
        for subgraph, index in {*self._shapes, *((0, index) for index in self._inputs)}:
            if subgraph in self._allocated:
                with contextlib.suppress(ValueError):  # it is empty
                    spare.SetTensor(index, self.native.GetTensor(index, subgraph), subgraph)
        if call:
            call(spare)
        self.native, self._spare = spare, None
        warn(self._model, cause)
