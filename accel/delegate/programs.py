"""The programs that a partition keeps, and how native code finds the one for some input shapes.

The first and the latest few form a linked list, which `prepare` tries in order. A hash table has
the program for each set of shapes that has come, and so also finds the others. It counts the runs
at those shapes too, which shows the ones that recur.
"""

from __future__ import annotations

import array
import ctypes
import itertools
from collections.abc import Iterator

from ..graph.plan.claim import NodeSubset, PartitionIO
from ..ops.core.buffers import Array, address_of, allocate
from ..runtime import structs
from ..runtime.linker import Program

# These limits are estimates.
_LISTED = 32  # For shapes that have not come before, `prepare` tries this many programs.
_MAX_PROGRAMS = 512
_MAX_UNLISTED_BYTES = 64 << 20  # The programs beyond the first `_LISTED` may take this much.
_BYTES_PER_WORD = 24  # A word of code lies in a plan, in its joined copy and in an array.


class Programs:
    """A partition's slot and programs.

    After `first_due` runs at one set of shapes, native code asks for a better plan.
    """

    # These are not globals, since `make_idle` may run while Python shuts down.
    _NO_BYTES = allocate(0)
    _MAX_IDLE_BYTES = 1 << 20

    def __init__(
        self, subset: NodeSubset, io: PartitionIO, first_due: int, prepare: int, ask: int
    ) -> None:
        outputs = [index for index in io.outputs if index in subset.outputs]
        self._indices = array.array("q", [*io.value_inputs, *outputs])
        self.slot = slot = structs.records(structs.SLOT)
        self.address = address_of(slot)
        slot["tensors"], _ = self._indices.buffer_info()
        slot["value_input_count"], slot["output_count"] = len(io.value_inputs), len(outputs)
        slot["first_due"], slot["prepare"], slot["ask"] = first_due, prepare, ask
        self._new_slot = slot.tobytes()
        self._by_address: dict[int, Program] = {}  # The oldest comes first.
        self._unlisted_bytes: dict[int, int] = {}
        self._shapes: Array | None = None  # One program of fixed sizes needs no table.
        self.saved = self._NO_BYTES  # A run may copy its inputs and state here first.

    def __iter__(self) -> Iterator[Program]:
        return iter(self._by_address.values())

    def at(self, address: int) -> Program | None:
        return self._by_address.get(address)

    @property
    def latest(self) -> Program | None:
        return next(reversed(self._by_address.values()), None)

    @property
    def has_one_fixed(self) -> bool:
        """Whether there is just one program, and its sizes are fixed."""
        return len(self._by_address) == 1 and self._shapes is None

    @property
    def is_full(self) -> bool:
        """Whether another program would take the place of the oldest."""
        nbytes = sum(self._unlisted_bytes.values())
        return len(self._by_address) >= _MAX_PROGRAMS or nbytes > _MAX_UNLISTED_BYTES

    @property
    def present_shapes(self) -> Array | None:
        """The table's SHAPES record for the present inputs."""
        if self._shapes is None or not (address := self.slot["shapes"].item()):
            return None
        index = (address - self._shapes.ctypes.data) // structs.SHAPES.itemsize
        return self._shapes[index : index + 1]

    def add(self, program: Program) -> None:
        """Keep a program, as the one for the present shapes. The slot's program stays too."""
        if self._shapes is None and (self.latest or program.plan.has_variables):
            self._make_table()
        if latest := self.latest:
            self._make_room()
            if len(self._by_address) >= _LISTED:
                self._unlisted_bytes[program.address] = _own_bytes(program, beside=latest)
        self._by_address[program.address] = program
        first, *others = self  # The first came before the table, so only the list finds it.
        listed = [first, *others[1 - _LISTED :]]
        for earlier, later in itertools.pairwise(listed):
            earlier.record["next"] = later.address
        self.slot["programs"] = listed[0].address
        if (shapes := self.present_shapes) is not None:
            shapes["program"], shapes["is_kept"] = program.address, 1

    def restart(self) -> Program:
        """Forget every run of the only program, and return it."""
        (program,) = self._by_address.values()
        ctypes.memmove(self.address, self._new_slot, len(self._new_slot))
        self.slot["programs"], program.record["has_run"] = program.address, 0
        if self.saved.size:
            self._point_to_saved()
        return program

    def resize_saved(self, nbytes: int) -> None:
        """Replace the room for a saved run, and forget the run that it held."""
        self.saved, self.slot["saved_by"] = allocate(nbytes) if nbytes else self._NO_BYTES, 0
        self._point_to_saved()

    def make_idle(self) -> None:
        """Free the room for a saved run if it is large. Only `restart` may follow."""
        if self.saved.size > self._MAX_IDLE_BYTES:
            self.saved = self._NO_BYTES

    def clear(self) -> None:
        self.slot["ready"] = self.slot["programs"] = self.slot["program"] = 0
        self.slot["table"] = self.slot["shapes"] = 0
        self._by_address, self._unlisted_bytes, self._shapes = {}, {}, None

    def _point_to_saved(self) -> None:
        self.slot["saved"], self.slot["saved_bytes"] = address_of(self.saved), self.saved.size

    def _make_table(self) -> None:
        """Make the table, and enter the present shapes as `prepare` would have."""
        slot, self._shapes = self.slot, structs.records(structs.SHAPES, structs.TABLE_LENGTH)
        slot["table"] = self._shapes.ctypes.data
        if self.latest:  # Without a program `prepare` had no hash, and it enters them afterwards.
            entry = self._shapes[slot["hash"].item() % structs.TABLE_LENGTH :][:1]
            entry["hash"], entry["due"] = slot["hash"], slot["first_due"]
            slot["shapes"] = entry.ctypes.data

    def _make_room(self) -> None:
        """Drop the oldest programs, but never the slot's, which may be in the middle of a run."""
        assert self._shapes is not None
        for address in [*self._by_address]:
            if not self.is_full:
                return
            if address != self.slot["program"].item():
                served = self._shapes["program"] == address
                for field in ("program", "runs", "is_kept"):
                    self._shapes[field][served] = 0
                self._unlisted_bytes.pop(address, None)
                del self._by_address[address]


def _own_bytes(program: Program, beside: Program) -> int:
    """Estimate a program's memory, without the weights that it shares with another."""
    plan = program.plan
    shared = {values.ctypes.data for values, _ in beside.plan.constants}
    own = (values.nbytes for values, _ in plan.constants if values.ctypes.data not in shared)
    return sum(own) + _BYTES_PER_WORD * (len(plan.code) + len(plan.registers))
