"""A TensorFlow Lite delegate whose kernels Numba compiles for the CPU at hand."""

import importlib

from .delegate import Delegate
from .library import library_path

__all__ = ["Delegate", "install", "library_path", "uninstall"]


def install(**options: object) -> None:
    """Give the delegate to each interpreter that this process creates from now on.

    The options are `Delegate`'s, and replace those of an earlier call. An interpreter that has a
    delegate of its own is left alone. If ours fails, the interpreter runs without it.
    """
    from .injection import installer

    installer.install(options)


def uninstall() -> None:
    """Undo `install`. Interpreters that have the delegate keep it."""
    from .injection import installer

    installer.uninstall()


def __getattr__(name: str) -> object:
    """`report` is slow to import, and few programs need it."""
    if name == "report":
        return importlib.import_module(".report", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
