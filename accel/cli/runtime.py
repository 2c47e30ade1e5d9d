"""The installed runtimes, and their interpreters."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import Delegate
from ..ops.core.model import Array

Interpreter = Any
Detail = dict[str, Any]  # of a tensor, as `get_input_details` gives it

RUNTIMES = {
    "litert": "ai_edge_litert.interpreter",
    "tflite-runtime": "tflite_runtime.interpreter",
    "tensorflow": "tensorflow.lite.python.interpreter",
}
# The runtime's own kernels, by the names of their resolvers.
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

    def load(
        self,
        model: Path,
        delegate: Delegate | None = None,
        threads: int = 1,
        kernels: str = XNNPACK,
        keeps_tensors: bool = False,
    ) -> Interpreter:
        """An allocated interpreter. `kernels` run the nodes that the delegate does not."""
        content = self.read(model, verifies=self != LITERT)
        with self.naming(model):
            return self.open(content, delegate, threads, kernels, keeps_tensors)

    def read(self, model: Path, verifies: bool = True) -> bytes:
        content = model.read_bytes()
        if content[4:8] != b"TFL3":
            raise ValueError(f"{model} is not a TensorFlow Lite model.")
        if verifies and LITERT.is_installed:
            with self.naming(model):
                # Only LiteRT verifies a model: tflite-runtime crashes on a truncated one.
                LITERT._module.Interpreter(model_content=content)
        return content

    @contextlib.contextmanager
    def naming(self, model: Path) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(
                f"{model} is truncated, damaged or too new for {self}: {error}"
            ) from None
        except RuntimeError as error:
            raise RuntimeError(f"{model} cannot be prepared: {error}") from None

    def open(
        self,
        content: bytes,
        delegate: Delegate | None,
        threads: int,
        kernels: str,
        keeps_tensors: bool = False,
    ) -> Interpreter:
        """`load`, for a model that is known to be sound."""
        interpreter = self.create(content, delegate, threads, kernels, keeps_tensors)
        interpreter.allocate_tensors()
        return interpreter

    def create(
        self,
        content: bytes,
        delegate: Delegate | None,
        threads: int,
        kernels: str,
        keeps_tensors: bool = False,
    ) -> Interpreter:
        with warnings.catch_warnings():
            if keeps_tensors:
                warnings.simplefilter("ignore")  # that this takes memory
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


def feed(interpreter: Interpreter, inputs: list[Array]) -> None:
    details = interpreter.get_input_details()
    resized = [
        (d["index"], v.shape) for d, v in zip(details, inputs) if tuple(d["shape"]) != v.shape
    ]
    for index, shape in resized:
        interpreter.resize_tensor_input(index, shape)
    if resized:
        interpreter.allocate_tensors()
    for detail, value in zip(details, inputs):
        interpreter.set_tensor(detail["index"], value)


def infer(interpreter: Interpreter, inputs: list[Array]) -> list[Array]:
    feed(interpreter, inputs)
    interpreter.invoke()
    return [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]
