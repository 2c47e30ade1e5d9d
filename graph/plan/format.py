"""A plan: how to run a partition on a range of shapes, as plain data with no address in it.

It is a program for a small machine of 64-bit registers. Operands that are not negative number the
shared registers. The others are the running thread's own, which lie below its scratch memory.
An instruction is five int32s, `opcode result first second third`, unless it is a call.
"""

from __future__ import annotations

import enum
from collections.abc import Hashable
from typing import Any, NamedTuple

from ...ops.compute.call import Variant
from ...ops.core.buffers import Array


class Opcode(enum.IntEnum):
    CALL = 0  # `opcode length kernel operands...`; fails if the kernel does
    MULTIPLY_ADD = enum.auto()
    DIVIDE = enum.auto()  # these five are those of `algebra.Operation`
    MINIMUM = enum.auto()
    MAXIMUM = enum.auto()
    BIT_LENGTH = enum.auto()
    POWER_OF_TWO = enum.auto()
    LOAD = enum.auto()  # the int32 at the address `first` + `second`
    SKIP = enum.auto()  # if `first` is negative, moves on by `result` int32s
    REPEAT = enum.auto()  # adds 1 to `first`, and if it is below `second` moves by `result` int32s
    GUARD = enum.auto()  # fails if `first` is below `second`
    RETURN = enum.auto()


INSTRUCTION_LENGTH = 5
# Registers with a fixed meaning: two addresses that are shared, and five of a thread's own.
ARENA_BASE, REGISTERS_BASE = 0, 1
SCRATCH_BASE, FIRST_EDGE, EDGES = -1, -5, 4


class Binding(NamedTuple):
    """A tensor of the runtime's. Its dimensions, and then its values, are in a row of registers."""

    tensor: int
    base: int
    nbytes: int
    first: int
    rank: int
    value_count: int  # 0 unless the values decide some shape
    itemsize: int


class Branch(NamedTuple):
    """If a register is negative after a stage, the next to run is another than the following."""

    register: int
    stage: int


class Stage(NamedTuple):
    """Tasks that may run at once. The next stage starts when all of them are done."""

    start: int  # in the code
    first_task: int  # two registers
    task_count: int
    failure: str  # what it means if a kernel fails
    is_serial: bool  # whether it is one task for any shapes
    branch: Branch | None = None


class Register(NamedTuple):
    number: int


class Summary(NamedTuple):
    """What reports say about a stage, or about all those of a loop."""

    stages: range
    nodes: tuple[int, ...]
    kind: str
    kernels: tuple[str, ...]
    input_shapes: tuple[tuple[int | Register, ...], ...]
    output_shape: tuple[int | Register, ...]
    macs: int | Register


class Plan:
    """The code starts with the sizing: given the inputs' dimensions, it fills the shared registers,
    or fails if the plan does not hold. They start as for the shapes that the plan was made on."""

    def __init__(self) -> None:
        self.code: list[int] = []
        self.registers: list[int] = [0, 0]
        self.inputs: list[Binding] = []
        self.outputs: list[Binding] = []
        self.stages: list[Stage] = []
        self.summaries: list[Summary] = []
        self.tasks: list[tuple[int, ...]] = []  # the EDGES of each
        self.own_bytes = 0  # that a thread's own registers take
        self.arena_bytes = 0  # two registers
        self.thread_bytes = 0
        # What the linker must put the address of into a register.
        self.kernels: dict[Variant, int] = {}  # once stored, by their keys
        self.constants: list[tuple[Array, int]] = []
        self.persistent: dict[tuple[Hashable, int], int] = {}  # by name and bytes

    def changed(self, **fields: Any) -> Plan:
        vars(other := Plan()).update(vars(self), **fields)
        return other

    @property
    def is_parallel(self) -> bool:
        return not all(stage.is_serial for stage in self.stages)

    def with_serial_stages_joined(self) -> Plan:
        """Each runs on into the next, which is quicker, but cannot be timed apart."""
        code = self.code[: self.stages[0].start] if self.stages else self.code
        stages: list[Stage] = []
        numbers = []  # of each stage among the joined ones
        stops = [*(stage.start for stage in self.stages[1:]), len(self.code)]
        targets = {stage.branch.stage for stage in self.stages if stage.branch}
        for number, (stage, stop) in enumerate(zip(self.stages, stops)):
            last = stages[-1] if stages and stage.is_serial and number not in targets else None
            if last and last.is_serial and not (last.failure or last.branch):
                code.pop()  # the RETURN
                if stage.failure or stage.branch:
                    stages[-1] = last._replace(failure=stage.failure, branch=stage.branch)
            else:
                stages.append(Stage(len(code), *stage[1:]))
            numbers.append(len(stages) - 1)
            code += self.code[stage.start : stop]
        numbers.append(len(stages))
        for number, stage in enumerate(stages):
            if branch := stage.branch:
                stages[number] = stage._replace(branch=branch._replace(stage=numbers[branch.stage]))
        return self.changed(code=code, stages=stages)
