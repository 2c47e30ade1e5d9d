"""The keys of the cache's entries, and whether this process can compile a missing kernel.

A key includes a digest of our source, from `sources.py`. It leaves out the versions of Python and
of the compiler, since what one version makes is right for any other. Reading the source is slow, so
the digests are themselves cached, under a stamp that follows from the files' sizes and times.
"""

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import marshal
import mmap
import os
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

from .. import graph, ops
from ..ops.compute.call import Variant
from ..ops.target.tiers import Tier
from ..tflite.abi import libc
from . import DIGESTED_FOLDERS, storage

_SETTLING_NS = 2 * 10**9  # The coarsest file systems keep times to two seconds.
_RETRY_SECONDS = 60  # A compiler that has died is left alone this long, which is an estimate.
_failure = "", 0.0  # This is why the compiler last failed, and until when it is not tried again.
_found_by: dict[str, list[object]] = {}  # These paths and finders have led to each module.
_unstored: list[str] = []  # This holds the stamp until the digests are stored under it.


class NoKernels(RuntimeError):
    """This process cannot compile or run our code, whatever the model."""


class NoCompiler(NoKernels):
    """The cache lacks a kernel, which this process cannot compile."""


class Digests(NamedTuple):
    kernels: str
    plans: str


def key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def kernel_key(variant: Variant) -> str:
    return key(DIGESTS.kernels, _tier_key(variant.tier), _all_fields(variant[1:]))


@functools.cache
def _tier_key(tier: Tier) -> str:
    return key(_all_fields(tier))


def _all_fields(value: object) -> object:
    """Return a value with its records turned into plain lists, whose `repr` leaves nothing out.

    A tier or a Dot prints only its name. But a planner may derive one with other fields, and the
    kernels' digest does not cover planners.
    """
    if isinstance(value, tuple):
        return [*map(_all_fields, value)]
    return sorted(value) if isinstance(value, frozenset) else value


def is_unchanged() -> bool:
    """Whether our source is as it was at import. If not, what we make may mix two versions."""
    try:
        stamp = _stamp()  # An empty stamp proves nothing.
        return (bool(stamp) and stamp == _FIRST_STAMP) or _read_digests() == DIGESTS
    except (OSError, ImportError):
        return False


def why_no_compiler() -> str:
    """Return the reason why this process cannot compile, or an empty string."""
    cause, until = _failure
    if time.monotonic() < until:
        return cause
    for name, module in {"Numba": "numba", "llvmlite": "llvmlite"}.items():
        if not _is_installed(module):
            return f"{name} is not installed"
    try:
        make_executable(mmap.mmap(-1, 1, mmap.MAP_PRIVATE))  # Numba would crash if it could not.
    except NoKernels as refusal:
        return str(refusal)
    return ""


def _is_installed(module: str) -> bool:
    """Whether a module can be imported. Searching is slow, and every subgraph asks."""
    if module in sys.modules:
        return bool(sys.modules[module])  # A program blocks an import with None.
    search = [*sys.path, *sys.meta_path]
    with contextlib.suppress(ImportError):
        if _found_by.get(module) == search or importlib.util.find_spec(module):
            _found_by[module] = search
            return True
    return False


def make_executable(memory: mmap.mmap, offset: int = 0) -> int:
    """Make a mapping executable from an offset on, and return the address of that offset."""
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory)) + offset
    nbytes = ctypes.c_size_t(len(memory) - offset)
    if libc.mprotect(ctypes.c_void_p(address), nbytes, mmap.PROT_READ | mmap.PROT_EXEC):
        raise NoKernels(
            "this process may not make memory executable, as under MemoryDenyWriteExecute=yes"
        )
    return address


def note_failure(cause: str) -> None:
    """Count the compiler as absent for a while, so that each new plan does not fail in turn."""
    global _failure
    _failure = cause, time.monotonic() + _RETRY_SECONDS


def remember() -> None:
    """Store the digests. Reading every source file would take a tenth of a warm start."""
    if _unstored and storage.is_writable():
        with contextlib.suppress(IndexError):  # Another thread may have stored them meanwhile.
            storage.write(_unstored.pop(), " ".join(DIGESTS).encode(), kind=storage.PLAN)


def has_settled(ctime_ns: int) -> bool:
    """Whether a file's last change is so old that any further one must give it another time."""
    return time.time_ns() - ctime_ns > _SETTLING_NS


def _statuses(folder: str) -> Iterator[tuple[int, int, int, int, str]]:
    for entry in os.scandir(folder):
        if not entry.is_dir():
            status = entry.stat()
            yield status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino, entry.path
        elif entry.name != "__pycache__":
            yield from _statuses(entry.path)


def _stamp() -> str:
    """Return a name for the digested files as they are now.

    It is empty if they lie in an archive, or are so new that another edit could get the same time.
    """
    top = os.path.dirname(os.path.dirname(__file__))
    # An editable installation has these two elsewhere.
    elsewhere = {"graph": graph.__path__[0], "ops": ops.__path__[0]}
    folders = [elsewhere.get(name, f"{top}/{name}") for name in DIGESTED_FOLDERS]
    try:
        found = [status for folder in folders for status in _statuses(folder)]
    except OSError:
        return ""
    if not (found and has_settled(max(status[0] for status in found))):
        return ""
    return key(hashlib.sha256(marshal.dumps(found, 2)).digest())  # `repr` would be much slower.


def _digests(stamp: str) -> Digests:
    if stamp and (stored := storage.read(stamp, storage.PLAN)):
        return Digests(*stored.decode().split())
    found = _read_digests()
    if stamp and stamp == _stamp():  # No file changed while it was being read.
        _unstored.append(stamp)
    return found


def _read_digests() -> Digests:
    from . import sources

    return Digests(*sources.digests())


_FIRST_STAMP = _stamp()
DIGESTS = _digests(_FIRST_STAMP)
