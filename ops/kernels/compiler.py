"""Compile a kernel to object code for a tier.

Numba lowers the loop nest to IR and stops there. We optimize and emit it with a target machine
of our own, so the tier's features are exact, whatever the host has told Numba about its CPU.
"""

import collections
import contextlib
import functools
import importlib
import itertools
from collections.abc import Iterator
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import codegen, compiler, config, registry
from numba.core.compiler_lock import global_compiler_lock
from numba.np.numpy_support import from_dtype

from ..core.linkage import Variant
from ..core.tiers import Tier
from ..simd.arm import Neon
from ..simd.portable import Isa
from ..simd.x86 import Avx2

WORD = ir.IntType(64)
# Never a model name, which would imply features, such as SVE, that the system may have off.
_BASELINE_CPU = {"aarch64": "generic", "x86_64": "x86-64"}
# LLVM aborts the process on a symbol that it cannot resolve, so others are refused here.
_LIBRARY_FUNCTIONS = frozenset(
    """memcpy memmove memset memcmp bcmp malloc syscall sched_yield clock_gettime
    expf logf powf tanhf erff erfcf expm1f floorf ceilf roundf truncf rintf sqrtf fmaf
    exp log pow floor ceil round trunc rint sqrt""".split()  # noqa: SIM905
)


# Numba reads these from its global configuration alone, also for the helpers that it compiles.
# NUMBA_OPT may stay: it only pre-optimizes those helpers, which our own pipeline then inlines.
_NEEDED_SETTINGS = {
    "DISABLE_JIT": 0,
    "BOUNDSCHECK": None,
    "DEBUGINFO_DEFAULT": 0,
    "EXTEND_VARIABLE_LIFETIMES": 0,
}


def compile_object(variant: Variant, symbol: str) -> bytes:
    with _exclusive_numba():
        return bytes(_machine(variant.tier).emit_object(_optimized(variant, symbol)))


def compile_assembly(variant: Variant) -> str:
    with _exclusive_numba():
        return str(_machine(variant.tier).emit_assembly(_optimized(variant, "kernel")))


def instruction_set(tier: Tier) -> Isa:
    if tier.name == "portable":
        return Isa(tier)
    return Neon(tier) if tier.is_arm else Avx2(tier)


@contextlib.contextmanager
def _exclusive_numba() -> Iterator[None]:
    """Hold Numba's compiler, and meanwhile set aside the host's debugging settings."""
    with global_compiler_lock:
        config.reload_config()  # or the pipeline would, in the middle
        hosts = {name: getattr(config, name) for name in _NEEDED_SETTINGS}
        vars(config).update(_NEEDED_SETTINGS)
        try:
            yield
        finally:
            vars(config).update(hosts)


class _Collector(codegen.CodeLibrary):
    """Takes the IR that Numba would otherwise optimize and load for the host."""

    def __init__(self, context: Any) -> None:
        super().__init__(context.codegen(), "kernel")
        self.modules: list[ir.Module] = []
        self.helpers: list[Any] = []

    def add_ir_module(self, module: ir.Module) -> None:
        self.modules.append(module)

    def add_linking_library(self, library: Any) -> None:
        if library is not None and library.name != "nrt" and library not in self.helpers:
            self.helpers.append(library)

    def finalize(self, *_: Any) -> None:
        pass

    get_function = get_llvm_str = get_asm_str = finalize


@functools.cache
def _machine(tier: Tier) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(f"{tier.architecture}-unknown-linux-gnu")
    return target.create_target_machine(
        _BASELINE_CPU[tier.architecture], tier.features, opt=2, reloc="pic", codemodel="small"
    )


