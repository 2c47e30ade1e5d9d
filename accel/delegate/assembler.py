"""Assemble C functions that only call other functions and branch on the results.

A board may have neither a compiler nor LLVM, so the few instructions are encoded here. Every value
lives in the stack frame, as in unoptimized C, and each instruction has one fixed length. A test
checks the encodings against LLVM's assembler.
"""

import contextlib
import functools
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

INT, POINTER = 4, 8  # These are sizes in bytes.
# All frames have this size. It is a multiple of 16 that fits Arm's 12-bit immediates.
FRAME_BYTES = 4080
_STUB_BYTES = 16


class X86:
    """The instructions for x86-64. A distance counts from the instruction's first byte."""

    arguments = 7, 6, 2, 1, 8, 9  # These are rdi, rsi, rdx, rcx, r8 and r9.
    result, scratch = 0, 11  # These are rax and r11.
    struct_result = 7  # The address for a struct that is returned is a hidden first argument.
    frame, frame_start = 5, -FRAME_BYTES  # The frame lies below rbp.

    def enter(self) -> bytes:  # push rbp; mov rbp, rsp; sub rsp, FRAME_BYTES
        return bytes.fromhex("55 4889e5 4881ec") + struct.pack("<i", FRAME_BYTES)

    def leave(self) -> bytes:  # leave; ret
        return bytes.fromhex("c9 c3")

    def constant(self, register: int, value: int) -> bytes:  # mov register, value
        return struct.pack("<3Bi", 0x48 | register >> 3, 0xC7, 0xC0 | register & 7, value)

    def load(self, register: int, base: int, offset: int) -> bytes:  # mov register, [base + offset]
        return self._memory(0x8B, register, base, offset)

    def load_int(self, register: int, base: int, offset: int) -> bytes:  # movsxd
        return self._memory(0x63, register, base, offset)

    def store(self, register: int, base: int, offset: int) -> bytes:  # mov [base + offset], ...
        return self._memory(0x89, register, base, offset)

    def add(self, register: int, base: int, offset: int) -> bytes:  # lea register, [base + offset]
        return self._memory(0x8D, register, base, offset)

    def address(self, register: int, distance: int) -> bytes:  # lea register, [rip + ...]
        prefix, operands = 0x48 | register >> 3 << 2, (register & 7) << 3 | 5
        return struct.pack("<3Bi", prefix, 0x8D, operands, distance - 7)

    def call_scratch(self) -> bytes:
        # A variadic function reads the number of its vector arguments from al.
        return bytes.fromhex("31c0 41ffd3")  # xor eax, eax; call r11

    def branch_on_scratch(self, if_zero: bool, distance: int) -> bytes:  # test r11, r11; jz or jnz
        return bytes.fromhex("4d85db 0f") + struct.pack("<Bi", 0x85 - if_zero, distance - 9)

    def _memory(self, opcode: int, register: int, base: int, offset: int) -> bytes:
        """Encode a REX prefix, the opcode, a ModRM byte and a 32-bit displacement."""
        prefix = 0x48 | register >> 3 << 2 | base >> 3
        return struct.pack("<3Bi", prefix, opcode, 0x80 | (register & 7) << 3 | base & 7, offset)


