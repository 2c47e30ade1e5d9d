"""Digests of our source: of what kernels follow from, and of what plans do."""

from __future__ import annotations

import contextlib
import hashlib
import marshal
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from .. import graph, ops

_PACKAGE = __name__.partition(".")[0]
_KERNEL_SOURCE = ("ops", "runtime", "jit.executable", "graph.plan.format", "tflite.abi")
_PLAN_SOURCE = ("cache", "delegate", "graph", "jit", "tflite")
_SOURCE = _KERNEL_SOURCE + _PLAN_SOURCE


def digests() -> list[str]:
    sources = dict(_modules("", sys.modules[_PACKAGE].__path__))
    for package in (graph, ops):  # an editable installation has them elsewhere
        name = package.__name__.rpartition(".")[2]
        if name not in sources:
            sources |= [(name, _stored(package.__spec__)), *_modules(f"{name}.", package.__path__)]
    hashed, found = hashlib.sha256(), []
    for prefixes in (_KERNEL_SOURCE, _PLAN_SOURCE):
        for name in sorted(name for name in sources if name.startswith(prefixes)):
            hashed.update(sources.pop(name))
        found.append(hashed.hexdigest())
    return found


def _modules(prefix: str, path: Iterable[str]) -> Iterator[tuple[str, bytes]]:
    """Those that count, by their names in the package, and without importing them."""
    for folder in path:
        has_source = os.path.isfile(f"{folder}/__init__.py")
        yield from (_files if has_source else _importable)(prefix, folder)


def _files(prefix: str, folder: str) -> Iterator[tuple[str, bytes]]:
    """In a quarter of the import system's time."""
    for entry in os.listdir(folder):
        stem, is_package = entry.removesuffix(".py"), not entry.endswith(".py")
        file = f"{folder}/{entry}/__init__.py" if is_package else f"{folder}/{entry}"
        if stem != "__init__" and stem.isidentifier() and (prefix + stem).startswith(_SOURCE):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                with open(file, "rb", buffering=0) as source:
                    yield prefix + stem, source.read()
                yield from _files(f"{prefix}{stem}.", f"{folder}/{entry}") if is_package else ()


def _importable(prefix: str, folder: str) -> Iterator[tuple[str, bytes]]:
    """They may lie in an archive, or lack source."""
    import pkgutil

    for finder, name, _ in pkgutil.iter_modules([folder], prefix):
        if name.startswith(_SOURCE) and (spec := finder.find_spec(f"{_PACKAGE}.{name}", None)):
            yield name, _stored(spec)
            yield from _modules(f"{name}.", spec.submodule_search_locations or ())


def _stored(spec: Any) -> bytes:
    try:
        return bytes(spec.loader.get_data(spec.origin))
    except OSError:  # a frozen program has only code objects
        return marshal.dumps(spec.loader.get_code(spec.name), 2)  # later formats vary by run