def _optimized(variant: Variant, symbol: str) -> Any:
    machine = _machine(variant.tier)
    library = _lower(variant, symbol)
    texts = [str(module) for module in library.modules]
    module, *others = (llvm.parse_assembly(text) for text in texts)
    others += [helper._get_module_for_linking().clone() for helper in library.helpers]
    for part in (module, *others):
        part.triple, part.data_layout = machine.triple, str(machine.target_data)
    for other in others:
        module.link_in(other)
    for definition in (*module.functions, *module.global_variables):
        if not definition.is_declaration and definition.name != symbol:
            definition.linkage = "internal"
    module.verify()

    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = tuning.slp_vectorization = False  # tiles are already shaped
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)

    needed = {
        item.name for item in (*module.functions, *module.global_variables) if item.is_declaration
    }
    foreign = {name for name in needed if not name.startswith("llvm.")} - _LIBRARY_FUNCTIONS
    if foreign:
        raise RuntimeError(f"kernel {variant.kernel} refers to {', '.join(sorted(foreign))}")
    return module


def _lower(variant: Variant, symbol: str) -> _Collector:
    module_name, _, builder_name = variant.kernel.signature.builder.rpartition(".")
    module_name = module_name if "." in module_name else f"{__package__}.{module_name}"
    build = getattr(importlib.import_module(module_name), builder_name)
    loop_nest = build(instruction_set(variant.tier), **dict(variant.kernel.settings))

    flags = compiler.Flags()
    flags.nrt = False
    flags.error_model = "numpy"
    flags.boundscheck = False
    flags.forceinline = flags.no_compile = flags.no_rewrites = True
    flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    typing, context = registry.cpu_target.typing_context, registry.cpu_target.target_context
    library = _Collector(context)
    arguments = _arguments_type(tuple(variant.kernel.signature.argument_kinds), variant.parameters)
    result = compiler.compile_extra(
        typing, context, loop_nest, (arguments,), None, flags, {}, library=library
    )
    _define_entry(library.modules[0], context, result.fndesc, variant, symbol)
    return library


@functools.cache
def _arguments_type(declared: tuple[str, ...], parameters: tuple[tuple[str, str], ...]) -> Any:
    fields = [
        types.CPointer(from_dtype(np.dtype(kind[1:]))) if kind[0] == "*" else getattr(types, kind)
        for _, kind in parameters
    ]
    names = collections.namedtuple("Arguments", [name for name, _ in parameters])  # type: ignore[misc]
    names.declared = declared  # type: ignore[attr-defined]
    return types.BaseTuple.from_types(fields, names)


def _define_entry(
    module: ir.Module, context: Any, nest: Any, variant: Variant, symbol: str
) -> None:
    """The exported function: it reads the arguments as `core.linkage` lays them out."""
    is_c_function = variant.kernel.signature.is_c_function
    words = len(variant.parameters) if is_c_function else 3
    entry = ir.Function(module, ir.FunctionType(WORD, [WORD] * words), symbol)
    builder = ir.IRBuilder(entry.append_basic_block())
    (arguments_type,) = nest.argtypes

    def load(kind: ir.Type, address: ir.Value, index: ir.Value) -> ir.Value:
        return builder.load(builder.gep(builder.inttoptr(address, kind.as_pointer()), [index]))

    def register(position: int) -> ir.Value:
        operands, shared, own = entry.args
        number = builder.sext(load(ir.IntType(32), operands, WORD(position)), WORD)
        file = builder.select(builder.icmp_signed("<", number, WORD(0)), own, shared)
        return load(WORD, file, number)

    fields = list(entry.args)
    if not is_c_function:
        registers = map(register, itertools.count())
        fields = []
        for field_type in arguments_type:
            word = next(registers)
            if isinstance(field_type, types.CPointer):
                address = builder.add(word, next(registers))
                word = builder.inttoptr(address, context.get_value_type(field_type))
            elif field_type == types.float32:
                word = builder.bitcast(builder.trunc(word, ir.IntType(32)), ir.FloatType())
            fields.append(word)

    arguments = context.make_tuple(builder, arguments_type, fields)
    callee = module.get_global(nest.llvm_func_name)
    _, status = context.call_conv.call_function(
        builder, callee, nest.restype, nest.argtypes, [arguments]
    )
    if isinstance(nest.restype, types.NoneType):
        builder.ret(WORD(0))
    else:
        builder.ret(context.cast(builder, status, nest.restype, types.int64))
