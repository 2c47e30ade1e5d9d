"""The cache's folder and its entries: kernels, plans, packed weights, tunings and models' copies.

Whatever goes wrong here costs only time, since a missing entry is made again.

An entry is its content, then the CRC-32 of its name and content. The checksum catches damage;
against other users the defence is that nothing is read that they could write. Entries are
read-only, because a process that has one mapped would die if `cp` or `scp` truncated it. Weights
and models are too large to check at every start, and `seals.py` says when they are.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import re
import stat
import time
import weakref
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from ..system.logs import logger
from ..tflite.abi import libc
from . import private, seals

KERNEL, PLAN, WEIGHTS, MODEL, BOARD = "kernel", "plan", "weights", "model", "board"
TUNING, DIGEST, CONTENTS = "tuning", "digest", "contents"
# Each kind has its own limit, so that weights never evict kernels, which take far longer to make.
# The entry that marks a folder as a board's is never evicted.
MAX_BYTES = {
    KERNEL: 128 << 20,
    PLAN: 32 << 20,
    WEIGHTS: 512 << 20,
    MODEL: 2 << 30,
    TUNING: 1 << 20,
    DIGEST: 1 << 16,
    CONTENTS: 4 << 20,
}
# These kinds are as large as a model, so their limits grow to some times the largest model's size.
_LARGE_KINDS = WEIGHTS, MODEL
_LARGEST_MODEL_FACTOR = 4
_SEALED_BYTES = 1 << 15  # Smaller weights are checked at every start. The size is an estimate.
# A large entry must not be what fills the disk. It leaves some times its size free, or this much.
_FREE_FACTOR, _ENOUGH_FREE_BYTES = 3, 2 << 30
# The folder may be one that the user has other files in, so only these names are ever deleted.
_ENTRY = rf"[0-9a-f]{{32}}\.({'|'.join([*MAX_BYTES, BOARD])})(\.[0-9a-f]+)?"
LOCK_FILE = "compile.lock"
_STALE_ACCESS_NS = 3600 * 10**9
_CHECKSUM_BYTES = 4
_MAP_FAILED = ctypes.c_void_p(-1).value
# One array type serves every mapping, since ctypes is slow to make a type for each length.
_ANY_BYTES = ctypes.c_char * (1 << 40)
_as_path = functools.cache(Path)  # A warm start asks for the folder a hundred times.
_room: dict[tuple[Path, str], int] = {}  # These are the bytes left, by folder and kind.
_in_use: list[str] = []  # These are the folders of the `using` blocks, the outermost first.


def named_folder() -> str:
    return _in_use[-1] if _in_use else os.environ.get("TFLITE_ACCEL_CACHE_DIR", "")


@contextlib.contextmanager
def using(place: Path | str) -> Iterator[None]:
    """Make a folder the whole process's cache for a while. Only the command line does so.

    The outermost block names this machine's cache, and an inner one may name a board's.
    """
    _in_use.append(str(place))
    try:
        yield
    finally:
        _in_use.pop()


def for_this_machine() -> contextlib.AbstractContextManager[None]:
    """Go back to this machine's cache for a while, if a board's is in use."""
    return using(_in_use[0]) if _in_use else contextlib.nullcontext()


def folder() -> Path:
    named = named_folder()
    return _as_path(os.path.abspath(named)) if named else user_folder("user_cache_path")


def user_folder(function: str) -> Path:
    """Return the folder that the named function of platformdirs gives.

    A user with no home, as in many containers, gets a temporary folder.
    """
    import platformdirs  # This import takes a twentieth of a warm start.

    with contextlib.suppress(RuntimeError):  # platformdirs found no home.
        if (path := Path(getattr(platformdirs, function)("tflite-accel"))).is_absolute():
            return path
    return Path(os.environ.get("TMPDIR") or "/tmp", f"tflite-accel-{os.geteuid()}").absolute()


def size() -> int:
    """Return the bytes that the entries take."""
    return sum(status.st_size for _, _, status in _entries())


def paths(*kinds: str) -> list[Path]:
    """Return the files of some kinds of entry. Each one's stem is its key."""
    return sorted(path for path, _, _ in _entries() if path.suffix[1:] in kinds)


