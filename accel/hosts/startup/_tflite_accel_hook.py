"""Tells a listener when a program uses a runtime, whenever that is imported.

The listener is called after each `Interpreter.__init__`. If it has them, its `on_look_up` is called
when ctypes finds a function of TensorFlow Lite's C library, and its `on_import` with LiteRT's
`compiled_model` module.

Under `tflite-accel exec` this is a top-level module in every Python from 3.6 on, with or without
our package, so it imports next to nothing. That package may be another version, which will call
`listen` and `stop`: keep them as they are.

A module that is already imported is patched at once. For a later import, `_Finder` wraps the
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
_COMPILED_MODEL = "ai_edge_litert.compiled_model"
# Each watched module has the class that shows that it has run.
_WATCHED = {
    **dict.fromkeys(RUNTIMES, "Interpreter"),
    _COMPILED_MODEL: "CompiledModel",
    "ctypes": "CDLL",
}
_ABSENT, _STAND_IN = "tflite_runtime", "ai_edge_litert"

# There is no lock, which a fork could leave held.
_listener: "Listener | None" = None
_patches: "dict[Any, Any]" = {}  # This holds our method for each class and name.


def listen(listener: "Listener") -> None:
    global _listener
    _listener = listener
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    for name in _WATCHED:
        _watch_unfinished(name)
    _patch_hosts()


def stop() -> None:
    global _listener
    _listener = None
    # This makes a new list, since another thread's import may be going through the old one.
    sys.meta_path = [finder for finder in sys.meta_path if finder is not _finder]
    while _patches:
        (cls, name), patch = _patches.popitem()
        if getattr(cls, name) is patch:  # If someone has wrapped our patch, it stays there, idle.
            setattr(cls, name, patch.__wrapped__)
    if "_tflite_accel_summary" in sys.modules:
        sys.modules["_tflite_accel_summary"].cancel()


def install_on_demand(options_json: str) -> None:
    listen(_FirstUse(options_json))


class _FirstUse:
    """A listener that imports the package. Many users of TensorFlow or ctypes never need it."""

    def __init__(self, options_json: str) -> None:
        self._options_json = options_json
        # The warning is popped from a list, so that only one thread can print it.
        self._unsaid = [
            "tflite-accel: {} runs its models without the delegate, which it cannot load: {}\n"
        ]

    def __call__(self, *construction: "Any") -> None:
        if self._install():
            _tell("__call__", *construction)

    def on_look_up(self, *look_up: "Any") -> None:
        if self._install():
            _tell("on_look_up", *look_up)

    def on_import(self, _module: "ModuleType") -> None:
        self._install()  # The new listener hears of the module as it starts to listen.

    def _install(self) -> bool:
        """Return whether `install` has put its own listener in our place."""
        try:
            import json

            import tflite_accel

            tflite_accel.install(**json.loads(self._options_json))
        except Exception as error:
            stop()
            try:  # noqa: SIM105
                sys.stderr.write(self._unsaid.pop().format(sys.executable, error))
            except Exception:  # Another thread has said it, or standard error is closed.
                pass
        return _listener is not self


def _tell(event: str, *details: "Any") -> None:
    method = getattr(_listener, event, None)
    if method:
        method(*details)


def _patch_hosts() -> None:
    """Patch every host's class. `sys.modules` would lack those from before a reload."""
    for cls in object.__subclasses__() if _listener else ():
        if cls.__name__ == "Interpreter" and cls.__module__ in RUNTIMES:
            _patch(cls, "__init__", _after_construction)
        elif cls.__name__ == "CDLL" and cls.__module__ == "ctypes":
            _patch(cls, "__getitem__", _after_look_up)  # Its attributes come this way too.
    if "CompiledModel" in _members(_COMPILED_MODEL):
        _tell("on_import", sys.modules[_COMPILED_MODEL])


def _after_construction(interpreter: "Any", _result: None, *call: "Any") -> None:
    _tell("__call__", interpreter, *call)


