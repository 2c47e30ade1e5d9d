"""The numbers of the Linux system calls that the executor makes."""

from __future__ import annotations

FUTEX_SYSCALL = {"x86_64": 202, "aarch64": 98}
FUTEX_WAIT, FUTEX_WAKE = 128, 129  # These are the forms that are private to the process.
