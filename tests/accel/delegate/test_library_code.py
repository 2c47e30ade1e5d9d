"""Check the machine code that the source holds as numbers against LLVM's assembler."""

import platform
import shutil
import subprocess

import llvmlite.binding as llvm
import pytest

from tflite_accel.delegate import library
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


def test_the_library_s_functions_match_their_assembly(architecture):
    lines = []
    for offset, instructions in library._CODE[architecture].items():
        lines += [f".org {offset}", *(assembly for _, assembly in instructions)]
    lines += [f".org {library._NAME}", "capsule_name:"]
    lines += [f".byte {byte}" for byte in b"tflite_accel.plugin.create\0"]
    for name, offset in library._STUBS.items():
        lines += [f".org {offset}", f"{name}:"]
    assert assemble(architecture, [*lines, f".org {library._END}"]) == library._code(architecture)


@pytest.mark.parametrize(("place", "slot"), [(0x11080, 0x120), (0x23FF0, 0x1FF8), (0x10, 0x5008)])
def test_a_stub_jumps_through_its_slot(architecture, place, slot):
    if architecture == "x86_64":
        lines = [f"jmp qword ptr [rip + {slot - (place + 6)}]"]  # The instruction takes 6 bytes.
    else:
        page_distance = (slot // 4096 - place // 4096) * 4096
        lines = [f"adrp x16, #{page_distance}", f"ldr x16, [x16, #{slot % 4096}]", "br x16"]
    lines.append("stub_end:")  # The object must have a symbol table.
    assert assemble(architecture, lines) == linking.stub(architecture, place, slot)
