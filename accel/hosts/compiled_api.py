"""`tflite_accel.CompiledModel`. Only a program that names it imports this module, and so LiteRT."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..delegate.api import Delegate
from . import compiled_model
from .compiled_handle import CompiledHandle

if TYPE_CHECKING:
    from ..report import Profile, Report

_litert: Any = importlib.import_module("ai_edge_litert.compiled_model")
compiled_model.wrap_functions(_litert)


class CompiledModel(_litert.CompiledModel):  # type: ignore[misc]
    """LiteRT's `CompiledModel`, with the delegate.

    `from_file` and `from_buffer` also take `Delegate`'s options as keywords.
    """

    @classmethod
    def from_file(cls, *arguments: Any, **named: Any) -> CompiledModel:
        return _make(super().from_file, arguments, named)

    @classmethod
    def from_buffer(cls, *arguments: Any, **named: Any) -> CompiledModel:
        return _make(super().from_buffer, arguments, named)

    def report(self) -> Report:
        """Return what was claimed, fused and declined. It is empty if the model runs without us."""
        return self._delegate().report()

    def profile(self) -> Profile:
        """Return the times of the last run, taken inside the native executor."""
        return self._delegate().profile()

    def _delegate(self) -> Delegate:
        if isinstance(self._model, CompiledHandle):
            return self._model.delegate
        return Delegate(self._delegate_options)


def _make(
    factory: Callable[..., CompiledModel], arguments: tuple[Any, ...], named: dict[str, Any]
) -> CompiledModel:
    own = inspect.signature(factory).parameters
    options = {key: value for key, value in named.items() if key not in own}
    with compiled_model.delegating(options):
        model = factory(*arguments, **{key: named[key] for key in named if key in own})
    model._delegate_options = options
    return model