def clear() -> None:
    """Delete our files, and nothing else."""
    for path, _, _ in _entries():
        path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        (folder() / LOCK_FILE).unlink()


def is_writable() -> bool:
    """Whether entries can be stored. The folder is made if it is missing."""
    with contextlib.suppress(OSError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    return os.access(folder(), os.W_OK) and not refusal()


def has_room(nbytes: int) -> bool:
    """Whether the disk can spare this much for large entries."""
    try:
        disk = os.statvfs(folder())
    except OSError:
        return False
    return disk.f_bavail * disk.f_frsize - nbytes >= min(_FREE_FACTOR * nbytes, _ENOUGH_FREE_BYTES)


def refusal() -> str:
    """Return the reason why no entry can be read, or an empty string."""
    try:
        with private.folder(folder()):
            return ""
    except OSError as error:
        return error.strerror or str(error)


def opened(key: str, kind: str) -> BinaryIO:
    """Open an entry and mark it as used. Raises OSError if there is none that is safe."""
    file = private.opened(folder(), f"{key}.{kind}")
    with contextlib.suppress(OSError):  # It may be root's, or on a read-only mount.
        status, now = os.fstat(file.fileno()), time.time_ns()
        if status.st_mode & stat.S_IWUSR:  # An archive or a copy has lost the entry's mode.
            os.chmod(file.fileno(), stat.S_IMODE(status.st_mode) & ~stat.S_IWUSR)
        # A `noatime` mount does not record reads. As under `relatime`, most need no write.
        if status.st_atime_ns <= max(status.st_mtime_ns, now - _STALE_ACCESS_NS):
            os.utime(file.fileno(), ns=(now, status.st_mtime_ns))
    return file


def read(key: str, kind: str = KERNEL) -> bytes | None:
    try:
        with opened(key, kind) as file:
            entry = file.read() or b""
    except OSError:
        return None
    return entry[:-_CHECKSUM_BYTES] if _is_intact(key, memoryview(entry)) else None


def mapped(key: str, kind: str) -> memoryview | None:
    """Map an entry as a page-aligned, read-only buffer. Return None if it is missing or damaged."""
    with contextlib.suppress(OSError), opened(key, kind) as file:
        status = os.fstat(file.fileno())
        entry = map_file(file, status.st_size, mmap.MAP_POPULATE)
        is_large = status.st_size >= _SEALED_BYTES
        if is_large and seals.is_sealed(key, status):
            return entry
        if _is_intact(key, entry):
            if is_large:
                seal(key, file, status)
            return entry
    return None


def is_intact(key: str, kind: str) -> bool:
    """Whether an entry is there and has the right checksum. No seal is trusted, and none is set."""
    with contextlib.suppress(OSError), opened(key, kind) as file:
        return _is_intact(key, map_file(file, os.fstat(file.fileno()).st_size))
    return False


def seal(key: str, file: BinaryIO, status: os.stat_result) -> None:
    """Note that an entry is intact. Not even root changes one in a folder that is read-only."""
    may_write = is_writable() and bool(folder().stat().st_mode & stat.S_IWUSR)
    seals.seal_checked(key, file.fileno(), status, may_write)


def map_file(file: BinaryIO, nbytes: int, flags: int = 0) -> memoryview:
    """Map the start of a file for reading, or raise OSError.

    Python's `mmap` would hold a descriptor open, and a model may have hundreds of entries.
    """
    address = libc.mmap(None, nbytes, mmap.PROT_READ, mmap.MAP_SHARED | flags, file.fileno(), 0)
    if address == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), "a file cannot be mapped")
    owner = _ANY_BYTES.from_address(address)
    weakref.finalize(owner, libc.munmap, address, nbytes).atexit = False
    return memoryview(owner).cast("B")[:nbytes]


