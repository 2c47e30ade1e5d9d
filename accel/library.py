"""Write the shared library that `load_delegate` takes. It needs no compiler.

The library has no state and names no path. Its `create` imports this package and jumps to the
function in the capsule `plugin.create`. Its `destroy` jumps through the delegate's `data` field,
since nothing can be imported while Python shuts down.
"""

from __future__ import annotations

import contextlib
import os
import platform
import stat
import struct
from pathlib import Path
from typing import NamedTuple

import platformdirs

from . import host
from .jit import cache
from .plugin import CAPSULE_NAME

_IMPORTS = ("PyGILState_Ensure", "PyCapsule_Import", "PyGILState_Release")

# Places in the file. The machine code has the distances between them built in.
_DYNAMIC, _RELOCATIONS, _HASH, _SLOTS, _NAME = 0x120, 0x1C0, 0x240, 0x280, 0x2C0
_CREATE, _DESTROY, _SYMBOLS, _STRINGS, _END = 0x300, 0x380, 0x3A0, 0x430, 0x500
_EXPORTS = {"tflite_plugin_create_delegate": _CREATE, "tflite_plugin_destroy_delegate": _DESTROY}
# The file is mapped twice: at 0 to run, and one page on for the loader to fill the slots.
_PAGE = 0x10000  # the largest on aarch64

_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_READ_RUN, _READ_WRITE = 5, 6
_DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_RELA, _DT_RELASZ, _DT_RELAENT, _DT_STRSZ, _DT_SYMENT = range(
    4, 12
)
_SHARED_OBJECT, _GLOBAL_FUNCTION = 3, 0x12
_HEADER, _SEGMENT = struct.Struct("<16sHHIQQQIHHH6x"), struct.Struct("<IIQQQQQQ")
_SYMBOL, _RELOCATION = struct.Struct("<IBxHQ8x"), struct.Struct("<QII8x")


class _Machine(NamedTuple):
    number: int
    slot_relocation: int  # GLOB_DAT
    create: str
    destroy: str


_MACHINES = {
    "x86_64": _Machine(
        62,
        6,
        "57 56 52 51 53"  # push the four arguments and rbx
        "ff1575ff0000 89c3"  # ebx = PyGILState_Ensure()
        "488d3dacffffff 31f6 ff156cff0000"  # rax = PyCapsule_Import(name, 0)
        "89df 4889c3 ff1569ff0000 4889d8"  # PyGILState_Release(ebx), keeping rax
        "5b 59 5a 5e 5f"  # pop them
        "4885c0 7402 ffe0 c3",  # jump to rax, or return null
        "4885ff 7402 ff27 c3",  # jump to [rdi], unless rdi is null
    ),
    "aarch64": _Machine(
        183,
        1025,
        "f37bbda9 e00701a9 e20f02a9"  # push x19, x30 and the four arguments
        "b0fb0758 00023fd6 f30300aa"  # x19 = PyGILState_Ensure()
        "40fdff10 01008052 50fb0758 00023fd6 f00300aa"  # x16 = PyCapsule_Import(name, 0)
        "e00313aa f30310aa f0fa0758 00023fd6 f00313aa"  # PyGILState_Release(x19), keeping x16
        "e00741a9 e20f42a9 f37bc3a8"  # pop them
        "500000b4 00021fd6 000080d2 c0035fd6",  # jump to x16, or return null
        "600000b4 100040f9 00021fd6 c0035fd6",  # jump to [x0], unless x0 is null
    ),
}


def library_path() -> str:
    """The path to give `load_delegate`. It stays valid across upgrades and environments."""
    content, problems = _content(), []
    for path in _places():
        try:
            _require_safe_to_load(path)
            if not _holds(path, content):
                cache.write_private(path, content)
                _require_safe_to_load(path)  # someone else may have made its folders meanwhile
        except OSError as error:
            problems.append(f"{path.parent} ({error.strerror or error})")
        else:
            return str(path)
    raise OSError(f"tflite-accel cannot write its library to {' or '.join(problems)}")


def written_path() -> str | None:
    """Where `library_path` has left the library, if anywhere. It writes nothing."""
    for path in _places():
        with contextlib.suppress(OSError):
            _require_safe_to_load(path)
            if _holds(path, _content()):
                return str(path)
    return None