def _after_look_up(library: "Any", function: "Any", *_call: "Any") -> None:
    name = getattr(function, "__name__", "")
    if isinstance(name, str) and name.startswith(("TfLiteInterpreter", "TfLiteModel")):
        _tell("on_look_up", library, name, function)


def _patch(cls: "Any", name: str, after: "Callable[..., None]") -> None:
    """Patch a method on the class itself, so its aliases and subclasses follow."""
    import functools

    original = getattr(cls, name)

    @functools.wraps(original)
    def patch(self: "Any", *arguments: "Any", **named: "Any") -> "Any":
        result = original(self, *arguments, **named)
        if _patches and _patches.get((cls, name)) is patch:
            after(self, result, cls, original, arguments, named)
        return result

    if _patches.setdefault((cls, name), patch) is patch:  # Only the first patch is applied.
        setattr(cls, name, patch)


def _members(name: str) -> "dict[str, Any]":
    try:  # A plain look-up would make a lazy module load.
        return object.__getattribute__(sys.modules.get(name), "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def _watch_unfinished(name: str) -> None:
    """Watch a module that was found before our finder came, but has not run to its end."""
    members = _members(name)
    spec = members.get("__spec__")
    if getattr(spec, "_initializing", False):
        try:  # noqa: SIM105
            __import__(name)  # This waits for the thread that is importing it.
        except Exception:  # The failure is that thread's to report.
            pass
    elif spec and _WATCHED[name] not in members:  # The module is lazy, and has yet to run.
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
        _patch_hosts()


class _Alias:
    """Loads a module by putting another in its place."""

    def __init__(self, real_name: str) -> None:
        self._real_name = real_name

    def create_module(self, _spec: "ModuleSpec") -> None:
        __import__(self._real_name)  # Meanwhile no other thread can find an empty module.

    def exec_module(self, module: "ModuleType") -> None:
        sys.modules[module.__name__] = sys.modules[self._real_name]


def _alias(name: str) -> "ModuleSpec | None":
    """Return a spec that gives LiteRT's module of that name, if it has one."""
    import importlib.util

    real_name = name.replace(_ABSENT, _STAND_IN, 1)
    if not importlib.util.find_spec(real_name):
        return None
    return importlib.util.spec_from_loader(name, _Alias(real_name))  # type: ignore[arg-type]


class _Finder:
    def __init__(self) -> None:
        self._seeking: set[str] = set()  # This ends the recursion if another finder asks us back.

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        package = name.partition(".")[0]
        if (
            name != package
            and package == _ABSENT
            and _members(package).get("__name__") == _STAND_IN
        ):
            return _alias(name)
        if name != _ABSENT and name not in _WATCHED:
            return None
        spec = self._ask_others(name, path, target)
        if spec and name in _WATCHED:
            _watch(spec)
        elif not spec and name == _ABSENT and name not in self._seeking:
            # With TensorFlow installed, programs turn to that, and it may have operators they need.
            return None if self._ask_others("tensorflow") else _alias(name)
        return spec

    def find_distributions(self, context: "Any") -> "Any":
        """Give LiteRT's metadata too, since a program may ask for the module's version."""
        if (context.name or "").replace("-", "_") == _ABSENT:
            import importlib.util

            spec = importlib.util.find_spec(_ABSENT)
            if spec and (isinstance(spec.loader, _Alias) or spec.name == _STAND_IN):
                import importlib.metadata

                return importlib.metadata.distributions(name=_STAND_IN)
        return ()

    def _ask_others(
        self, name: str, path: "Any" = None, target: "Any" = None
    ) -> "ModuleSpec | None":
        if name in self._seeking:
            return None
        self._seeking.add(name)
        try:
            for finder in sys.meta_path:
                spec = hasattr(finder, "find_spec") and finder.find_spec(name, path, target)
                if spec:
                    return spec
            return None
        finally:
            self._seeking.discard(name)


_finder = _Finder()
