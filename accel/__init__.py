"""A TensorFlow Lite delegate whose kernels Numba compiles for the CPU at hand."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .delegate.api import Delegate

__all__ = ["Delegate", "install", "library_path", "uninstall"]


def library_path() -> str:
    """Return the path to give `load_delegate` or a C program.

    It stays valid across upgrades and environments. A C program starts the Python installation that
    last called this.
    """
    # The library imports `plugin` when it is loaded, by which time a chroot may have hidden it.
    from . import plugin  # noqa: F401
    from .delegate import library

    return library.library_path()


def install(**options: object) -> None:
    """Give the delegate to each interpreter and `CompiledModel` that this process creates from now.

    The options are `Delegate`'s, and replace those of an earlier call. A model that has a delegate
    of its own, or asks for a GPU or an NPU, is left alone. If ours fails, it runs without.
    """
    from .hosts import installer

    installer.install(options)


def uninstall() -> None:
    """Undo `install`. Interpreters that have the delegate keep it."""
    from .hosts import installer

    installer.uninstall()


def __getattr__(name: str) -> object:
    """Import these on first use, so that neither a warm start nor `exec` waits for the others."""
    if name == "Delegate":
        from .delegate.api import Delegate

        globals()[name] = Delegate
        return Delegate
    if name == "CompiledModel":  # It is not in `__all__`, since it needs LiteRT.
        from .hosts.compiled_api import CompiledModel

        return CompiledModel
    if name in ("plugin", "report"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