def is_mapping(buffer: object) -> bool:
    """Whether a buffer comes from `map_file`, and so stays mapped for as long as it lives."""
    return isinstance(buffer, memoryview) and isinstance(buffer.obj, _ANY_BYTES)


def content_bytes(status: os.stat_result) -> int:
    return status.st_size - _CHECKSUM_BYTES


def loadable_path(key: str) -> str | None:
    """Return the path of a kernel's entry, if it is safe to load as a library by that name."""
    real = _real_if_safe(folder())
    return f"{real}/{key}.{KERNEL}" if real else None


def write(key: str, *parts: Any, kind: str = KERNEL) -> bool:
    """Store the parts as one entry, and return whether that worked."""
    return write_stream(key, parts, kind)


def write_stream(key: str, parts: Iterable[Any], kind: str) -> bool:
    """Like `write`, but the parts need not all be in memory at once."""
    try:
        with private.replacing(folder() / f"{key}.{kind}") as file:
            total = zlib.crc32(key.encode())
            for part in parts:
                file.write(part)
                total = zlib.crc32(part, total)
            file.write(total.to_bytes(_CHECKSUM_BYTES, "little"))
            file.flush()
            if kind in _LARGE_KINDS:
                seals.seal_written(key, file.fileno())
            if (folder(), kind) in _room:
                _room[folder(), kind] -= file.tell()
    except OSError as error:
        _warn_once(folder(), kind == KERNEL, error.strerror or str(error))
        return False
    return True


def trim(kind: str = KERNEL, needed_bytes: int = 0) -> None:
    """If the entries exceed their limit, delete those used longest ago until a quarter is free.

    The limit is at least twice `needed_bytes`, so that one plan never evicts its own entries.

    Listing thousands of entries takes longer than a compile. So a process lists them again only
    when it has itself used up the room that it found.
    """
    if _room.get((folder(), kind), 0) > 0:
        return
    listed = [*_entries()]
    limit = max(MAX_BYTES[kind], 2 * needed_bytes)
    if kind in _LARGE_KINDS:
        models = (status.st_size for _, of_kind, status in listed if of_kind == MODEL)
        limit = max(limit, _LARGEST_MODEL_FACTOR * max(models, default=0))
    entries = [(path, status) for path, of_kind, status in listed if of_kind == kind]
    entries.sort(key=lambda entry: -entry[1].st_atime)
    room = limit - sum(status.st_size for _, status in entries)
    if room < 0:
        with contextlib.suppress(OSError):  # The folder may be read-only.
            while room < limit // 4:
                path, status = entries.pop()
                path.unlink(missing_ok=True)
                room += status.st_size
    _room[folder(), kind] = room


def _is_intact(key: str, entry: memoryview) -> bool:
    total = zlib.crc32(entry[:-_CHECKSUM_BYTES], zlib.crc32(key.encode()))
    return entry[-_CHECKSUM_BYTES:] == total.to_bytes(_CHECKSUM_BYTES, "little")


@functools.cache
def _real_if_safe(place: Path) -> Path | None:
    real = Path(os.path.realpath(place))
    try:
        private.require_safe_to_load(real / KERNEL)
    except OSError:
        return None
    return real


def _entries() -> Iterator[tuple[Path, str, os.stat_result]]:
    with contextlib.suppress(OSError):  # The folder may be out of reach.
        for path in folder().iterdir():
            if name := re.fullmatch(_ENTRY, path.name):
                with contextlib.suppress(FileNotFoundError):  # Another process may be trimming.
                    yield path, name[1], path.lstat()


@functools.cache
def _warn_once(place: Path, is_kernel: bool, cause: str) -> None:
    what, work = ("kernels", "compiles") if is_kernel else ("plans", "makes")
    logger.warning("%s are not cached in %s, so each start %s them: %s", what, place, work, cause)
