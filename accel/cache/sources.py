"""Digests of this package's source, which become part of every key in the cache.

The kernels' digest covers only the modules that machine code follows from, so an edit to a planner
keeps the compiled kernels. The plans' digest covers those and everything else that makes a plan.
"""

from __future__ import annotations

import contextlib
import hashlib
import marshal
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from .. import graph, ops
from . import DIGESTED_FOLDERS

_PACKAGE = __name__.partition(".")[0]
# Beside the kernels and their calls, machine code follows from these folders and modules.
# tests/project/test_imports.py checks that no kernel imports anything else.
_KERNEL_SUPPORT = (
    "graph.plan.format",
    "jit.building",
    "jit.executable",
    "ops.codegen",
    "ops.core",
    "ops.numerics",
    "ops.simd",
    "ops.target",
    "runtime",
    "tflite.abi",
)
# These lie in those folders, but only planning and linking use them.
_NOT_KERNEL_SUPPORT = (
    "ops.target.cores",
    "runtime.evaluation",
    "runtime.linker",
    "runtime.pool",
    "runtime.workspace",
)


def affects_machine_code(module: str) -> bool:
    """Whether the kernels' digest covers a module, which is named as in `ops.simd.arm`."""
    if module.startswith("ops.compute.") and module.endswith((".kernel", "_kernel", ".call")):
        return True
    return _lies_in(module, _KERNEL_SUPPORT) and not _lies_in(module, _NOT_KERNEL_SUPPORT)


def digests() -> tuple[str, str]:
    """Return the kernels' digest and the plans'."""
    sources = dict(_modules("", sys.modules[_PACKAGE].__path__))
    for package in (graph, ops):  # An editable installation has these two elsewhere.
        name = package.__name__.rpartition(".")[2]
        if name not in sources:
            sources[name] = _stored_code(package.__spec__)
            sources.update(_modules(f"{name}.", package.__path__))
    kernels, plans = hashlib.sha256(), hashlib.sha256()
    for name in sorted(sources):
        (kernels if affects_machine_code(name) else plans).update(sources[name])
    plans.update(kernels.digest())
    return kernels.hexdigest(), plans.hexdigest()


def _lies_in(module: str, places: tuple[str, ...]) -> bool:
    return any(f"{module}.".startswith(f"{place}.") for place in places)


def _modules(prefix: str, path: Iterable[str]) -> Iterator[tuple[str, bytes]]:
    """Yield the name and code of each digested module on a package's path, without importing it."""
    for folder in path:
        if os.path.isfile(f"{folder}/__init__.py"):
            yield from _source_files(prefix, folder)
        else:
            yield from _importable_modules(prefix, folder)


def _source_files(prefix: str, folder: str) -> Iterator[tuple[str, bytes]]:
    """Read a folder of source directly, which takes a quarter of the import system's time."""
    for entry in os.listdir(folder):
        stem = entry.removesuffix(".py")
        is_package = not entry.endswith(".py")
        name = prefix + stem
        if stem == "__init__" or not stem.isidentifier() or not _lies_in(name, DIGESTED_FOLDERS):
            continue
        file = f"{folder}/{entry}/__init__.py" if is_package else f"{folder}/{entry}"
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):  # It is no package.
            with open(file, "rb", buffering=0) as source:
                yield name, source.read()
            if is_package:
                yield from _source_files(f"{name}.", f"{folder}/{entry}")


def _importable_modules(prefix: str, folder: str) -> Iterator[tuple[str, bytes]]:
    """Ask the import system for modules that lie in an archive or have no source."""
    import pkgutil

    for finder, name, _ in pkgutil.iter_modules([folder], prefix):
        is_digested = _lies_in(name, DIGESTED_FOLDERS)
        if is_digested and (spec := finder.find_spec(f"{_PACKAGE}.{name}", None)):
            yield name, _stored_code(spec)
            yield from _modules(f"{name}.", spec.submodule_search_locations or ())


def _stored_code(spec: Any) -> bytes:
    try:
        return bytes(spec.loader.get_data(spec.origin))
    except OSError:  # A frozen program has only code objects.
        return marshal.dumps(spec.loader.get_code(spec.name), 2)  # Later formats vary by run.
