"""Linked kernels on disk. Whatever goes wrong here costs only time.

An entry is the SHA-256 of its key and code, then the code. The checksum catches damage; against
other users the defence is that nothing is read from a file or folder that they could write.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import platformdirs

from ..logs import log

MAX_BYTES = 64 << 20
# The folder may be one that the user has other files in, so only these names are ever deleted.
_ENTRY = re.compile(r"[0-9a-f]{32}\.kernel(\.[0-9a-f]+)?")
_CHECKSUM_BYTES = 32
_WRITABLE_BY_OTHERS = 0o022
_room: dict[Path, int] = {}  # by folder


def folder() -> Path:
    named = os.environ.get("TFLITE_ACCEL_CACHE_DIR")
    return Path(os.path.abspath(named)) if named else user_folder(platformdirs.user_cache_path)


def user_folder(find: Callable[[str], Path]) -> Path:
    """A user with no home, as in many containers, gets a temporary folder."""
    with contextlib.suppress(RuntimeError):
        if (path := find("tflite-accel")).is_absolute():
            return path
    return Path(os.environ.get("TMPDIR") or "/tmp", f"tflite-accel-{os.geteuid()}").absolute()


def size() -> int:
    """The bytes that cached kernels take."""
    return sum(status.st_size for _, status in _entries())


def clear() -> None:
    """Delete the cached kernels, and nothing else."""
    for path, _ in _entries():
        path.unlink(missing_ok=True)


def read(key: str) -> bytes | None:
    try:
        content = read_private(folder() / f"{key}.kernel")
    except OSError:
        return None
    checksum, code = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    return code if checksum == _checksum(key, code) else None


def write(key: str, code: bytes) -> None:
    if folder() in _room:
        _room[folder()] -= _CHECKSUM_BYTES + len(code)
    try:
        write_private(folder() / f"{key}.kernel", _checksum(key, code) + code)
    except OSError as error:
        _warn_once(folder(), error.strerror or str(error))


def trim() -> None:
    """Delete the entries that were used longest ago, until the rest fit in MAX_BYTES.

    Listing thousands takes longer than a compile, so a process that has done so waits until it
    has itself used up the room that it found.
    """
    if _room.get(folder(), 0) > 0:
        return
    total = 0
    with contextlib.suppress(OSError):
        for path, status in sorted(_entries(), key=lambda entry: -entry[1].st_atime):
            total += status.st_size
            if total > MAX_BYTES:
                path.unlink(missing_ok=True)
    _room[folder()] = MAX_BYTES - total


def read_private(path: Path) -> bytes:
    """Raises OSError if another user could have written the file."""
    with _private_folder(path.parent) as parent:
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(path.name, "rb", 0, opener=lambda n, _: os.open(n, flags, dir_fd=parent)) as file:
            _require_private(file.fileno())
            return file.read() or b""


def write_private(path: Path, content: bytes) -> None:
    """Readers see the old file or the whole new one."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    partial = f"{path.name}.{os.urandom(8).hex()}"
    with _private_folder(path.parent) as parent:
        # Not secret: the folder's mode decides whether a cache made by root serves other users.
        create = functools.partial(os.open, mode=0o644, dir_fd=parent)
        try:
            with open(partial, "xb", opener=create) as file:
                file.write(content)
            os.replace(partial, path.name, src_dir_fd=parent, dst_dir_fd=parent)
        finally:
            with contextlib.suppress(OSError):
                os.unlink(partial, dir_fd=parent)


@contextlib.contextmanager
def _private_folder(path: Path) -> Iterator[int]:
    """A descriptor, so that the folder that was checked is the one that is used."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        _require_private(descriptor)
        yield descriptor
    finally:
        os.close(descriptor)


def _require_private(descriptor: int) -> None:
    status = os.fstat(descriptor)
    if status.st_uid not in (0, os.geteuid()) or status.st_mode & _WRITABLE_BY_OTHERS:
        raise PermissionError("another user owns it or can write to it")


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _entries() -> Iterator[tuple[Path, os.stat_result]]:
    with contextlib.suppress(OSError):  # the folder may be out of reach
        for path in folder().iterdir():
            if _ENTRY.fullmatch(path.name):
                with contextlib.suppress(FileNotFoundError):  # another process may be trimming
                    yield path, path.lstat()


@functools.cache
def _warn_once(place: Path, cause: str) -> None:
    log.warning("kernels are not cached in %s, so each start compiles them: %s", place, cause)