class Arm:
    """The same instructions for AArch64."""

    arguments = 0, 1, 2, 3, 4, 5
    result, scratch = 0, 16
    struct_result = 8
    frame, frame_start = 31, 0  # The frame lies above sp.

    def enter(self) -> bytes:  # stp x29, x30, [sp, #-16]!; mov x29, sp; sub sp, sp, #FRAME_BYTES
        return _words(0xA9BF7BFD, 0x910003FD, 0xD10003FF | FRAME_BYTES << 10)

    def leave(self) -> bytes:  # mov sp, x29; ldp x29, x30, [sp], #16; ret
        return _words(0x910003BF, 0xA8C17BFD, 0xD65F03C0)

    def constant(self, register: int, value: int) -> bytes:  # mov register, #value
        return _words(0xD2800000 | value << 5 | register)

    def load(self, register: int, base: int, offset: int) -> bytes:  # ldr register, [base, #offset]
        return _words(0xF9400000 | offset // POINTER << 10 | base << 5 | register)

    def load_int(self, register: int, base: int, offset: int) -> bytes:  # ldrsw
        return _words(0xB9800000 | offset // INT << 10 | base << 5 | register)

    def store(self, register: int, base: int, offset: int) -> bytes:  # str
        return _words(0xF9000000 | offset // POINTER << 10 | base << 5 | register)

    def add(self, register: int, base: int, offset: int) -> bytes:  # add register, base, #offset
        return _words(0x91000000 | offset << 10 | base << 5 | register)

    def address(self, register: int, distance: int) -> bytes:  # adr
        return _words(0x10000000 | distance % 4 << 29 | (distance >> 2) % 2**19 << 5 | register)

    def call_scratch(self) -> bytes:  # blr x16
        return _words(0xD63F0200)

    def branch_on_scratch(self, if_zero: bool, distance: int) -> bytes:  # cbz or cbnz x16
        return _words((0xB4000010 if if_zero else 0xB5000010) | (distance >> 2) % 2**19 << 5)


def _words(*words: int) -> bytes:
    return struct.pack(f"<{len(words)}I", *words)


INSTRUCTIONS: dict[str, X86 | Arm] = {"x86_64": X86(), "aarch64": Arm()}


class Address(NamedTuple):
    """The address of a place in the frame."""

    offset: int


class Local(NamedTuple):
    """A variable in the frame. One that is larger than a pointer is a struct or an array."""

    offset: int
    size: int

    @property
    def address(self) -> Address:
        return Address(self.offset)

    def field(self, offset: int, size: int = POINTER) -> "Local":
        return Local(self.offset + offset, size)


class Label:
    """A place, as an offset from the start of the code."""

    def __init__(self, offset: int = 0) -> None:
        self.offset = offset


# An int is below 2**16. Bytes stand for the address of a constant copy that ends in a zero.
Operand = int | bytes | Local | Address | Label


class Assembler:
    """Records functions, one statement at a time."""

    def __init__(self, architecture: str) -> None:
        self._cpu = INSTRUCTIONS[architecture]
        self._code = bytearray()
        self._frame_used = 0
        self._imports: dict[str, Label] = {}
        self._constants: dict[bytes, Label] = {}
        # These instructions are encoded again at the end, when their labels have been placed.
        self._references: list[tuple[int, Callable[[int], bytes], Label]] = []
        self.exports: dict[str, range] = {}

    @contextlib.contextmanager
    def function(self, name: str, parameter_count: int) -> Iterator[list[Local]]:
        """Record an exported function, and yield its parameters. By default it returns NULL."""
        start, self._frame_used = len(self._code), 0
        self._code += self._cpu.enter()
        yield [self._store(r, self.local()) for r in self._cpu.arguments[:parameter_count]]
        self.return_(0)
        self.exports[name] = range(start, len(self._code))

    def local(self, size: int = POINTER) -> Local:
        """Return a new variable, which is not initialized."""
        variable = Local(self._frame_used, size)
        self._frame_used += size + -size % POINTER
        assert self._frame_used <= FRAME_BYTES
        return variable

    def assign(self, variable: Local, value: Operand) -> Local:
        self._load(self._cpu.scratch, value)
        return self._store(self._cpu.scratch, variable)

    def dereference(self, pointer: Local) -> Local:
        scratch = self._cpu.scratch
        self._load(scratch, pointer)
        self._code += self._cpu.load(scratch, scratch, 0)
        return self._store(scratch, self.local())

    def call(self, function: str | Local, *arguments: Operand, returns: int = POINTER) -> Local:
        """Call a function of the C library by name, or any other by its address.

        `returns` is the result's size. A struct must exceed 16 bytes, so that it comes in memory.
        """
        result, is_struct = self.local(returns), returns > POINTER
        registers = [*self._cpu.arguments]
        if is_struct:
            self._load(self._cpu.struct_result, result.address)
            registers = [r for r in registers if r != self._cpu.struct_result]
        for register, argument in zip(registers[: len(arguments)], arguments, strict=True):
            self._load(register, argument)
        if isinstance(function, str):
            self._load(self._cpu.scratch, self._imports.setdefault(function, Label()))
        else:
            self._load(self._cpu.scratch, function)
        self._code += self._cpu.call_scratch()
        return result if is_struct else self._store(self._cpu.result, result)

    def return_(self, value: Operand) -> None:
        self._load(self._cpu.result, value)
        self._code += self._cpu.leave()

    @contextlib.contextmanager
    def block(self) -> Iterator[Label]:
        """Yield the label of the block's end, which `go_to` leaves the block by."""
        end = Label()
        yield end
        end.offset = len(self._code)

    def go_to(self, label: Label) -> None:
        self._branch(0, True, label)

    @contextlib.contextmanager
    def when(self, condition: Local) -> Iterator[None]:
        with self.block() as end:
            self._branch(condition, True, end)
            yield

    @contextlib.contextmanager
    def unless(self, condition: Local) -> Iterator[None]:
        with self.block() as end:
            self._branch(condition, False, end)
            yield

    def finish(self) -> tuple[dict[str, int], bytes]:
        """Return the offset of a blank stub for each imported function, and the code."""
        stubs = [(bytes(_STUB_BYTES), label) for label in self._imports.values()]
        constants = [(content + b"\0", label) for content, label in self._constants.items()]
        for content, label in stubs + constants:
            self._code += bytes(-len(self._code) % POINTER)
            label.offset = len(self._code)
            self._code += content
        for place, encode, label in self._references:
            instruction = encode(label.offset - place)
            self._code[place : place + len(instruction)] = instruction
        return {name: label.offset for name, label in self._imports.items()}, bytes(self._code)

    def _branch(self, condition: Operand, if_zero: bool, label: Label) -> None:
        self._load(self._cpu.scratch, condition)
        self._refer(functools.partial(self._cpu.branch_on_scratch, if_zero), label)

    def _load(self, register: int, value: Operand) -> None:
        cpu = self._cpu
        if isinstance(value, bytes):
            value = self._constants.setdefault(value, Label())
        if isinstance(value, int):
            self._code += cpu.constant(register, value)
        elif isinstance(value, Label):
            self._refer(functools.partial(cpu.address, register), value)
        elif isinstance(value, Address):
            self._code += cpu.add(register, cpu.frame, cpu.frame_start + value.offset)
        else:
            load = {INT: cpu.load_int, POINTER: cpu.load}[value.size]
            self._code += load(register, cpu.frame, cpu.frame_start + value.offset)

    def _store(self, register: int, variable: Local) -> Local:
        cpu = self._cpu
        self._code += cpu.store(register, cpu.frame, cpu.frame_start + variable.offset)
        return variable

    def _refer(self, encode: Callable[[int], bytes], label: Label) -> None:
        self._references.append((len(self._code), encode, label))
        self._code += encode(0)
