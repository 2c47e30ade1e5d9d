"""Move a running program from the interpreter with the delegate to a spare one without it.

A `Fallback` records the program's resizes and allocations, so that it can replay them on the spare.
It also serves reads of inner tensors, which are those that are neither inputs nor outputs.
Subgraphs go by number, and 0 is the primary one.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from ..delegate import inner_tensors
from ..delegate.api import Delegate
from ..delegate.partition import Partition
from ..ops.core.buffers import Array
from ..ops.core.errors import Unsupported
from ..system.interrupts import Interrupted, is_interrupt
from . import outcomes
from .subgraphs import Subgraphs

HOST = "Interpreter"
Native = Any  # This is the runtime's InterpreterWrapper.

# A run saves its inputs and state, so that it can be repeated for an inner tensor. Most programs
# that read one do so at once. After the first runs, a model with no state saves nothing, since it
# can simply be run again, and one with state saves only what is cheap to copy.
_FIRST_RUNS = 3  # This and the two limits on the bytes to save are estimates.
_FIRST_RUNS_BYTES = 64 << 20
_CHEAP_BYTES = 2 << 20
_ANY_BYTES = 2**63 - 1
_MAX_REDELEGATIONS = 3  # This is enough for a warm-up on another shape.


class Fallback:
    """Passes calls to `native`, and switches to the spare interpreter if the delegate fails.

    `make_spare` returns the same interpreter without the delegate, as it was constructed.
    """

    def __init__(
        self,
        native: Native,
        make_spare: Callable[[], Native],
        delegate: Delegate,
        model: str,
        may_redelegate: bool,
    ) -> None:
        """Apply the delegate to `native`."""
        self._inputs = (*native.InputIndices().tolist(),)
        self._inputs_and_outputs = (*self._inputs, *native.OutputIndices().tolist())
        self._tensor_count: int = native.NumTensors(0)
        self._subgraphs = Subgraphs(delegate._state)
        policy = self._subgraphs.policy
        policy.save_limit = _FIRST_RUNS_BYTES
        native.ModifyGraphWithDelegate(delegate._get_native_delegate_pointer())
        # The spare is quicker than nodes that a partition hands back, so that is a last resort.
        self._may_hand_back = policy.hands_back
        policy.hands_back = False

        self.native = native
        # It becomes None once we have moved, or have given up moving.
        self._make_spare: Callable[[], Native] | None = make_spare
        self._has_moved = False
        self._delegate = delegate
        self._model = model  # This is the model's name in warnings.

        # These are the shapes of the inputs that were resized, by subgraph and tensor.
        self._shapes: dict[tuple[int, int], list[int]] = {}
        self._allocated: set[int] = set()  # These subgraphs have their tensors allocated.
        self._ever_invoked: set[int] = set()  # These have been invoked at some time.
        self._ran_since_resize: set[int] = set()
        self._current: int | None = None  # This one was invoked last, and no input was set since.
        self._runs = 0

        # These serve `_redelegates_often`.
        self._may_redelegate = may_redelegate
        self._is_resized = False
        self._redelegations = 0

    def resize(self, index: int, shape: Any, strict: bool, subgraph: int = 0) -> None:
        self.native.ResizeInputTensor(index, shape, strict, subgraph)
        key, sizes = (subgraph, int(index)), shape.tolist()
        if self._shapes.get(key) != sizes:
            self._shapes[key] = sizes
            self._is_resized = True
            self._current = None
            self._allocated.discard(subgraph)
            self._ran_since_resize.discard(subgraph)

    def allocate(self, subgraph: int) -> None:
        """Allocate a subgraph's tensors. `allocate_tensors` passes -1 for the primary subgraph."""
        try:
            self._allocate_natively(subgraph)
        except Exception as error:
            self._retry(error, lambda native: native.AllocateTensors(subgraph))
        self._allocated.add(max(subgraph, 0))
        if self._redelegates_often():
            with contextlib.suppress(RuntimeError):  # Perhaps only the delegate can run the model.
                self._move("this runtime delegates it anew at each resize, which is slow")

    def invoke(self, subgraph: int) -> None:
        if self._runs == _FIRST_RUNS and self._subgraphs.policy.save_limit == _FIRST_RUNS_BYTES:
            self._subgraphs.save_runs(_CHEAP_BYTES if self._subgraphs.has_state else 0)
        try:
            self.native.Invoke(subgraph)
        except Exception as error:  # Shapes that follow from data are planned only now.
            self._retry(error, lambda native: native.Invoke(subgraph))
        self._current = subgraph
        self._runs += 1
        if subgraph not in self._ran_since_resize:
            for subgraphs in (self._allocated, self._ever_invoked, self._ran_since_resize):
                subgraphs.add(subgraph)
            if not self._can_move():
                self._subgraphs.policy.hands_back = self._may_hand_back

    def set_tensor(self, index: int, value: Any, subgraph: int = 0) -> None:
        if index not in self._inputs and self._is_inner(index, subgraph) and self._can_move():
            self._move(f"the program writes tensor {index}, which is not an input")
        self.native.SetTensor(index, value, subgraph)
        self._current = None

    def get_tensor(self, index: int, subgraph: int = 0) -> Any:
        if self._may_be_inner(index, subgraph):
            value = self._reveal(index, subgraph)
            if value is not None:
                return value[()]  # Like the runtime, this gives a scalar for an array of rank 0.
        return self.native.GetTensor(index, subgraph)

    def prepare_view(self, index: int, subgraph: int) -> Array | None:
        """Return an array to take a view's place, if the runtime's memory will not do."""
        if subgraph != 0 or index in self._inputs:
            self._current = None  # The program may write through the view.
        return self._reveal(index, subgraph) if self._may_be_inner(index, subgraph) else None

    def address(self) -> int:
        """Return the native interpreter's address. C code may use it, so we can no longer move."""
        self._make_spare = None
        self._subgraphs.policy.hands_back = self._may_hand_back
        return self.native.interpreter()

    def _allocate_natively(self, subgraph: int) -> None:
        """Allocate tensors, and try again after a failure with no message.

        If a resize makes a tensor dynamic, tflite-runtime cannot apply XNNPACK again. It fails
        once in that way, and then does without.
        """
        try:
            self.native.AllocateTensors(subgraph)
        except RuntimeError as error:
            if str(error) or self._has_moved:
                raise
            self.native.AllocateTensors(subgraph)

    def _reveal(self, index: int, subgraph: int) -> Array | None:
        """Return an inner tensor's value, or None if the runtime's own tensor is the one to read.

        A partition's inner tensors have no memory, but programs do read them, for embeddings.
        """
        is_delegated = not self._has_moved and subgraph in self._allocated
        partition = self._subgraphs.partition_of(subgraph, index) if is_delegated else None
        if not partition or inner_tensors.is_readable(partition, index):
            return None
        try:
            return self._compute(partition, index, subgraph)
        except Interrupted as interrupt:
            raise interrupt.__cause__ or interrupt from None
        except (Unsupported, RuntimeError, LookupError) as error:  # There may be no compiler.
            # The spare has the value only if it can repeat the latest run, or there was none.
            must_repeat = self._current == 0
            if subgraph == 0 and self._can_move() and (must_repeat or not self._ever_invoked):
                cause = f"the program reads tensor {index}, which cannot be kept: {error}"
                self._move(cause, (lambda native: native.Invoke(0)) if must_repeat else None)
        return None

    def _compute(self, partition: Partition, index: int, subgraph: int) -> Array | None:
        """Have later runs keep an inner tensor, and return its value in the latest run.

        The value comes from the partition's saved inputs, or else from invoking the subgraph again.
        """
        inner_tensors.keep(partition, index)
        saved = partition.saved_run()
        if saved or subgraph not in self._ran_since_resize:
            return inner_tensors.fill(partition, index, saved)
        if index in partition.subset.outputs:  # Later nodes reuse its memory, so save every run.
            self._subgraphs.save_runs(_ANY_BYTES)
        if self._subgraphs.has_state or self._current != subgraph:
            raise ValueError(
                f"tflite-accel: tensor {index} was not kept in the latest run, which cannot be "
                "repeated. It can be read after the next invoke()."
            )
        self.native.Invoke(subgraph)
        saved = partition.saved_run()
        return inner_tensors.fill(partition, index, saved) if saved else None

    def _may_be_inner(self, index: int, subgraph: int) -> bool:
        """Whether a tensor may be an inner one. We list only subgraph 0's inputs and outputs."""
        return subgraph != 0 or index not in self._inputs_and_outputs

    def _is_inner(self, index: int, subgraph: int) -> bool:
        """Whether there is a spare, and this is an inner tensor of its primary subgraph."""
        if self._make_spare is None or subgraph != 0 or index in self._inputs_and_outputs:
            return False
        return bool(0 <= index < self._tensor_count)

    def _redelegates_often(self) -> bool:
        """Count an allocation, and return True, once, if the runtime keeps delegating anew.

        tflite-runtime does so at each resize, if it has a node to offer XNNPACK.
        """
        is_resized, self._is_resized = self._is_resized, False
        # With several subgraphs the spare is no way out, since tflite-runtime's XNNPACK keeps stale
        # shapes in the branches and bodies that a subgraph calls.
        if not (
            self._may_redelegate and is_resized and self._ever_invoked and len(self._subgraphs) == 1
        ):
            return False
        self._redelegations += 1
        if self._redelegations <= _MAX_REDELEGATIONS:
            return False
        self._may_redelegate = False
        return self._can_move() and bool(self._delegate.report().declined)

    def _can_move(self) -> bool:
        """Whether the spare can take over.

        It cannot once a run has changed the state, which cannot be copied, or once any subgraph but
        the primary one has run. The model's file must be unchanged, since the spare reads that only
        when it is allocated.
        """
        if (
            self._make_spare is None
            or self._ever_invoked - {0}
            or not self._subgraphs.is_file_unchanged
        ):
            return False
        return not (self._ever_invoked and self._subgraphs.has_state)

    def _retry(self, error: Exception, call: Callable[[Native], object]) -> None:
        """Repeat a failed call on the spare, or else with partitions that may be handed back.

        If the spare fails too, the fault is the program's: it gets the spare's error, and keeps
        the delegate.
        """
        policy = self._subgraphs.policy
        can_move = self._can_move()
        can_hand_back = self._may_hand_back and not policy.hands_back
        if is_interrupt(error) or not (can_move or can_hand_back):
            raise error
        if not can_move:  # The model's file has changed.
            policy.hands_back = True
            call(self.native)
            return
        try:
            self._move(str(error), call)
        except Exception as spare_error:
            raise spare_error from None

    def _move(self, cause: str, call: Callable[[Native], object] | None = None) -> None:
        """Bring the spare to where the program is, make the call, and go on with the spare."""
        assert self._make_spare
        spare = self._make_spare()
        for (subgraph, index), sizes in self._shapes.items():
            is_strict = False
            spare.ResizeInputTensor(index, np.array(sizes, np.int32), is_strict, subgraph)
        for subgraph in self._allocated:
            # -1 allocates subgraph 0 as `allocate_tensors` does, which first applies XNNPACK.
            spare.AllocateTensors(subgraph or -1)
        for subgraph, index in {*self._shapes, *((0, index) for index in self._inputs)}:
            if subgraph in self._allocated:
                with contextlib.suppress(ValueError):  # The tensor is empty.
                    spare.SetTensor(index, self.native.GetTensor(index, subgraph), subgraph)
        if call:
            call(spare)
        self.native = spare
        self._make_spare = None
        self._has_moved = True
        outcomes.failed(HOST, self._model, cause)
