"""Check the machine code that the source holds as numbers against LLVM's assembler."""

import platform
import shutil
import subprocess

import llvmlite.binding as llvm
import pytest

from tflite_accel.delegate.assembler import FRAME_BYTES, INSTRUCTIONS
from tflite_accel.ops.codegen import linking, objects

pytestmark = pytest.mark.parametrize("architecture", ["x86_64", "aarch64"])


def assemble(architecture, lines):
    """Return the machine code. Every symbol must be a label in `lines`."""
    triple = f"{architecture}-unknown-linux-gnu"
    lines = [".intel_syntax noprefix", *lines] if architecture == "x86_64" else lines
    if architecture == platform.machine():  # llvmlite has an assembler for its own CPU only.
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.initialize_native_asmparser()
        text = "".join(f'module asm "{line}"\n' for line in lines)
        module = llvm.parse_assembly(f'target triple = "{triple}"\n{text}')
        code = llvm.Target.from_triple(triple).create_target_machine().emit_object(module)
    elif shutil.which("llvm-mc"):
        command = ["llvm-mc", f"-triple={triple}", "-filetype=obj"]
        code = subprocess.check_output(command, input="\n".join([*lines, ""]).encode())
    else:
        pytest.skip("another CPU's code needs llvm-mc; `make test-arm` checks Arm's without it")
    assert not list(objects.relocations(code))
    return b"".join(content for _, _, content in objects.loaded_sections(code))


def x86_instructions(cpu):
    """Yield each instruction's bytes and assembly. LLVM would shorten smaller displacements."""
    names = {0: "rax", 1: "rcx", 2: "rdx", 5: "rbp", 6: "rsi", 7: "rdi", 8: "r8", 9: "r9"}
    names[11] = "r11"
    assert [names[r] for r in cpu.arguments] == ["rdi", "rsi", "rdx", "rcx", "r8", "r9"]
    yield cpu.enter(), f"push rbp; mov rbp, rsp; sub rsp, {FRAME_BYTES}"
    yield cpu.leave(), "leave; ret"
    yield cpu.call_scratch(), "xor eax, eax; call r11"
    for if_zero, jump in (True, "jz"), (False, "jnz"):
        branch = cpu.branch_on_scratch(if_zero, 900).ljust(900, b"\0")
        yield branch, f"test r11, r11; {jump} after_{jump}; .skip {900 - 9}; after_{jump}:"
    for register, name in names.items():
        yield cpu.constant(register, 0xFEDC), f"mov {name}, 0xFEDC"
        for distance in 5001, -70000:
            yield cpu.address(register, distance), f"lea {name}, [rip + {distance - 7}]"
        for base in cpu.frame, cpu.scratch:
            operands, place = (register, base, -FRAME_BYTES), f"[{names[base]} - {FRAME_BYTES}]"
            yield cpu.load(*operands), f"mov {name}, {place}"
            yield cpu.load_int(*operands), f"movsxd {name}, dword ptr {place}"
            yield cpu.store(*operands), f"mov {place}, {name}"
            yield cpu.add(*operands), f"lea {name}, {place}"


def arm_instructions(cpu):
    yield cpu.enter(), f"stp x29, x30, [sp, #-16]!; mov x29, sp; sub sp, sp, #{FRAME_BYTES}"
    yield cpu.leave(), "mov sp, x29; ldp x29, x30, [sp], #16; ret"
    yield cpu.call_scratch(), "blr x16"
    for if_zero, jump in (True, "cbz"), (False, "cbnz"):
        yield cpu.branch_on_scratch(if_zero, 900), f"{jump} x16, #900"
    for register in *cpu.arguments, cpu.struct_result, cpu.scratch:
        yield cpu.constant(register, 0xFEDC), f"mov x{register}, #0xFEDC"
        for distance in 5001, -70002:
            yield cpu.address(register, distance), f"adr x{register}, #{distance}"
        for base, name in (cpu.frame, "sp"), (cpu.scratch, "x16"):
            operands, place = (register, base, FRAME_BYTES - 8), f"{name}, #{FRAME_BYTES - 8}"
            yield cpu.load(*operands), f"ldr x{register}, [{place}]"
            yield cpu.load_int(*operands), f"ldrsw x{register}, [{place}]"
            yield cpu.store(*operands), f"str x{register}, [{place}]"
            yield cpu.add(*operands), f"add x{register}, {place}"


def test_the_instructions_match_their_assembly(architecture):
    instructions = x86_instructions if architecture == "x86_64" else arm_instructions
    encodings, lines = zip(*instructions(INSTRUCTIONS[architecture]))
    assert assemble(architecture, [*lines, "code_end:"]) == b"".join(encodings)


@pytest.mark.parametrize(("place", "slot"), [(0x11080, 0x120), (0x23FF0, 0x1FF8), (0x10, 0x5008)])
def test_a_stub_jumps_through_its_slot(architecture, place, slot):
    if architecture == "x86_64":
        lines = [f"jmp qword ptr [rip + {slot - (place + 6)}]"]  # The instruction takes 6 bytes.
    else:
        page_distance = (slot // 4096 - place // 4096) * 4096
        lines = [f"adrp x16, #{page_distance}", f"ldr x16, [x16, #{slot % 4096}]", "br x16"]
    lines.append("stub_end:")  # The object must have a symbol table.
    assert assemble(architecture, lines) == linking.stub(architecture, place, slot)
