"""Calls a listener after each runtime's `Interpreter.__init__`, whenever that is imported.

Under `tflite-accel exec` this is a top-level module in every Python from 3.6 on, with or without
our package, so it imports next to nothing. That package may be another version, which will call
`listen` and `stop`: keep them as they are.

A runtime that is already imported is patched at once. For a later import, `_Finder` wraps the
module's loader in a `_Loader`, which patches the class as soon as the module has run.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    # A listener gets the new interpreter, the runtime's class, its `__init__` and the arguments.
    Listener = Callable[[Any, type, Callable[..., None], tuple[Any, ...], dict[str, Any]], None]

RUNTIMES = (
    "ai_edge_litert.interpreter",
    "tflite_runtime.interpreter",
    "tensorflow.lite.python.interpreter",
)

# There is no lock, which a fork could leave held.
_listener: "Listener | None" = None
_patches: "dict[Any, Any]" = {}  # This holds our `__init__` for each class.


def listen(listener: "Listener") -> None:
    global _listener
    _listener = listener
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    for name in RUNTIMES:
        _watch_unfinished(name)
    _patch_classes()


def stop() -> None:
    global _listener
    _listener = None
    # This makes a new list, since another thread's import may be going through the old one.
    sys.meta_path = [finder for finder in sys.meta_path if finder is not _finder]
    while _patches:
        cls, patch = _patches.popitem()
        if cls.__init__ is patch:  # If someone has wrapped our patch, it stays there, idle.
            cls.__init__ = patch.__wrapped__


def install_on_demand(options_json: str) -> None:
    """Import the package only when an interpreter is made: many users of TensorFlow make none."""
    # The warning is popped from a list, so that only one thread can print it.
    unsaid = ["tflite-accel: {} runs its models without the delegate, which it cannot load: {}\n"]

    def first_use(*construction: "Any") -> None:
        try:
            import json

            import tflite_accel

            tflite_accel.install(**json.loads(options_json))
        except Exception as error:
            stop()
            try:  # noqa: SIM105
                sys.stderr.write(unsaid.pop().format(sys.executable, error))
            except Exception:  # Another thread has said it, or standard error is closed.
                pass
        listener = _listener  # A successful `install` has put its own listener in our place.
        if listener and listener is not first_use:
            listener(*construction)

    listen(first_use)


def _patch_classes() -> None:
    """Patch every runtime's class. `sys.modules` would lack those from before a reload."""
    for cls in object.__subclasses__():
        if cls.__name__ == "Interpreter" and cls.__module__ in RUNTIMES and _listener:
            _patch(cls)


def _patch(cls: "Any") -> None:
    """Patch the class itself, so its aliases and subclasses follow."""
    import functools

    original = cls.__init__

    @functools.wraps(original)
    def patch(self: "Any", *arguments: "Any", **named: "Any") -> None:
        original(self, *arguments, **named)
        listener = _listener
        if listener and _patches.get(cls) is patch:
            listener(self, cls, original, arguments, named)

    if _patches.setdefault(cls, patch) is patch:  # Only the first patch of a class is applied.
        cls.__init__ = patch


def _watch_unfinished(name: str) -> None:
    """Watch a module that was found before our finder came, but has not run to its end."""
    try:  # A plain look-up would make a lazy module load.
        members = object.__getattribute__(sys.modules.get(name), "__dict__")
    except AttributeError:
        return
    spec = members.get("__spec__")
    if getattr(spec, "_initializing", False):
        try:  # noqa: SIM105
            __import__(name)  # This waits for the thread that is importing it.
        except Exception:  # The failure is that thread's to report.
            pass
    elif spec and "Interpreter" not in members:  # The module is lazy, and has yet to run.
        _watch(spec)


def _watch(spec: "ModuleSpec") -> None:
    if hasattr(spec.loader, "exec_module") and not isinstance(spec.loader, _Loader):
        spec.loader = _Loader(spec.loader)  # type: ignore[assignment]


class _Loader:
    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: "ModuleType") -> None:
        if module.__spec__ and module.__spec__.loader is self:
            module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _patch_classes()


class _Finder:
    def __init__(self) -> None:
        self._seeking: set[str] = set()  # This ends the recursion if another finder asks us back.

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name not in RUNTIMES or name in self._seeking:
            return None
        self._seeking.add(name)
        try:
            for finder in sys.meta_path:
                spec = hasattr(finder, "find_spec") and finder.find_spec(name, path, target)
                if spec:
                    _watch(spec)
                    return spec
            return None
        finally:
            self._seeking.discard(name)


_finder = _Finder()
