"""Write the shared library that `load_delegate` and C programs take. It needs no compiler.

In a process that has a Python, any copy of the library imports this package from that Python. For
other processes it names the installations that it may start. A user's environments share one file,
so the latest to ask for it comes first, and earlier ones stand in if that is deleted. The list is
repeated as a last line of JSON, which the system's loader ignores.
"""

from __future__ import annotations

import contextlib
import json
import os
import platform
import stat
from collections.abc import Sequence
from pathlib import Path

from ..cache import private, storage
from ..ops.codegen.libraries import CODE_BASE, address, shared_library
from ..ops.codegen.linking import Image
from ..system import host
from . import installation, library_code
from .assembler import Assembler, Label
from .installation import Installation

_MAX_INSTALLATIONS = 4
# The library's first page is writable, and ends in zeros, which are an unlocked mutex.
_FIRST_PAGE_BYTES = address(0) - CODE_BASE
_MUTEX = _FIRST_PAGE_BYTES - library_code.MUTEX_BYTES


def library_path() -> str:
    """Return the library's path, after writing the file if it is missing or differs."""
    host.require_supported_platform()
    problems = []
    for path in _candidate_paths():
        try:
            private.require_safe_to_load(path)
            found = _read(path)
            if found != (content := _updated(found)):
                if _is_read_only(path.parent):
                    raise PermissionError("it is read-only")
                # Users copy it from the data folder, and a copy would inherit a read-only mode.
                private.write(path, content, is_writable=path == _candidate_paths()[0])
                # Another user may have created its folders meanwhile.
                private.require_safe_to_load(path)
        except OSError as error:
            problems.append(f"{path.parent} ({error.strerror or error})")
        else:
            return str(path)
    # Any copy serves Python programs, such as the one in a board's read-only cache.
    for path, found in _copies().items():
        if library_code.CAPSULE_NAME in found:
            return str(path)
    raise OSError(f"tflite-accel cannot write its library to {' or '.join(problems)}")


def written_path() -> str | None:
    """Return the library's path if the file is already in place, and write nothing."""
    copies = _copies()
    # The file may start another of the user's environments first, and still serves this one.
    current = [
        path
        for path, found in copies.items()
        if (named := _installations_in(found)) and found == _content(platform.machine(), named)
    ]
    read_only = [
        path
        for path, found in copies.items()
        if library_code.CAPSULE_NAME in found and _is_read_only(path.parent)
    ]
    return next(map(str, current + read_only), None)


def write_to_cache(architecture: str) -> None:
    """Put the library into the cache folder, for a board that may have nowhere to write it.

    The board's installation is not known here, so this copy serves only Python programs.
    """
    private.write(storage.folder() / _name(architecture), _content(architecture, []))


def _name(architecture: str) -> str:
    return f"libtflite_accel-{architecture}.so"


def _candidate_paths() -> list[Path]:
    """Return the library's path in the data folder, and then in the cache folder.

    The data folder is preferred since people delete caches, but a service may have only a cache.
    """
    folders = storage.user_folder("user_data_path"), storage.folder()
    return [Path(os.path.realpath(folder), _name(platform.machine())) for folder in folders]


def _copies() -> dict[Path, bytes]:
    """Return the content of each file that is in place and safe to load."""
    copies = {}
    for path in _candidate_paths():
        with contextlib.suppress(OSError):
            private.require_safe_to_load(path)
            copies[path] = private.read(path)
    return copies


def _is_read_only(folder: Path) -> bool:
    """Whether a folder exists and must stay as it is. Its mode binds even root, as in the cache."""
    if not folder.exists():
        return False
    return not (os.access(folder, os.W_OK) and folder.stat().st_mode & stat.S_IWUSR)


def _read(path: Path) -> bytes:
    try:
        return private.read(path)
    except OSError:
        return b""


def _installations_in(content: bytes) -> list[Installation]:
    try:
        return [Installation(**fields) for fields in json.loads(content.rpartition(b"\n")[2])]
    except (ValueError, TypeError):  # The file is missing, damaged or from another version.
        return []


def _updated(content: bytes) -> bytes:
    """Return a library that names this installation, and then those that `content` names."""
    installations = [i for i in _installations_in(content) if os.path.exists(i.executable)]
    if ours := installation.current():
        installations = [ours, *(i for i in installations if not i.is_same_environment(ours))]
    return _content(platform.machine(), installations[:_MAX_INSTALLATIONS])


def _content(architecture: str, installations: Sequence[Installation]) -> bytes:
    code = Assembler(architecture)
    library_code.assemble(code, installations, mutex=Label(_MUTEX - address(0)))
    library = shared_library(architecture, Image(0, *code.finish()), code.exports, fills_slots=True)
    assert not any(library[_MUTEX:_FIRST_PAGE_BYTES])
    return library + b"\n" + json.dumps([i._asdict() for i in installations]).encode()
