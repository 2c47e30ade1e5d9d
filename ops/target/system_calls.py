"""The numbers of the Linux system calls that the executor makes."""

from __future__ import annotations

FUTEX_SYSCALL = {"x86_64": 202, "aarch64": 98}
FUTEX_WAIT, FUTEX_WAKE = 128, 129  # Linux calls them FUTEX_WAIT_PRIVATE and FUTEX_WAKE_PRIVATE.
