"""Tell the other processes that share the cache which kernels this one is compiling."""

from __future__ import annotations

import contextlib
import fcntl
import os
import struct
from collections.abc import Callable, Iterator

from ..cache import private, storage

_F_OFD_SETLK = 37  # A Python that was built on an old system lacks this constant.
_FLOCK = struct.Struct("hhqqi4x")  # These are the type, whence, start, length and process ID.


@contextlib.contextmanager
def kernel_locks() -> Iterator[Callable[[str], bool]]:
    """Give a function that tries to lock a kernel's key. All keys are unlocked at the end.

    A key is one byte of an empty file. The locks belong to the open file, so threads exclude each
    other too, and they go when a process dies. Where nothing can be locked, every key is free.
    """
    try:
        with private.folder(storage.folder()) as folder:
            file = os.open(
                storage.LOCK_FILE, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o644, dir_fd=folder
            )
    except OSError:
        file = -1  # `_set` then fails to lock, which counts as success.
    try:
        # A key's first 60 bits are its byte's offset, which must be a positive int64.
        yield lambda key: _set(file, fcntl.F_WRLCK, start=int(key[:15], 16), length=1)
    finally:
        if file >= 0:
            # A forked child may keep the file open. A length of 0 means the whole file.
            _set(file, fcntl.F_UNLCK, start=0, length=0)
            os.close(file)


def _set(file: int, kind: int, start: int, length: int) -> bool:
    """Lock or unlock some bytes. Return False only if another holder has them locked."""
    try:
        fcntl.fcntl(file, _F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, start, length, 0))
    except BlockingIOError:
        return False
    except (OSError, ValueError):
        pass
    return True
