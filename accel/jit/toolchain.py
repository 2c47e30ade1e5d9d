"""What shapes a kernel's code, beside its variant: the compilers, and our own source."""

from __future__ import annotations

import hashlib
import importlib.util
import marshal
import pkgutil
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import llvmlite

from .. import ops, runtime
from ..graph import plan
from ..tflite import abi


def digest() -> str:
    """It asks the import system for modules, since they may lie in an archive, or lack source."""
    specs: list[Any] = [abi.__spec__, plan.__spec__]
    for package in (runtime, ops):
        specs += _modules(package.__name__, package.__path__)
    if numba := importlib.util.find_spec("numba"):  # importlib.metadata would take 30 ms
        finders = map(pkgutil.get_importer, numba.submodule_search_locations or ())
        specs += [finder.find_spec("numba._version") for finder in finders if finder]
    hashed = hashlib.sha256(f"{sys.implementation.cache_tag} {llvmlite.__version__}".encode())
    for spec in filter(None, specs):
        hashed.update(_stored(spec))
    return hashed.hexdigest()


def numba_name() -> str:
    import importlib.metadata

    try:
        return f"Numba {importlib.metadata.version('numba')}"
    except importlib.metadata.PackageNotFoundError:
        return f"Numba {getattr(sys.modules.get('numba'), '__version__', '(not installed)')}"


def _modules(package: str, path: Iterable[str]) -> Iterator[Any]:
    """Without importing them."""
    for module in pkgutil.iter_modules(path, f"{package}."):
        if spec := module.module_finder.find_spec(module.name, None):
            yield spec
            yield from _modules(module.name, spec.submodule_search_locations or ())


def _stored(spec: Any) -> bytes:
    try:
        return bytes(spec.loader.get_data(spec.origin))
    except OSError:  # a frozen program has only code objects
        return marshal.dumps(spec.loader.get_code(spec.name), 2)  # later formats vary by run
