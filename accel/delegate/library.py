"""Write the shared library that `load_delegate` takes. It needs no compiler.

The library has no state and names no path. Its `create` imports this package and jumps to the
function in the capsule `plugin.create`. Its `destroy` jumps through the delegate's `data` field,
since nothing can be imported while Python shuts down.
"""

from __future__ import annotations

import contextlib
import os
import platform
from pathlib import Path

from ..cache import private, storage
from ..plugin import CAPSULE_NAME
from ..system import host

# Places in the code, which has the distances between them built in.
_DESTROY, _NAME, _END = 0x50, 0x60, 0xB0
_STUBS = {"PyGILState_Ensure": 0x80, "PyCapsule_Import": 0x90, "PyGILState_Release": 0xA0}
_EXPORTS = {
    "tflite_plugin_create_delegate": range(_DESTROY),
    "tflite_plugin_destroy_delegate": range(_DESTROY, _NAME),
}
_CODE = {
    "x86_64": (
        "57 56 52 51 53"  # push the four arguments and rbx
        "e876000000 89c3"  # ebx = PyGILState_Ensure()
        "488d3d4d000000 31f6 e876000000"  # rax = PyCapsule_Import(name, 0)
        "89df 4889c3 e87c000000 4889d8"  # PyGILState_Release(ebx), keeping rax
        "5b 59 5a 5e 5f"  # pop them
        "4885c0 7402 ffe0 c3",  # jump to rax, or return null
        "4885ff 7402 ff27 c3",  # jump to [rdi], unless rdi is null
    ),
    "aarch64": (
        "f37bbda9 e00701a9 e20f02a9"  # push x19, x30 and the four arguments
        "1d000094 f30300aa"  # x19 = PyGILState_Ensure()
        "60020010 01008052 1d000094 f00300aa"  # x16 = PyCapsule_Import(name, 0)
        "e00313aa f30310aa 1d000094 f00313aa"  # PyGILState_Release(x19), keeping x16
        "e00741a9 e20f42a9 f37bc3a8"  # pop them
        "500000b4 00021fd6 000080d2 c0035fd6",  # jump to x16, or return null
        "600000b4 100040f9 00021fd6 c0035fd6",  # jump to [x0], unless x0 is null
    ),
}


def library_path() -> str:
    host.require_supported_platform()
    content, problems = _content(platform.machine()), []
    for path in _places():
        try:
            private.require_safe_to_load(path)
            if not _holds(path, content):
                # Users copy it from the data folder, and a copy would inherit a read-only mode.
                private.write(path, content, is_writable=path == _places()[0])
                private.require_safe_to_load(path)  # another may have made its folders meanwhile
        except OSError as error:
            problems.append(f"{path.parent} ({error.strerror or error})")
        else:
            return str(path)
    raise OSError(f"tflite-accel cannot write its library to {' or '.join(problems)}")


def written_path() -> str | None:
    """Where `library_path` has left the library, if anywhere. It writes nothing."""
    for path in _places():
        with contextlib.suppress(OSError):
            private.require_safe_to_load(path)
            if _holds(path, _content(platform.machine())):
                return str(path)
    return None


def write_to_cache(architecture: str) -> None:
    """For a machine that may have nowhere to write it."""
    private.write(storage.folder() / _name(architecture), _content(architecture))


def _name(architecture: str) -> str:
    return f"libtflite_accel-{architecture}.so"


def _places() -> list[Path]:
    """The data folder first, since people delete caches. A service may have only the latter."""
    folders = storage.user_folder("user_data_path"), storage.folder()
    return [Path(os.path.realpath(folder), _name(platform.machine())) for folder in folders]


def _holds(path: Path, content: bytes) -> bool:
    try:
        return private.read(path) == content
    except OSError:
        return False


def _content(architecture: str) -> bytes:
    from ..ops.codegen.libraries import shared_library  # which a warm start never needs
    from ..ops.codegen.linking import Image

    create, destroy = map(bytes.fromhex, _CODE[architecture])
    code = bytearray(_END)
    for place, part in {0: create, _DESTROY: destroy, _NAME: CAPSULE_NAME}.items():
        code[place : place + len(part)] = part
    return shared_library(architecture, Image(0, _STUBS, bytes(code)), _EXPORTS, fills_slots=True)
