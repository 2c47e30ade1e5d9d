"""Compile a kernel to object code for a tier.

Numba lowers the loop nest to IR and stops there. We optimize and emit it with a target machine
of our own, so the tier's features are exact, whatever the host has told Numba about its CPU.
"""

import functools
import importlib
import re
from typing import Any

import llvmlite.binding as llvm

from ..compute.call import Call, Variant
from ..simd.arm import Neon
from ..simd.portable import Isa
from ..simd.x86 import Avx2
from ..target.tiers import Tier
from . import lowering, objects

# A real core's name would imply features, such as SVE, that the system may have turned off.
_BASELINE_CPU = {"aarch64": "generic", "x86_64": "x86-64"}
# Every C library has these. A kernel that needs another is refused.
_LIBRARY_FUNCTIONS = frozenset(
    """memcpy memmove memset memcmp bcmp malloc syscall getpid sched_yield clock_gettime
    expf logf powf tanhf erff erfcf expm1f floorf ceilf roundf truncf rintf sqrtf fmaf fmodf
    sinf cosf sincosf exp2f
    exp log pow floor ceil round trunc rint sqrt fma fmod""".split()  # noqa: SIM905
)


def compile_object(variant: Variant, symbol: str) -> bytes:
    """Return an ELF object that defines the kernel as `symbol`."""
    with lowering.exclusive_numba():
        module = _optimized(variant, symbol)
        machine = _machine(variant.tier)
        emit = _emit_for_cortex_a53 if variant.tier.runs_on_cortex_a53 else _emit
        code = emit(module, machine)
    # Check the object, since code generation adds calls that the IR does not show.
    if foreign := objects.undefined_symbols(code) - _LIBRARY_FUNCTIONS:
        raise RuntimeError(f"kernel {variant.kernel} refers to {', '.join(sorted(foreign))}")
    return code


def compile_assembly(variant: Variant) -> str:
    with lowering.exclusive_numba():
        return str(_machine(variant.tier).emit_assembly(_optimized(variant, "kernel")))


def instruction_set(tier: Tier) -> Isa:
    """Return the object that implements the hooks for a tier."""
    if tier.name == "portable":
        return Isa(tier)
    return Neon(tier) if tier.is_arm else Avx2(tier)


def _emit(module: Any, machine: Any) -> bytes:
    return bytes(machine.emit_object(module))


def _emit_for_cortex_a53(module: Any, machine: Any) -> bytes:
    """Emit an object that avoids erratum 843419 of the Cortex-A53.

    There an ADRP in a page's last 8 bytes can give a wrong address, which a system linker would
    normally work around. Our code always starts a page, so we pad it until no ADRP lies there.
    """
    code = _emit(module.clone(), machine)
    for shift in range(0, objects.PAGE, 16):
        if shift:
            # LLVM puts a function's "prefix" data just before its code.
            padding = rf"\1 prefix [{shift} x i8] zeroinitializer {{"
            text = re.sub(r"^(define .*) \{$", padding, str(module), count=1, flags=re.MULTILINE)
            code = _emit(llvm.parse_assembly(text), machine)
        if not objects.has_adrp_at_page_end(code):
            return code
    raise RuntimeError("no placement of a kernel is safe on the Cortex-A53")


@functools.cache
def _machine(tier: Tier) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(f"{tier.architecture}-unknown-linux-gnu")
    features = tier.features
    if tier.runs_on_cortex_a53:
        features = f"{features},+fix-cortex-a53-835769".lstrip(",")
    return target.create_target_machine(
        _BASELINE_CPU[tier.architecture], features, opt=2, reloc="pic", codemodel="small"
    )


def _optimized(variant: Variant, symbol: str) -> Any:
    """Return the kernel as one optimized LLVM module, which exports only `symbol`."""
    machine = _machine(variant.tier)
    module, *others = lowering.lower(_loop_nest(variant), variant, symbol)
    for part in (module, *others):
        part.triple, part.data_layout = machine.triple, str(machine.target_data)
    for other in others:
        module.link_in(other)
    for definition in (*module.functions, *module.global_variables):
        if not definition.is_declaration and definition.name != symbol:
            definition.linkage = "internal"
    module.verify()

    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = tuning.slp_vectorization = False  # Tiles do both for themselves.
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return module


def builder_of(signature: type[Call]) -> Any:
    """Return the function that takes an Isa and a kernel's settings, and gives its loop nest."""
    *family, _ = signature.__module__.split(".")
    module, function = signature.builder.split(".")
    return getattr(importlib.import_module(".".join([*family, module])), function)


def _loop_nest(variant: Variant) -> Any:
    build = builder_of(variant.kernel.signature)
    return build(instruction_set(variant.tier), **dict(variant.kernel.settings))
