"""Object code on disk. Whatever goes wrong here costs only time."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import platformdirs


def folder() -> Path:
    return Path(
        os.environ.get("TFLITE_ACCEL_CACHE_DIR") or platformdirs.user_cache_dir("tflite-accel")
    )


def read(key: str) -> bytes | None:
    try:
        return (folder() / key).read_bytes()
    except OSError:
        return None


def write(key: str, code: bytes) -> None:
    with contextlib.suppress(OSError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        partial = folder() / f"{key}.{os.getpid()}"
        partial.write_bytes(code)
        partial.replace(folder() / key)
