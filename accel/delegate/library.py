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
from ..system import host

# Libraries that users have copied look for this name, so it can never change.
CAPSULE_NAME = b"tflite_accel.plugin.create"

# These are offsets in the library's code. The instructions below have them built in.
_CREATE, _DESTROY, _NAME, _END = 0x00, 0x50, 0x60, 0xB0
_STUBS = {"PyGILState_Ensure": 0x80, "PyCapsule_Import": 0x90, "PyGILState_Release": 0xA0}
_EXPORTS = {
    "tflite_plugin_create_delegate": range(_CREATE, _DESTROY),
    "tflite_plugin_destroy_delegate": range(_DESTROY, _NAME),
}
# Each instruction is given as its bytes, since a board may have no assembler, and as its assembly.
# A test checks that the two agree. In C, the functions would be:
#
#   create(keys, values, count, report_error):
#       state = PyGILState_Ensure();
#       function = PyCapsule_Import(capsule_name, 0);
#       PyGILState_Release(state);
#       return function ? function(keys, values, count, report_error) : NULL;
#
#   destroy(delegate):
#       if (delegate) delegate->data(delegate);
_CODE = {
    "x86_64": {
        _CREATE: [
            ("57", "push rdi"),
            ("56", "push rsi"),
            ("52", "push rdx"),
            ("51", "push rcx"),
            ("53", "push rbx"),
            ("e876000000", "call PyGILState_Ensure"),
            ("89c3", "mov ebx, eax"),
            ("488d3d4d000000", "lea rdi, [rip + capsule_name]"),
            ("31f6", "xor esi, esi"),
            ("e876000000", "call PyCapsule_Import"),
            ("89df", "mov edi, ebx"),
            ("4889c3", "mov rbx, rax"),
            ("e87c000000", "call PyGILState_Release"),
            ("4889d8", "mov rax, rbx"),
            ("5b", "pop rbx"),
            ("59", "pop rcx"),
            ("5a", "pop rdx"),
            ("5e", "pop rsi"),
            ("5f", "pop rdi"),
            ("4885c0", "test rax, rax"),
            ("7402", "jz no_function"),
            ("ffe0", "jmp rax"),
            ("c3", "no_function: ret"),
        ],
        _DESTROY: [
            ("4885ff", "test rdi, rdi"),
            ("7402", "jz no_delegate"),
            ("ff27", "jmp qword ptr [rdi]"),
            ("c3", "no_delegate: ret"),
        ],
    },
    "aarch64": {
        _CREATE: [
            ("f37bbda9", "stp x19, x30, [sp, #-48]!"),
            ("e00701a9", "stp x0, x1, [sp, #16]"),
            ("e20f02a9", "stp x2, x3, [sp, #32]"),
            ("1d000094", "bl PyGILState_Ensure"),
            ("f30300aa", "mov x19, x0"),
            ("60020010", "adr x0, capsule_name"),
            ("01008052", "mov w1, #0"),
            ("1d000094", "bl PyCapsule_Import"),
            ("f00300aa", "mov x16, x0"),
            ("e00313aa", "mov x0, x19"),
            ("f30310aa", "mov x19, x16"),
            ("1d000094", "bl PyGILState_Release"),
            ("f00313aa", "mov x16, x19"),
            ("e00741a9", "ldp x0, x1, [sp, #16]"),
            ("e20f42a9", "ldp x2, x3, [sp, #32]"),
            ("f37bc3a8", "ldp x19, x30, [sp], #48"),
            ("500000b4", "cbz x16, no_function"),
            ("00021fd6", "br x16"),
            ("000080d2", "no_function: mov x0, #0"),
            ("c0035fd6", "ret"),
        ],
        _DESTROY: [
            ("600000b4", "cbz x0, no_delegate"),
            ("100040f9", "ldr x16, [x0]"),
            ("00021fd6", "br x16"),
            ("c0035fd6", "no_delegate: ret"),
        ],
    },
}


def library_path() -> str:
    """Return the library's path, after writing the file if it is missing or differs."""
    host.require_supported_platform()
    content = _content(platform.machine())
    problems = []
    for path in _candidate_paths():
        try:
            private.require_safe_to_load(path)
            if not _has_content(path, content):
                # Users copy it from the data folder, and a copy would inherit a read-only mode.
                private.write(path, content, is_writable=path == _candidate_paths()[0])
                # Another user may have created its folders meanwhile.
                private.require_safe_to_load(path)
        except OSError as error:
            problems.append(f"{path.parent} ({error.strerror or error})")
        else:
            return str(path)
    raise OSError(f"tflite-accel cannot write its library to {' or '.join(problems)}")


def written_path() -> str | None:
    """Return the library's path if the file is already in place, and write nothing."""
    for path in _candidate_paths():
        with contextlib.suppress(OSError):  # An unsafe path does not count.
            private.require_safe_to_load(path)
            if _has_content(path, _content(platform.machine())):
                return str(path)
    return None


def write_to_cache(architecture: str) -> None:
    """Put the library into the cache folder, for a board that may have nowhere to write it."""
    private.write(storage.folder() / _name(architecture), _content(architecture))


def _name(architecture: str) -> str:
    return f"libtflite_accel-{architecture}.so"


def _candidate_paths() -> list[Path]:
    """Return the library's path in the data folder, and then in the cache folder.

    The data folder is preferred since people delete caches, but a service may have only a cache.
    """
    folders = storage.user_folder("user_data_path"), storage.folder()
    return [Path(os.path.realpath(folder), _name(platform.machine())) for folder in folders]


def _has_content(path: Path, content: bytes) -> bool:
    try:
        return private.read(path) == content
    except OSError:
        return False


def _code(architecture: str) -> bytes:
    """Return the two functions and the capsule's name, with zeros where the stubs will go."""
    parts = {
        offset: bytes.fromhex("".join(encoding for encoding, _ in instructions))
        for offset, instructions in _CODE[architecture].items()
    }
    code = bytearray(_END)
    for offset, part in {**parts, _NAME: CAPSULE_NAME}.items():
        code[offset : offset + len(part)] = part
    return bytes(code)


def _content(architecture: str) -> bytes:
    # A warm start that does not ask for the library's path never needs these modules.
    from ..ops.codegen.libraries import shared_library
    from ..ops.codegen.linking import Image

    image = Image(0, _STUBS, _code(architecture))
    return shared_library(architecture, image, _EXPORTS, fills_slots=True)
