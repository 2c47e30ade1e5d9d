"""The installed runtimes, and their interpreters."""

from __future__ import annotations

import importlib
import importlib.util
import warnings
from dataclasses import dataclass
from typing import Any

from ...delegate.api import Delegate

Interpreter = Any

RUNTIMES = {
    "litert": "ai_edge_litert.interpreter",
    "tflite-runtime": "tflite_runtime.interpreter",
    "tensorflow": "tensorflow.lite.python.interpreter",
}
# These name the runtime's own sets of kernels, as members of its `OpResolverType`.
XNNPACK, BUILTIN, REFERENCE = "AUTO", "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "BUILTIN_REF"


@dataclass(frozen=True)
class Runtime:
    name: str

    @property
    def package(self) -> str:
        return RUNTIMES[self.name].partition(".")[0]

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None

    @property
    def hazards(self) -> list[str]:
        """Return any warnings about using this runtime as a benchmark's baseline."""
        if self.name == "tflite-runtime":
            return ["tflite-runtime uses XNNPACK only for floats; LiteRT is a faster baseline."]
        return []

    def __str__(self) -> str:
        return f"{self.name} {importlib.import_module(self.package).__version__}"

    @property
    def _module(self) -> Any:
        try:
            return importlib.import_module(RUNTIMES[self.name])
        except ImportError as error:
            raise RuntimeError(
                f"{self.name} is installed but cannot be imported: {error}"
            ) from None

    def create(
        self,
        content: bytes,
        delegate: Delegate | None = None,
        threads: int = 1,
        kernels: str = XNNPACK,
        keeps_tensors: bool = False,
    ) -> Interpreter:
        """Create an interpreter, in which `kernels` run the nodes that the delegate does not."""
        with warnings.catch_warnings():
            if keeps_tensors:
                # The runtime warns that keeping tensors takes memory.
                warnings.simplefilter("ignore")
            return self._module.Interpreter(
                model_content=content,
                num_threads=threads,
                experimental_delegates=[delegate] if delegate else None,
                experimental_op_resolver_type=self._module.OpResolverType[kernels],
                experimental_preserve_all_tensors=keeps_tensors,
            )


LITERT = Runtime("litert")


def installed_runtimes() -> list[Runtime]:
    return [runtime for runtime in map(Runtime, RUNTIMES) if runtime.is_installed]


def find_runtime(name: str | None = None) -> Runtime:
    for runtime in installed_runtimes():
        if name in (None, runtime.name):
            return runtime
    raise RuntimeError(f"{name or 'A runtime such as ai-edge-litert'} is not installed.")
