"""The delegate's options."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    tier: str | None = None
    threads: int = 0  # 0 follows the interpreter
    fuse: bool = True
    fast_math: bool = False


def parse_options(given: Mapping[str, object]) -> Options:
    named = {key.replace("_", "-"): str(value).lower() for key, value in given.items()}
    return Options(
        threads=int(named.get("number-of-threads", 0)),
        fuse=named.get("disable-fusion") not in ("1", "true"),
        fast_math=named.get("enable-fast-math") in ("1", "true"),
    )
