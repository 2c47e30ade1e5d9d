"""Other processes that compile on the spare cores.

They fill the cache from the end of the list, while this one works from its start. It never waits
for them, so one that fails or hangs costs nothing.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from .. import host
from ..ops.core.linkage import Variant
from . import cache

MOST_HELPERS = 7
_KERNELS_EACH = 6  # fewer would be done before a helper has imported Numba
_BYTES_EACH = 300 << 20  # with room to spare; this process needs as much
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as helpers; helpers.serve()"


@contextlib.contextmanager
def compiling(variants: Sequence[Variant]) -> Iterator[None]:
    started: list[subprocess.Popen[bytes]] = []
    try:
        with contextlib.suppress(OSError):
            for number in range(count := _count(len(variants))):
                started.append(_start(variants[::-1][number::count]))
        yield
    finally:
        for helper in started:
            helper.kill()
            helper.wait()


def can_help() -> bool:
    return _count(2 * _KERNELS_EACH) > 0


def _count(kernels: int) -> int:
    wanted = min(kernels // _KERNELS_EACH - 1, MOST_HELPERS)
    # A frozen or embedded program's executable would be the program itself.
    is_python = Path(sys.executable or "").name.startswith("python") and not hasattr(sys, "frozen")
    if wanted < 1 or not (is_python and cache.is_writable()):
        return 0
    return min(wanted, host.usable_cores() - 1, host.spare_bytes() // _BYTES_EACH - 1)


def _start(variants: Sequence[Variant]) -> subprocess.Popen[bytes]:
    with tempfile.TemporaryFile() as work:  # a pipe could fill up
        pickle.dump(variants, work)
        work.seek(0)
        return subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *map(str, sys.path)],
            stdin=work,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"TFLITE_ACCEL_CACHE_DIR": str(cache.folder())},
        )


def serve() -> None:
    from .compiling import compile_one

    os.nice(10)
    with contextlib.suppress(OSError):  # if memory runs out, this process is the one to go
        Path("/proc/self/oom_score_adj").write_text("1000")
    for variant in pickle.load(sys.stdin.buffer):
        compile_one(variant)
