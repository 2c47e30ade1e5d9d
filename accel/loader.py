"""Kernels' entry points: from this process, from the disk cache, or freshly compiled."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import importlib.metadata
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from . import cache, ops
from .ops.linkage import Variant

_lock = threading.RLock()
_entry_points: dict[Variant, int] = {}


def entry_points(variants: Sequence[Variant]) -> list[int]:
    with _lock:
        for variant in dict.fromkeys(variants):
            if variant not in _entry_points:
                key = cache_key(variant)
                code = cache.read(key)
                if code is None:
                    code = compile_object(variant, f"kernel_{key}")
                    cache.write(key, code)
                _entry_points[variant] = _load(code, f"kernel_{key}")
        return [_entry_points[variant] for variant in variants]


def compile_object(variant: Variant, symbol: str) -> bytes:
    from .ops.kernels import compiler  # imports Numba, which a warm start never needs

    return compiler.compile_object(variant, symbol)


def cache_key(variant: Variant) -> str:
    identity = f"{_toolchain_digest()} {variant!r} {variant.tier.features}"
    return hashlib.sha256(identity.encode()).hexdigest()[:32]


@functools.cache
def _toolchain_digest() -> str:
    """Of the compilers, and of all the source that can shape a kernel."""
    digest = hashlib.sha256(
        f"{importlib.metadata.version('numba')} {llvmlite.__version__}".encode()
    )
    executor = [Path(__file__).with_name(name) for name in ("abi.py", "executor.py", "structs.py")]
    for path in (*executor, *sorted(Path(ops.__file__).parent.rglob("*.py"))):
        digest.update(path.read_bytes())
    return digest.hexdigest()


@functools.cache
def _engine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))  # its code may run until the process ends
    return engine


def _load(code: bytes, symbol: str) -> int:
    engine = _engine()
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return int(engine.get_function_address(symbol))
