"""Test the object code: its atomics, the Cortex-A53 errata, and that it calls no library."""

import llvmlite.binding as llvm
import numpy as np
import pytest

from tflite_accel.ops.codegen import compiler, linking, objects
from tflite_accel.ops.compute.call import c_function
from tflite_accel.ops.target.tiers import TIERS
from tflite_accel.runtime.structs import InvokeCall

pytestmark = pytest.mark.native

NOP = 0xD503201F
ARM = {tier.name: tier for tier in TIERS if tier.architecture == "aarch64"}


@pytest.fixture
def compile_ir(monkeypatch):
    def compile_text(text, tier):
        monkeypatch.setattr(compiler, "_optimized", lambda *_: llvm.parse_assembly(text))
        return compiler.compile_object(c_function(InvokeCall, tier), "kernel")

    return compile_text


@pytest.mark.parametrize("name", ARM)
def test_tiers_that_always_have_lse_use_it(name):
    text = compiler.compile_assembly(c_function(InvokeCall, ARM[name]))
    assert ("ldaxr" in text) == (name in ("neon", "portable")) == ("swpal" not in text)


@pytest.mark.parametrize("name", ARM)
def test_a_multiply_add_never_follows_a_load_on_the_cortex_a53(compile_ir, name):
    """This is the workaround for erratum 835769."""
    text = """define i64 @kernel(i64 %a, i64 %b, ptr %c) {
        %addend = load i64, ptr %c
        %product = mul i64 %a, %b
        %sum = add i64 %product, %addend
        ret i64 %sum
    }"""
    (words,) = objects.instructions(compile_ir(text, ARM[name]))
    assert (NOP in words) == (name in ("neon", "portable"))


@pytest.mark.parametrize("offset", [0xFF8, 0xFFC])
def test_no_adrp_ends_a_page_on_the_cortex_a53(compile_ir, offset):
    """This is the workaround for erratum 843419."""

    def place_adrp(stores, name):
        filler = "store volatile i64 0, ptr %a\n" * stores
        text = f"""@table = internal constant i64 1\ndefine ptr @kernel(ptr %a) {{
            {filler} %ignored = call i32 @sched_yield()
            ret ptr @table
        }}\ndeclare i32 @sched_yield()"""
        code = compile_ir(text, ARM[name])
        (words,) = objects.instructions(code)
        return 4 * np.flatnonzero(words >> 24 & 0x9F == 0x90).item(), code

    stores = 1 + (offset - place_adrp(1, "dotprod")[0]) // 4
    assert place_adrp(stores, "dotprod")[0] == offset
    moved, code = place_adrp(stores, "neon")
    assert moved == offset + 16
    image = np.frombuffer(linking.link(code, "kernel").code[: moved + 4], "u4")
    assert image[-1] >> 24 & 0x9F == 0x90


def test_a_call_that_code_generation_adds_is_refused(compile_ir):
    text = (
        "define i128 @kernel(i128 %a, i128 %b) { %quotient = sdiv i128 %a, %b ret i128 %quotient }"
    )
    with pytest.raises(RuntimeError, match="refers to __divti3"):
        compile_ir(text, TIERS[0])