def _places() -> list[Path]:
    """The data folder first, since people delete caches. A service may have only the latter."""
    folders = cache.user_folder(platformdirs.user_data_path), cache.folder()
    name = f"libtflite_accel-{platform.machine()}.so"
    return [Path(os.path.realpath(folder), name) for folder in folders]


def _holds(path: Path, content: bytes) -> bool:
    try:
        return cache.read_private(path) == content
    except OSError:
        return False


def _require_safe_to_load(path: Path) -> None:
    """It is loaded by name, so whoever can rename a folder on the way can put in other code."""
    folders = [folder for folder in path.parents if folder.exists()]
    if os.statvfs(folders[0]).f_flag & os.ST_NOEXEC:
        raise PermissionError("it is mounted noexec")
    owners = {0, os.geteuid(), os.stat("/").st_uid}  # a user namespace may not show root as 0
    for folder in folders:
        status = folder.lstat()
        shared = status.st_mode & stat.S_IWOTH or (
            status.st_mode & stat.S_IWGRP and not _is_private_group(status.st_gid)
        )
        if status.st_uid not in owners or (shared and not status.st_mode & stat.S_ISVTX):
            raise PermissionError(f"another user owns {folder} or can write to it")


def _is_private_group(number: int) -> bool:
    """Many systems give each user a group of the same name, and let it write their folders."""
    import grp  # here, so that a system without them gets our own message
    import pwd

    try:
        group, user = grp.getgrgid(number), pwd.getpwuid(os.geteuid())
    except KeyError:
        return False
    return group.gr_name in ("root", user.pw_name) and {*group.gr_mem} <= {user.pw_name}


def _content() -> bytes:
    host.require_supported_platform()
    return _elf(_MACHINES[platform.machine()])


def _elf(machine: _Machine) -> bytes:
    strings, symbols = b"\0", [bytes(_SYMBOL.size)]
    for name, address in (dict.fromkeys(_IMPORTS, 0) | _EXPORTS).items():
        symbols.append(_SYMBOL.pack(len(strings), _GLOBAL_FUNCTION, bool(address), address))
        strings += name.encode() + b"\0"
    relocations = b"".join(
        _RELOCATION.pack(_PAGE + _SLOTS + 8 * slot, machine.slot_relocation, 1 + slot)
        for slot in range(len(_IMPORTS))
    )
    # One bucket, whose chain runs from the last symbol down to the first.
    hash_table = (1, len(symbols), len(symbols) - 1, 0, *range(len(symbols) - 1))
    tags = {
        _DT_HASH: _HASH,
        _DT_STRTAB: _STRINGS,
        _DT_STRSZ: len(strings),
        _DT_SYMTAB: _SYMBOLS,
        _DT_SYMENT: _SYMBOL.size,
        _DT_RELA: _RELOCATIONS,
        _DT_RELASZ: len(relocations),
        _DT_RELAENT: _RELOCATION.size,
        0: 0,
    }
    dynamic = b"".join(struct.pack("<QQ", *tag) for tag in tags.items())
    segments = [
        _segment(_PT_LOAD, _READ_RUN, 0, 0, _END, _PAGE),
        _segment(_PT_LOAD, _READ_WRITE, 0, _PAGE, _END, _PAGE),
        _segment(_PT_DYNAMIC, _READ_WRITE, _DYNAMIC, _PAGE + _DYNAMIC, len(dynamic), 8),
        _segment(_PT_GNU_STACK, _READ_WRITE, 0, 0, 0, 16),  # or the stack would be executable
    ]
    identity = b"\x7fELF\2\1\1"  # 64 bits, little-endian, version 1
    sizes = (_HEADER.size, _SEGMENT.size, len(segments))
    header = _HEADER.pack(identity, _SHARED_OBJECT, machine.number, 1, 0, sizes[0], 0, 0, *sizes)
    image = bytearray(_END)
    for place, part in {
        0: header + b"".join(segments),
        _DYNAMIC: dynamic,
        _RELOCATIONS: relocations,
        _HASH: struct.pack(f"<{len(hash_table)}I", *hash_table),
        _NAME: CAPSULE_NAME,
        _CREATE: bytes.fromhex(machine.create),
        _DESTROY: bytes.fromhex(machine.destroy),
        _SYMBOLS: b"".join(symbols),
        _STRINGS: strings,
    }.items():
        image[place : place + len(part)] = part
    return bytes(image)


def _segment(kind: int, access: int, offset: int, address: int, size: int, align: int) -> bytes:
    return _SEGMENT.pack(kind, access, offset, address, address, size, size, align)
